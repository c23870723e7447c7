"""Tells the probe which of the model's lines each line that `torch.compile` generates came from."""

from __future__ import annotations

import os
import re
import sys
from typing import Any

from ...._protocol import files, variables
from ... import probe
from ...hooks import Call

#: Under Landlock, the program's files are in the scratch folder. A cached graph names an earlier run's.
_SCRATCH_OF_MIRROR = re.compile(rf'(?<=File ")[^"]*/vramscope-\w+(?=/{files.MIRROR_FOLDER}/)')


def map_lines(call: Call) -> Any:
    """Pass on the map of lines that Inductor keeps, for memory snapshots, of each file that it loads."""
    module = call()
    # The probe must not start before CUDA does, or children forked in between could not record.
    if sys.modules["torch"].cuda.is_initialized():
        first_lines, tracebacks = call.first.linemaps.get(module.__file__) or ((), ())
        for first_line, traceback in zip(first_lines, tracebacks, strict=True):
            probe.add_source(module.__file__, first_line, _in_this_run(traceback or ""))
    return module


def _in_this_run(traceback: str) -> str:
    return _SCRATCH_OF_MIRROR.sub(lambda found: os.environ.get(variables.SCRATCH, found[0]), traceback)
