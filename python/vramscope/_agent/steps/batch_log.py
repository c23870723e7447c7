"""The batches that one loader has produced: the size of each, and copies of the largest."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

from .. import failures
from .shapes import Size

#: The most batches of a loader that are run for being the largest by one measure or another.
MAX_CANDIDATES = 3
#: Batches are numbered from 1, over all epochs. The first is always kept, to fill gaps with.
FIRST = 1


class BatchLog:
    def __init__(self) -> None:
        self.sizes: list[Size] = []
        self.varies = False
        #: For each measure of size, the number of the largest batch.
        self.largest: dict[str, int] = {}
        #: Why the batches cannot be copied or looked through, if they cannot.
        self.obstacle: str | None = None
        self._copies: dict[int, Any] = {}

    @property
    def count(self) -> int:
        return len(self.sizes)

    def size_of(self, number: int) -> Size:
        return self.sizes[number - 1]

    def add(self, batch: Any) -> None:
        """Measure the next batch, and keep a copy if it is the largest so far in any way."""
        try:
            size = Size.of(batch)
        except Exception as error:
            size, self.varies = Size.of(None), True
            self.obstacle = f"batch {self.count + 1} cannot be measured ({failures.summary(error)})"
        self.sizes.append(size)
        self.varies |= size.differs_from(self.size_of(FIRST))
        if size.is_on_gpu:
            self.obstacle = "its batches are made on the GPU"
        elif not size.shape and self.count == 1:
            self.obstacle, self.varies = f"a batch is a {type(batch).__name__}, with no size to go by", True
        records = [measure for measure in size.measures if size.exceeds(self._largest_by(measure), measure)]
        if (records or not self._copies) and not self.obstacle:
            self.largest.update(dict.fromkeys(records, self.count))
            self.keep_latest(batch)

    def keep_latest(self, batch: Any) -> None:
        """Keep a copy of the latest batch, since the program may change the one that it is given."""
        if self.count in self._copies:
            return
        try:
            self._copies[self.count] = copy.deepcopy(batch)
        except Exception as error:
            self.obstacle = f"its batches cannot be copied ({failures.summary(error)})"

    def keep_only(self, numbers: Iterable[int]) -> None:
        wanted = {FIRST, *numbers}
        self._copies = {number: batch for number, batch in self._copies.items() if number in wanted}

    def copy_of(self, number: int) -> Any:
        """A new copy of a batch, or of the first if that one was not kept."""
        return copy.deepcopy(self._copies.get(number, self._copies[FIRST]))

    def candidates(self, already_run: list[Size]) -> list[int]:
        """The batches that are larger, by some measure, than all those that have been run."""
        chosen: list[int] = []
        for measure, number in self.largest.items():
            rivals = [*already_run, *map(self.size_of, chosen)]
            if all(self.size_of(number).exceeds(rival, measure) for rival in rivals):
                chosen.append(number)
        return chosen[:MAX_CANDIDATES]

    def _largest_by(self, measure: str) -> Size | None:
        return self.size_of(self.largest[measure]) if measure in self.largest else None
