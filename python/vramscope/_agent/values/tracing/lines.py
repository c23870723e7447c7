"""What the running line is for. That is the innermost one outside PyTorch."""

from __future__ import annotations

import ast
import functools

from ... import stack
from ...files import Owner, owner_of
from .source import Line, last_name, parse


def running() -> Line | None:
    lines = (Line(frame.f_code.co_filename, frame.f_lineno) for frame in stack.frames())
    return next((line for line in lines if owner_of(line.file) is not Owner.TORCH), None)


def is_users() -> bool:
    return (line := running()) is not None and owner_of(line.file) is Owner.USER


def is_checking() -> bool:
    """Whether it is the test of an `assert`, or of an `if` that raises an error."""
    return (line := running()) is not None and line.number in checks(line.file)


@functools.cache
def checks(file: str) -> set[int]:
    """The lines of such tests in a file."""
    source = parse(file)
    tests = [node.test for node in source.parents if _is_check(node)] if source else []  # type: ignore[attr-defined]
    return {number for test in tests for number in range(test.lineno, test.end_lineno + 1)}


def _is_check(node: ast.AST) -> bool:
    match node:
        case ast.If(body=[*_, ast.Raise(exc=error)]):
            return last_name(error).endswith(("Error", "Exception"))
    return isinstance(node, ast.Assert)
