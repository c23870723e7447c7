"""Ends the process at once."""

import contextlib
import os
import sys
from typing import NoReturn


def exit_now(status: int) -> NoReturn:
    """End the process with its output flushed, and with none of the interpreter's slow clearing up."""
    for stream in (sys.stdout, sys.stderr):
        # The program may have closed it.
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
