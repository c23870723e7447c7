"""Tells `outcome` of every way in which a Python process ends, and of the error that it ends on.

Every process has these hooks, so `outcome` is imported only by one that has torch, or fails.
"""

from __future__ import annotations

import atexit
import sys
from typing import Any

from .hooks import precede


def install() -> None:
    atexit.register(lambda: _finish(getattr(sys, "last_value", None)))
    # Hydra and multiprocessing catch every error, print it, and exit with a status that says little.
    precede("sys:exit", _on_exit)
    precede("os:_exit", _on_hard_exit)
    precede("os:execv | os:execve", _on_exec)
    # Whatever prints an error or puts it aside may be the last to see it.
    precede("sys:unraisablehook", _on_ignored)
    precede("traceback:TracebackException.__init__", _on_format)
    precede("concurrent.futures:Future.set_exception", lambda _future, exception: _note(exception))
    precede("threading:excepthook", _on_thread_error)


def _on_format(_self: object, exc_type: object, exc_value: Any, *_: object, **options: object) -> None:
    is_cause_of_another = options.get("_seen") is not None
    if not is_cause_of_another:
        _note(exc_value)


def _on_ignored(ignored: Any) -> None:
    # Others come from `__del__` all the time, and mean nothing.
    failures = sys.modules.get(f"{__package__}.failures")
    if failures and failures.is_out_of_memory(ignored.exc_value):
        _note(ignored.exc_value)


def _on_exec(*_: object, **__: object) -> None:
    if outcome := sys.modules.get(f"{__package__}.outcome"):
        outcome.hand_over()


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
