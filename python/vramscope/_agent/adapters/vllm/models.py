"""Gets a model into vLLM quickly, and with no weights."""

from __future__ import annotations

import os
import pickle
import sys
import traceback
from typing import Any

from ... import endings
from ...checkpoints import unspared
from ...hooks import Call


def leave_out_weights(call: Call) -> Any:
    """Under `--no-weights`, have vLLM's own loader of random weights make them."""
    call["self"].load_format = "dummy"
    unspared.note_checkpoint()
    return call()


def inspect_in_a_fork(call: Call) -> Any:
    """vLLM imports a model's class in a new interpreter, in case that starts CUDA. A fork is quicker."""
    function = call.first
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
