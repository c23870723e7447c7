"""Finds the loops on the stack whose end depends on a read.

A frame is identified by its *depth*: its place on the stack, with the innermost at 0.
"""

from __future__ import annotations

import ast
import functools
import os
import re
from types import CodeType
from typing import NamedTuple

from ...files import Owner, owner_of
from ..tracing.calls import tests_finiteness
from ..tracing.flow import Flow
from ..tracing.source import lines_of
from .exits import Loop, quits
from .progress import Term, terms_in

#: The first line of a loop that may have no end. Looking for it saves parsing most files.
_OPEN_ENDED = re.compile(r"\s*(while\b|for\b.*\b(count|cycle|repeat)\()")
#: The loops in this folder end at `max_length`, by way of tensors that also hold placeholders.
_GENERATION_FOLDER = f"{os.sep}transformers{os.sep}generation{os.sep}"

#: There is one `Loop` for each loop in the source, whichever reads it waits for.
_loop = functools.cache(Loop)


class Wait(NamedTuple):
    """A loop whose end depends on a read."""

    loop: Loop
    depth: int
    #: Whether the read is in one of the loop's conditions, and does not merely feed one.
    is_direct: bool
    #: Whether the read looks for NaN or infinity.
    is_finiteness_test: bool
    #: The variables that the functions between the loop and the read compare, by depth.
    inner_terms: dict[int, set[Term]]


@functools.cache
def may_be_in_endless_loop(code: CodeType, line: int) -> bool:
    """A quick test of the text: whether such a loop begins above a line, in the same function."""
    above = lines_of(code.co_filename)[code.co_firstlineno - 1 : line]
    return _GENERATION_FOLDER not in code.co_filename and any(map(_OPEN_ENDED.match, above))


def find(flows: dict[int, Flow], depth: int) -> list[Wait]:
    """The waiting loops of one frame. `flows` follows the read through that frame and those inside it."""
    flow = flows[depth]
    around = {node for start in flow.starts for node in flow.source.loops_around(start)}
    if not around:
        return []
    dependent = {node for each in flows.values() for node in each.nodes}
    inner = {at: each for at, each in flows.items() if at < depth}
    quitting = list(filter(_may_quit, inner.values()))
    inner_terms = {at: _compared(each) for at, each in inner.items() if each.returned or each in quitting}
    is_finiteness_test = any(tests_finiteness(start) for each in flows.values() for start in each.starts)
    is_users = owner_of(flow.source.file) is Owner.USER

    waits = []
    for node in around:
        loop = _loop(flow.source, node)
        if loop.is_finite and (is_finiteness_test or not is_users):
            continue
        # A loop with no exit of its own may be left by a function that it calls.
        if not loop.condition_nodes.isdisjoint(dependent) or (quitting and not loop.has_exit):
            loop.note_placeholders(dependent)
            is_direct = not loop.condition_nodes.isdisjoint(flow.starts)
            waits.append(Wait(loop, depth, is_direct, is_finiteness_test, inner_terms))
    return waits


def _may_quit(flow: Flow) -> bool:
    """Whether the value is the test of a branch that leaves every loop."""
    parents = (flow.source.parents[node] for node in flow.nodes)
    return any(isinstance(each, ast.If) and any(map(quits, ast.walk(each))) for each in parents)


def _compared(flow: Flow) -> set[Term]:
    """The variables in all the comparisons of the function that a flow starts in."""
    functions = filter(None, map(flow.source.function_of, flow.starts))
    nodes = (node for function in functions for node in ast.walk(function))
    return set(terms_in(node for node in nodes if isinstance(node, ast.Compare)))
