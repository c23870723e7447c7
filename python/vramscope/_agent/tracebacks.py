"""Keeps the agent's frames out of the program's tracebacks and warnings.

The agent wraps functions that the program calls. What such a function raises is the program's error, and
should look as it would on a real card. So each wrapper takes its frames off the traceback as the error
passes through, and then it does not matter who prints it. An error in the agent's own code keeps them.

    try:
        ...
        return call_original(original, *args, **kwargs)
    except BaseException as error:
        hide_own_frames(error)
        raise

It must be a bare `raise`, since `raise error` would add the wrapper's frame again. `wrapper_of` writes this
for a wrapper that is not on a hot path.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType, TracebackType
from typing import Any, TypeVar

from .files import AGENT_FOLDER

_Result = TypeVar("_Result")


def call_original(function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    """Make the call that the program asked for. Its errors and its warnings are the program's."""
    return function(*args, **kwargs)


def wrapper_of(original: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Like `functools.wraps`, for a function that reaches `original` through `call_original`."""

    def decorate(body: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return body(*args, **kwargs)
            except BaseException as error:
                hide_own_frames(error)
                raise

        return wrapper

    return decorate


def without_warnings(function: Callable[[], _Result]) -> _Result:
    """Repeat a call for the agent's own purposes. The program's call has given its warnings already."""
    return function()


def hide_own_frames(error: BaseException) -> None:
    """Take the agent's frames off the front of the traceback, if they end in `call_original`."""
    rest, is_from_original = error.__traceback__, False
    while rest is not None and _is_own(rest.tb_frame):
        is_from_original = rest.tb_frame.f_code is call_original.__code__
        rest = rest.tb_next
    if is_from_original:
        _set_traceback(error, rest)
    elif isinstance(error, KeyboardInterrupt):
        # Ctrl-C arrived during the agent's work. On a real card it would have arrived at the program's call.
        _set_traceback(error, None)


def _is_own(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(AGENT_FOLDER)


def _set_traceback(error: BaseException, traceback: TracebackType | None) -> None:
    error.__traceback__ = traceback
    if sys.version_info < (3, 11):
        import ctypes

        # Here a bare `raise` takes the traceback from `sys.exc_info()`. Its setter steals the references.
        exc_info = [ctypes.py_object(each) for each in (type(error), error, traceback)]
        for each in exc_info:
            ctypes.pythonapi.Py_IncRef(each)
        ctypes.pythonapi.PyErr_SetExcInfo(*exc_info)


def redirect_warnings(warnings: ModuleType) -> None:
    """Have a warning for a wrapped function's caller name the real caller, and not `call_original`."""
    # Python calls this to show any warning. Unlike `showwarning`, neither programs nor `logging` replace it.
    show = warnings._showwarnmsg

    def show_or_redirect(warning: Any) -> None:
        if warning.filename != __file__:
            show(warning)
            return
        # Python shows a warning once for each line. That must mean the program's line, and not this file's.
        globals().get("__warningregistry__", {}).clear()
        caller = _real_caller(sys._getframe(1))
        if caller is None:
            return
        place = caller.f_code.co_filename, caller.f_lineno, caller.f_globals.get("__name__", "<string>")
        registry = caller.f_globals.setdefault("__warningregistry__", {})
        call_original(warnings.warn_explicit, warning.message, warning.category, *place, registry)

    vars(warnings)["_showwarnmsg"] = show_or_redirect


def _real_caller(frame: FrameType | None) -> FrameType | None:
    """The program's frame that made the innermost wrapped call. None if the call was the agent's own."""
    # With a `stacklevel`, the warning comes from within the wrapped function.
    while frame is not None and frame.f_code.co_filename != __file__:
        frame = frame.f_back
    # A `stacklevel` does not count the import machinery either.
    while frame is not None and (_is_own(frame) or "importlib._bootstrap" in frame.f_code.co_filename):
        if frame.f_code is without_warnings.__code__:
            return None
        frame = frame.f_back
    if frame is not None:
        return frame
    # Autograd's thread has no frames of the program's. PyTorch gives its warnings to the thread that waits.
    # To keep this frame in a variable of its own would keep its callers' tensors until the collector ran.
    return next(
        (it for it in sys._current_frames().values() if it.f_code.co_name == "_engine_run_backward"), None
    )
