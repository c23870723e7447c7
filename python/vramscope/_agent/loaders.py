"""Stands between each `DataLoader` and the program, to see its batches and to hand over others."""

from __future__ import annotations

import copy
import functools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from . import failures
from .shapes import Size

#: The most batches of a loader that are run for being the largest in one way or another.
MOST_CANDIDATES = 3


@dataclass
class Candidate:
    number: int
    size: Size
    batch: Any


class Feed:
    """One loader, over all its epochs."""

    def __init__(self, loader: Any) -> None:
        self.loader = weakref.ref(loader)
        self.iterator: Callable[[], Any] = lambda: None
        self.is_exhausted = False
        self.lock = threading.RLock()
        #: The size of each batch that has been seen, and how many of them the program has been given.
        self.sizes: list[Size] = []
        self.given = 0
        self.varies = False
        #: What `given` was at the end of each iteration.
        self.marks: list[int] = []
        self.largest: dict[str, Candidate] = {}
        #: Why its batches cannot be kept or looked through.
        self.obstacle: str | None = None
        self.has_failed = False
        #: What the program gets in place of the loader's next batches, and after those.
        self.planned: deque[Any] = deque()
        self.ordinary: Candidate | None = None
        self.has_taken_over = False

    def next(self, iterator: Any) -> Any:
        with self.lock:
            if self.has_taken_over and self.ordinary:
                self.given += 1
                return self.planned.popleft() if self.planned else copy.deepcopy(self.ordinary.batch)
            batch = self._take(iterator)
            self.given += 1
            return batch

    def look_ahead(self, seconds: float) -> bool:
        """See the rest of the epoch. Returns whether there was time for all of it."""
        with self.lock:
            started, iterator, loader = time.monotonic(), self.iterator(), self.loader()
            try:
                # `next(iter(loader))` drops each iterator at once.
                if iterator is None and loader is not None and not self.is_exhausted:
                    iterator = iter(loader)
                while not self.is_exhausted and not self.obstacle:
                    if time.monotonic() - started >= (seconds if self.is_worth_longer else seconds / 4):
                        return False
                    self._take(iterator)
            except StopIteration:
                pass
            except Exception as error:
                self.obstacle = f"batch {len(self.sizes) + 1} failed with {failures.summary(error)}"
                self.has_failed = True
            return not self.obstacle

    @property
    def is_worth_longer(self) -> bool:
        """Whether its batches vary, or most of a long look would see them all."""
        return self.varies or len(self.sizes) * 4 >= (self.length or float("inf"))

    @functools.cached_property
    def length(self) -> int | None:
        try:
            return len(self.loader())  # type: ignore[arg-type]
        except TypeError:
            return None

    def candidates(self, already_run: list[Size]) -> list[Candidate]:
        """The batches that are larger, in some way, than all those that have been run."""
        chosen: list[Candidate] = []
        for measure, candidate in self.largest.items():
            rivals = [*already_run, *(each.size for each in chosen)]
            if all(candidate.size.exceeds(rival, measure) for rival in rivals):
                chosen.append(candidate)
        return chosen[:MOST_CANDIDATES]

    def take_over(self, candidates: list[Candidate], stride: int) -> None:
        """Give each candidate as the last batch of an iteration, when the gradients are there beside it."""
        with self.lock:
            for candidate in candidates:
                while self.ordinary and (self.given + len(self.planned) + 1) % stride:
                    self.planned.append(copy.deepcopy(self.ordinary.batch))
                self.planned.append(candidate.batch)
            self.has_taken_over = True

    def _take(self, iterator: Any) -> Any:
        self.iterator = weakref.ref(iterator)
        try:
            batch = _next(iterator)
        except StopIteration:
            self.is_exhausted = True
            raise
        self.is_exhausted = False
        try:
            self._see(batch)
        except Exception as error:
            self.obstacle = f"its batches cannot be copied ({failures.summary(error)})"
        return batch

    def _see(self, batch: Any) -> None:
        size = Size.of(batch)
        self.sizes.append(size)
        # An epoch's last batch may be short, which is nothing to fear.
        self.varies |= size.shape[1:] != self.sizes[0].shape[1:] or size.exceeds(self.sizes[0], "packed")
        if size.is_on_gpu:
            self.obstacle = "its batches are made on the GPU"
        leads = [name for name in size.measures if size.exceeds(self._leader(name), name)]
        if leads and not self.obstacle:
            # The program may change the batch that it is given.
            candidate = Candidate(len(self.sizes), size, copy.deepcopy(batch))
            self.largest.update(dict.fromkeys(leads, candidate))
            self.ordinary = self.ordinary or candidate

    def _leader(self, measure: str) -> Size | None:
        return self.largest[measure].size if measure in self.largest else None


_init, _next = _BaseDataLoaderIter.__init__, _BaseDataLoaderIter.__next__
_by_iterator: weakref.WeakKeyDictionary[Any, Feed] = weakref.WeakKeyDictionary()
#: The feed of each loader that is alive.
feeds: weakref.WeakKeyDictionary[Any, Feed] = weakref.WeakKeyDictionary()


def install() -> None:
    @functools.wraps(_init)
    def init(iterator: Any, loader: Any) -> None:
        _init(iterator, loader)
        _by_iterator[iterator] = feeds.setdefault(loader, Feed(loader))
        # An iterator outlives its loader in `for batch in DataLoader(...)`, and its feed has to as well.
        iterator._vramscope_loader = loader

    @functools.wraps(_next)
    def next_batch(iterator: Any) -> Any:
        feed = _by_iterator.get(iterator)
        return feed.next(iterator) if feed else _next(iterator)

    _BaseDataLoaderIter.__init__ = init  # type: ignore[assignment]
    _BaseDataLoaderIter.__next__ = next_batch  # type: ignore[assignment]
