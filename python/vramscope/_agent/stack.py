"""The running program's frames, and their variables."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from .files import AGENT_FOLDER


def frames(innermost: FrameType | None = None) -> Iterator[FrameType]:
    """The frames of a stack, by default this thread's, innermost first and without the agent's.

    Do not store them: a frame keeps its tensors alive.
    """
    frame: FrameType | None = innermost or sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(AGENT_FOLDER):
            yield frame
        frame = frame.f_back


def variables(frame: FrameType) -> dict[str, Any]:
    """A frame's local variables."""
    import ctypes
    import inspect

    snapshot = frame.f_locals
    found = dict(snapshot)
    # Before Python 3.13 a function's frame keeps the snapshot, and with it tensors that the program frees.
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        snapshot.clear()
        # This stops Python from writing the emptied snapshot back into the variables.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    return found
