"""Serves `serve`: starts vLLM's engine as `vllm serve` would, and lends its scheduler to benchmarks.

The agent's adapter records what the engine takes, as it does under `run`.
"""

from __future__ import annotations

import gc
import os
import sys
import traceback
from typing import Any

from ..._agent import endings, environment, failures, probe
from ..._agent.adapters.vllm import server
from ..._agent.adapters.vllm.engine import users_held
from ..._protocol import journal
from ..._protocol.worker import CountUsers, Lengths, StartEngine, Turn, Unusable, Users
from ..channel import Channel
from ..forking import importing
from ..serve import settings

OLDEST_VLLM, NEWEST_TESTED_VLLM = (0, 19), (0, 36)


def serve(channel: Channel) -> int:
    request = channel.expect(StartEngine)
    if problem := _vllm_problem():
        channel.send(Unusable(problem))
        return 1
    # The engine runs in this process, which saves a second import.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    server.stand_alone()
    # vLLM would have each of its many collections go through all that was imported.
    gc.unfreeze = lambda: None
    with channel.setting_up(request.model), importing():
        config, differences = settings.configure(request.model, request.flags)
        from vllm.v1.engine.llm_engine import LLMEngine

        from ..serve import layers, scheduling

    try:
        engine = LLMEngine.from_vllm_config(config, disable_log_stats=True)
        if scheduling.can_serve(engine):
            scheduling.serve_one(engine)
            channel.send(layers.describe(engine))
            _take_turns(channel, engine.engine_core.engine_core)
        engine.collective_rpc(server.STOP)
        if config.parallel_config.pipeline_parallel_size > 1:
            # Its ranks share memory in /dev/shm, which would outlast them.
            engine.engine_core.shutdown()
    except Exception as error:
        traceback.print_exc()
        probe.record(failures.describe(error, journal.Failed))
        return 1
    finally:
        version = sys.modules["vllm"].__version__
        probe.report(*differences, *environment.untested("vllm", version, NEWEST_TESTED_VLLM))
    # Letting go of the engine would take seconds.
    return endings.exit_now(0)


def _take_turns(channel: Channel, core: Any) -> None:
    from ..serve.scheduling import Benchmark

    while request := channel.receive():
        if isinstance(request, CountUsers):
            channel.send(Users(users_held(core.scheduler, request.length)))
        elif isinstance(request, Lengths):
            benchmark = Benchmark(core, request)
        elif isinstance(request, Turn):
            channel.send(benchmark.take(request))


def _vllm_problem() -> str | None:
    from importlib import metadata

    install = environment.install_command("--upgrade", "vllm")
    if environment.missing("vllm"):
        return (
            f"`serve` starts vLLM, and {sys.executable} has none. Install it: {install}. No GPU is needed. "
            "It brings its own torch, so you may prefer a new environment, and --python to name it."
        )
    if environment.release(version := metadata.version("vllm")) < OLDEST_VLLM:
        return f"{sys.executable} has vLLM {version}, and `serve` needs 0.19 or later. Upgrade it: {install}."
    return None
