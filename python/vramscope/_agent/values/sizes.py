"""Follows the tensors whose size a placeholder set, as in `boxes[scores > 0.9]`, and says if they matter."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from ..._protocol import facts
from ..._protocol.journal import FailedAllocation
from .. import probe
from ..operators import Arguments, Run, tensors
from .computing import memory
from .tracing.source import Line

#: Less than this is not reported, whatever its share of the peak.
NOTABLE_BYTES = 16 << 20


class Count(NamedTuple):
    """How many elements a placeholder selected, out of how many, and where."""

    selected: int
    out_of: int
    line: Line | None


#: The count that is a dimension of each such tensor, by the id of its storage, and the bytes of them all.
followed: dict[int, Count] = {}
_bytes = 0
#: The count behind the running operator: from one of its inputs, or made within it.
_current: Count | None = None
#: How many operators are running, one within another.
_depth = 0
#: For each line, the most that its tensors were reported to lack.
_missing: dict[Line | None, int] = {}
#: The lines that were reported to set the peak.
_at_peak: set[Line | None] = set()


def follow(count: Count, outputs: list[Tensor]) -> None:
    """Start to follow the outputs of an operator such as `nonzero`."""
    global _current
    _add(count, outputs)
    if _depth:
        _current = count


def run(arguments: Arguments, operator: Run) -> Any:
    """Run an operator. Its results inherit a count from its inputs if they have it as a dimension."""
    global _current, _depth
    if followed:
        _current = _inherited(arguments) or _current
    _depth += 1
    try:
        result = operator()
        if _current is not None:
            _add(_current, tensors(result))
        return result
    finally:
        _depth -= 1
        if not _depth:
            _current = None


def on_out_of_memory(oom: FailedAllocation) -> None:
    count = _current or next(reversed(followed.values()), None)
    if count is not None:
        probe.report(
            facts.placeholder_ran_out(bytes=_bytes + (oom.requested if _current else 0)), at=count.line
        )


def _inherited(arguments: Arguments) -> Count | None:
    for tensor in filter(memory.is_dense, tensors(list(arguments.values()))):
        count = followed.get(id(tensor.untyped_storage()))
        if count is not None and count.selected in tensor.shape:
            return count
    return None


def _add(count: Count, outputs: Iterable[Tensor]) -> None:
    global _bytes
    for output in outputs:
        if output.is_cuda and memory.is_dense(output) and count.selected in output.shape:
            storage = output.untyped_storage()
            if id(storage) not in followed:
                followed[id(storage)] = count
                _bytes += storage.nbytes()
                weakref.finalize(storage, _remove, id(storage), storage.nbytes()).atexit = False
                _flag_if_large(count, output)


def _remove(key: int, size: int) -> None:
    global _bytes
    del followed[key]
    _bytes -= size


def _flag_if_large(count: Count, output: Tensor) -> None:
    if count.line not in _at_peak and _bytes > NOTABLE_BYTES and 2 * _bytes > memory.allocated("peak"):
        _at_peak.add(count.line)
        probe.report(facts.placeholder_set_peak(), at=count.line)
    largest = math.prod(count.out_of if size == count.selected else size for size in output.shape)
    missing = largest * output.itemsize - output.nbytes
    # A size that creeps up is not reported at every step.
    if missing > 1.01 * _missing.get(count.line, NOTABLE_BYTES):
        _missing[count.line] = missing
        probe.report(facts.placeholder_too_small(missing=missing), at=count.line)
