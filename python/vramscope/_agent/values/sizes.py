"""Follows the tensors whose size a placeholder set, as in `boxes[scores > 0.9]`, and says if they matter."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._protocol.journal import FailedAllocation
from .. import probe
from ..operators import Arguments, Run, tensors
from . import caveats
from .computing import memory
from .tracing.source import Line

#: Less than this is not reported, whatever its share of the peak.
NOTABLE_BYTES = 16 << 20
#: More than this share of the card could turn the verdict.
DECISIVE_SHARE = 0.05

_PEAK = "A placeholder set the peak: it chose the size of the tensors that hold most of the memory."
_OOM = "A placeholder chose the size of the tensors that ran out of memory. A real run may need much less."
_SMALL = "A placeholder chose the size of a tensor that could be far larger. A real run may need much more."


@dataclass(frozen=True)
class Count:
    """How many elements a placeholder selected, out of how many, and where."""

    selected: int
    out_of: int
    line: Line | None

    def flag(self, message: str, decisive: bool) -> None:
        if self.line is None:
            probe.caveat("unknown_value", message, decisive)
        else:
            caveats.at_line(self.line, message, decisive)


class _Storage(NamedTuple):
    sized_by: Count
    size: int


class _SizedTensors:
    """The live tensors that have a `Count` as one of their dimensions."""

    def __init__(self) -> None:
        #: By the id of the storage.
        self.storages: dict[int, _Storage] = {}
        self._bytes = 0
        #: The count behind the running operator: from one of its inputs, or made within it.
        self._current: Count | None = None
        #: How many operators are running, one within another.
        self._depth = 0
        self._flagged: set[tuple[Line | None, str]] = set()

    def follow(self, count: Count, outputs: list[Tensor]) -> None:
        """Start to follow the outputs of an operator such as `nonzero`."""
        self._add(count, outputs)
        if self._depth:
            self._current = count

    def run(self, arguments: Arguments, operator: Run) -> Any:
        """Run an operator. Its results inherit a count from its inputs if they have it as a dimension."""
        if self.storages:
            self._current = self._inherited(arguments) or self._current
        self._depth += 1
        try:
            result = operator()
            if self._current is not None:
                self._add(self._current, tensors(result))
            return result
        finally:
            self._depth -= 1
            if not self._depth:
                self._current = None

    def on_out_of_memory(self, oom: FailedAllocation) -> None:
        count = self._current or next((each.sized_by for each in reversed(self.storages.values())), None)
        at_stake = self._bytes + (oom.requested if self._current else 0)
        if count is not None and at_stake > DECISIVE_SHARE * oom.capacity:
            self._flag(count, _OOM, decisive=True)

    def _inherited(self, arguments: Arguments) -> Count | None:
        for tensor in filter(memory.is_dense, tensors(list(arguments.values()))):
            storage = self.storages.get(id(tensor.untyped_storage()))
            if storage is not None and storage.sized_by.selected in tensor.shape:
                return storage.sized_by
        return None

    def _add(self, count: Count, outputs: Iterable[Tensor]) -> None:
        for output in outputs:
            if output.is_cuda and memory.is_dense(output) and count.selected in output.shape:
                storage = output.untyped_storage()
                if id(storage) not in self.storages:
                    self.storages[id(storage)] = _Storage(count, storage.nbytes())
                    self._bytes += storage.nbytes()
                    weakref.finalize(storage, self._remove, id(storage)).atexit = False
                    self._flag_if_large(count, output)

    def _remove(self, key: int) -> None:
        self._bytes -= self.storages.pop(key).size

    def _flag_if_large(self, count: Count, output: Tensor) -> None:
        if self._bytes > NOTABLE_BYTES and 2 * self._bytes > memory.allocated("peak"):
            self._flag(count, _PEAK, decisive=False)
        largest = math.prod(count.out_of if size == count.selected else size for size in output.shape)
        missing = largest * output.itemsize - output.nbytes
        if missing > DECISIVE_SHARE * torch.cuda.get_device_properties(output.device).total_memory:
            self._flag(count, _SMALL, decisive=True)

    def _flag(self, count: Count, message: str, decisive: bool) -> None:
        if (count.line, message) not in self._flagged:
            self._flagged.add((count.line, message))
            count.flag(message, decisive)


_sized = _SizedTensors()
follow, run, on_out_of_memory = _sized.follow, _sized.run, _sized.on_out_of_memory
#: It is empty unless some tensor is being followed.
followed = _sized.storages
