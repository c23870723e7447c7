"""Gets a model into vLLM quickly, and with no weights."""

from __future__ import annotations

import os
import pickle
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...._protocol import variables
from ... import endings
from ..patches import Call, wrap


def leave_out_weights(arg_utils: ModuleType) -> None:
    """Under `--no-weights`, have vLLM's own loader of random weights make them."""

    def configure(call: Call) -> Any:
        call["self"].load_format = "dummy"
        return call()

    if variables.NO_WEIGHTS in os.environ:
        wrap(arg_utils, "EngineArgs.create_engine_config", configure)


def inspect_in_a_fork(registry: ModuleType) -> None:
    """vLLM imports a model's class in a new interpreter, in case that starts CUDA. A fork is quicker."""
    wrap(registry, "_run_in_subprocess", lambda call: _in_a_fork(call.first))


def _in_a_fork(function: Callable[[], Any]) -> Any:
    if sys.modules["torch"].cuda.is_initialized():
        return function()
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            with open(writing, "wb") as pipe:
                pickle.dump(function(), pipe)
        except Exception:
            traceback.print_exc()
        finally:
            endings.exit_now(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        result = pipe.read()
    os.waitpid(child, 0)
    # If it failed, this process is to see the error.
    return pickle.loads(result) if result else function()
