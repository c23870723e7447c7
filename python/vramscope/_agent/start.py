"""Sets the agent up in stages: at start-up, when torch is imported, and when CUDA is first used."""

from __future__ import annotations

import atexit
import os
import sys
from types import ModuleType

from .imports import when_imported

VIRTUAL = "VRAMSCOPE_GPU" in os.environ


def start() -> None:
    if VIRTUAL:
        _shake_hands()
    atexit.register(_at_exit)
    when_imported("torch", _on_torch)


def _shake_hands() -> None:
    """Stop unless the virtual GPU is loaded. Without it, a dry run would use a real card."""
    with open("/proc/self/maps", "rb") as maps:
        if b"libvramscope_vgpu" in maps.read():
            return
    _abort(
        "the virtual GPU is not loaded in this process, so it stops before it can reach a real one. "
        "Something has changed LD_PRELOAD: add to that variable rather than replacing it."
    )


def _abort(message: str) -> None:
    print(f"vramscope: {message}", file=sys.stderr, flush=True)
    os._exit(1)


def _on_torch(torch: ModuleType) -> None:
    from . import environment, probe

    if problem := environment.torch_problem(torch, VIRTUAL):
        probe.tell("unusable", message=problem)
        os._exit(1)

    from . import labels

    labels.install()
    torch.cuda._lazy_call(_on_cuda)


def _on_cuda() -> None:
    from . import labels, outcome, probe

    probe.attach()
    outcome.install()
    labels.begin()
    if VIRTUAL:
        from . import values

        values.install()


def _at_exit() -> None:
    error = getattr(sys, "last_value", None)
    if error is not None or f"{__package__}.outcome" in sys.modules:
        from . import outcome

        outcome.finish(error)
