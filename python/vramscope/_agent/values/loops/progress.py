"""The variables that a loop tests. While one of them changes, the loop may yet end."""

from __future__ import annotations

import ast
import sys
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from enum import Enum, auto
from numbers import Number
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from ... import stack
from ..computing import memory

#: The most elements of a tensor, an array or a list that are compared from turn to turn.
MAX_COMPARED = 4096


class Aspect(Enum):
    """What of a tensor or a list a condition looks at. Of a number it is always the value."""

    VALUE = auto()
    SIZE = auto()
    #: One element. Nothing is compared, since the whole may grow for ever while that stays the same.
    ELEMENT = auto()


class Term(NamedTuple):
    """A variable in a condition: `self.step` has the path `("self", "step")`."""

    path: tuple[str, ...]
    aspect: Aspect


def path_of(node: ast.AST) -> tuple[str, ...]:
    """The parts of `a.b.c`. It is empty for any other expression."""
    if isinstance(node, ast.Attribute) and (owner := path_of(node.value)):
        return *owner, node.attr
    return (node.id,) if isinstance(node, ast.Name) else ()


def terms_in(nodes: Iterable[ast.AST], aspect: Aspect = Aspect.VALUE) -> Iterator[Term]:
    for node in nodes:
        match node:
            case ast.BinOp(op=ast.Mod()):
                # `step % 100` only repeats itself, so a change in `step` is no progress.
                pass
            case ast.Attribute(value=owner, attr="shape" | "size" | "numel"):
                yield from terms_in([owner], Aspect.SIZE)
            case ast.Name() | ast.Attribute() if path_of(node):
                yield Term(path_of(node), aspect)
            case ast.Subscript(value=whole):
                yield from terms_in([whole], Aspect.ELEMENT)
            case ast.Compare(ops=[ast.Eq() | ast.NotEq() | ast.In() | ast.NotIn()]):
                yield from terms_in([node.left, *node.comparators], Aspect.ELEMENT)
            case ast.Call(func=ast.Name(id="len"), args=sized):
                yield from terms_in(sized, Aspect.SIZE)
            case _:
                yield from terms_in(ast.iter_child_nodes(node), aspect)


def summarise(frame: FrameType, terms: Iterable[Term]) -> Hashable:
    """A value that changes when one of the variables does. None of the program's code is run."""
    local, found = stack.variables(frame), []
    for term in terms:
        name, *attributes = term.path
        value = local.get(name, frame.f_globals.get(name))
        for attribute in attributes:
            # For a method or a property, the object that has it is summarised.
            if attribute not in _fields(value):
                break
            value = _fields(value)[attribute]
        found.append(_summary(value, term.aspect))
    return tuple(found)


def _summary(value: Any, aspect: Aspect) -> Hashable:
    if isinstance(value, Number):
        return repr(value)
    if (size := _size(value)) is None:
        return len(_fields(value)), _numbers(_fields(value).values())
    if aspect is Aspect.ELEMENT:
        return None
    if aspect is Aspect.SIZE or size > MAX_COMPARED:
        return size
    return size, _contents(value)


def _fields(value: object) -> dict[Any, Any]:
    """A dictionary's items, or an instance's attributes."""
    if isinstance(value, dict):
        return value
    has_fields = type(value).__dictoffset__ and not isinstance(value, ModuleType | type)
    return vars(value) if has_fields else {}


def _numbers(values: Iterable[object]) -> str:
    """The numbers among some values. They are given as text, in which NaN equals itself."""
    return repr([each for each in values if isinstance(each, Number)])


def _size(value: Any) -> int | None:
    if isinstance(value, Tensor):
        return value.numel()
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray):
        return int(value.size)
    return len(value) if isinstance(value, list | tuple | set | deque | str) else None


def _contents(value: Any) -> Hashable:
    if not isinstance(value, Tensor):
        return _numbers(getattr(value, "flat", value))
    if type(value) is not Tensor or not memory.is_small(value) or not (value.is_cuda or value.is_cpu):
        return None
    on_host = memory.view(value) if value.is_cuda else value
    return repr(on_host.tolist())
