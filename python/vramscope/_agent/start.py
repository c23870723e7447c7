"""Sets the agent up in stages: at start-up, when torch is imported, and when CUDA is first used."""

from __future__ import annotations

import os
import sys
from types import ModuleType

from .._protocol import variables
from . import adapters, exit_hooks, hooks, network, tracebacks
from .imports import when_imported

VIRTUAL = variables.is_dry_run()


def start() -> None:
    with open("/proc/self/maps", "rb") as maps:
        loaded = maps.read()
    if b"libvramscope_probe" in loaded and (b"libvramscope_vgpu" in loaded or not VIRTUAL):
        if VIRTUAL and variables.WORLD_SIZE in os.environ:
            from .world import launchers

            launchers.become(int(os.environ.get(variables.RANK, "0")), int(os.environ[variables.WORLD_SIZE]))
        exit_hooks.install()
        if trees := os.environ.get(variables.OTHER_COMMIT):
            from . import other_commit

            other_commit.install(trees)
        network.install()
        when_imported("warnings", tracebacks.redirect_warnings)
        when_imported("torch", _on_torch)
        adapters.install()
        if VIRTUAL:
            from . import shared_libraries
            from .attention import packages

            when_imported("ctypes", shared_libraries.redirect)
            packages.install()
        return
    result = "it stops here, before it can reach a real GPU" if VIRTUAL else "it is not measured"
    advice = "Add to LD_PRELOAD rather than replacing it."
    print(f"vramscope: its libraries are not loaded in this process, so {result}. {advice}", file=sys.stderr)
    if VIRTUAL:
        os._exit(1)


def _on_torch(torch: ModuleType) -> None:
    from .._protocol.journal import Unusable
    from . import environment, probe

    if VIRTUAL and (problem := environment.torch_problem(torch)):
        probe.record(Unusable(problem))
        os._exit(1)

    from . import phases

    phases.install()
    torch.cuda._lazy_call(_on_cuda)


def _on_cuda() -> None:
    from . import environment, outcome, phases, probe

    probe.attach()
    outcome.install()
    phases.on_cuda()
    if VIRTUAL:
        from . import timing, values

        torch = sys.modules["torch"]
        probe.report(*environment.untested("torch", torch.__version__, environment.NEWEST_TESTED_TORCH))
        probe.report(*environment.missing_kernels(torch, 0))
        timing.install()
        values.install()
    hooks.on_cuda()
