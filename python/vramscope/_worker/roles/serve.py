"""Serves `serve`: starts vLLM's engine as `vllm serve` would, and gives it some requests.

The agent's adapter records what the engine takes, as it does under `run`.
"""

from __future__ import annotations

import os
import sys
import traceback

from ..._agent import environment, failures, probe
from ..._agent.adapters.vllm import server
from ..._protocol import journal
from ..._protocol.worker import StartEngine, Unusable
from .. import Refusal
from ..channel import Channel
from ..forking import importing
from ..serve import settings

OLDEST_VLLM, NEWEST_TESTED_VLLM = (0, 19), (0, 36)
#: The length of an answer, if the user gives none.
NEW_TOKENS = 256


def serve(channel: Channel) -> int:
    request = channel.expect(StartEngine)
    if problem := _vllm_problem():
        channel.send(Unusable(problem))
        return 1
    # The engine runs in this process, which saves a second import.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    server.stand_alone()
    with channel.setting_up(request.model), importing():
        config, differences = settings.configure(request.model, request.flags)
        new_tokens = _new_tokens(request.new_tokens, config.model_config.max_model_len)
        from vllm.v1.engine.llm_engine import LLMEngine

        from ..._agent.adapters.vllm.engine import cache_of
        from ..serve import requests

    try:
        engine = LLMEngine.from_vllm_config(config, disable_log_stats=True)
        if requests.can_serve(engine):
            cache = cache_of(engine.engine_core.engine_core)
            channel.send(requests.Client(engine).measure(new_tokens, int(cache.requests) if cache else 1))
        engine.collective_rpc(server.STOP)
        if config.parallel_config.world_size > 1:
            # Its ranks share memory in /dev/shm, which would outlast them.
            engine.engine_core.shutdown()
    except Exception as error:
        traceback.print_exc()
        probe.record(failures.describe(error, journal.Failed))
        return 1
    finally:
        version = sys.modules["vllm"].__version__
        probe.report(*differences, *environment.untested("vllm", version, NEWEST_TESTED_VLLM))
    return 0


def _new_tokens(given: int | None, length: int) -> int:
    if given is not None and given >= length:
        raise Refusal(f"{given} new tokens leave no room for a prompt in {length}. Lower --new-tokens.")
    return given or min(NEW_TOKENS, max(length // 2, 1))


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
