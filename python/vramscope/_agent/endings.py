"""Hears every way in which a Python process ends, and the error that it ends on."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .imports import when_imported


def install() -> None:
    atexit.register(lambda: _finish(getattr(sys, "last_value", None)))
    # Hydra and multiprocessing catch every error, print it, and exit with a status that says little.
    _precede(sys, "exit", _on_exit)
    _precede(os, "_exit", _on_hard_exit)
    when_imported("traceback", _on_traceback)
    when_imported("threading", lambda threading: _precede(threading, "excepthook", _on_thread_error))


def _precede(module: ModuleType, name: str, hear: Callable[..., None]) -> None:
    original = getattr(module, name)

    @functools.wraps(original)
    def heard(*args: Any, **kwargs: Any) -> Any:
        hear(*args)
        return original(*args, **kwargs)

    # Pickle looks a function up by these.
    heard.__module__, heard.__qualname__ = module.__name__, name
    setattr(module, name, heard)


def _on_traceback(traceback: ModuleType) -> None:
    for name in ("print_exception", "format_exception"):
        _precede(traceback, name, lambda *_: _note(sys.exc_info()[1]))


def _on_exit(status: object = None, *_: object) -> None:
    error = sys.exc_info()[1]
    _note(SystemExit(status) if error is None and status else error)


def _on_hard_exit(status: object = None) -> None:
    _note(sys.exc_info()[1])
    _finish(None)


def _on_thread_error(thread: Any) -> None:
    if isinstance(thread.exc_value, Exception) and "torch" in sys.modules:
        from . import outcome

        outcome.fail_thread(thread.exc_value)


def _note(error: BaseException | None) -> None:
    if isinstance(error, Exception | SystemExit) and "torch" in sys.modules:
        from . import outcome

        outcome.note(error)


def _finish(error: BaseException | None) -> None:
    if error is not None or f"{__package__}.outcome" in sys.modules:
        from . import outcome

        outcome.finish(error)
