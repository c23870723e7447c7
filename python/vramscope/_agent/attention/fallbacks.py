"""Tells from the stack whether a program needs a package, or is only looking to see if it is there."""

from __future__ import annotations

import ast
import importlib
import itertools
from types import FrameType

from .. import stack
from ..files import Owner, owner_of
from ..values.tracing import source

_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}
_ANY_ERROR = {"Exception", "BaseException"}


def is_importing() -> bool:
    """For a finder: whether an import called it, as opposed to `find_spec`."""
    machinery = itertools.takewhile(_is_importlib, stack.frames())
    return any(frame.f_code.co_name == "_find_and_load_unlocked" for frame in machinery)


def asker() -> str:
    """The file of the code that is looking for the package."""
    return next((frame.f_code.co_filename for frame in stack.frames() if not _is_importlib(frame)), "")


def is_torch_or_transformers() -> bool:
    """Whether one of these is asking. torch only registers a backend, and transformers is updated later."""
    return owner_of(asker()) is Owner.TORCH or "/transformers/" in asker()


def would_survive() -> bool:
    """Whether the program would catch an `ImportError` from here, and go on."""
    asking, is_in_import = asker(), False
    for frame in stack.frames():
        file = frame.f_code.co_filename
        if not _is_importlib(frame) and owner_of(file) is not Owner.AGENT:
            # Threads, test runners and the like catch every error, and have no other path to take.
            is_involved = is_in_import or file == asking or owner_of(file) is Owner.USER
            if _handles(frame, _IMPORT_ERRORS | _ANY_ERROR if is_involved else _IMPORT_ERRORS):
                return True
        is_in_import = _is_importlib(frame)
    return False


def _is_importlib(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(("<frozen importlib", *importlib.__path__))


def _handles(frame: FrameType, errors: set[str]) -> bool:
    """Whether the frame's current line is in a block that recovers from one of these errors."""
    parsed = source.parse(frame.f_code.co_filename)
    return parsed is not None and any(
        _recovers(block, errors)
        for block in parsed.parents
        if isinstance(block, ast.Try | ast.With)
        and block.body[0].lineno <= frame.f_lineno <= (block.body[-1].end_lineno or 0)
        # A function that is defined in the block does not run in it.
        and getattr(parsed.function_of(block), "name", "<module>") == frame.f_code.co_name
    )


def _recovers(block: ast.Try | ast.With, errors: set[str]) -> bool:
    if isinstance(block, ast.With):
        managers = [item.context_expr for item in block.items]
        return any(source.last_name(each) == "suppress" and _names(each) & errors for each in managers)
    for handler in block.handlers:
        if _names(handler.type) & errors:
            last = handler.body[-1]
            return (
                not isinstance(last, ast.Raise) and source.last_name(getattr(last, "value", None)) != "exit"
            )
    return False


def _names(errors: ast.expr | None) -> set[str]:
    """A bare `except` names no errors, and catches them all."""
    return _ANY_ERROR if errors is None else set(map(source.last_name, ast.walk(errors)))
