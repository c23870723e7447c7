"""Stands between each `DataLoader` and the program, to see its batches and to hand over others."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from ..hooks import Call
from ..tracebacks import call_original
from .batch_log import FIRST, BatchLog

#: The feed of each loader that is alive.
feeds: weakref.WeakKeyDictionary[Any, Feed] = weakref.WeakKeyDictionary()
#: The number of the batch that the program was last given before its turn.
given_early: int | None = None


def start_epoch(call: Call) -> None:
    call()
    loader = call["loader"]
    feeds.setdefault(loader, Feed(loader))
    # An iterator outlives its loader in `for batch in DataLoader(...)`, and the feed has to as well.
    call.first._vramscope_loader = loader


def next_batch(call: Call) -> Any:
    loader = getattr(call.first, "_vramscope_loader", None)
    return feeds[loader].next(call) if loader in feeds else call()


class Feed:
    """Decides which batch the program gets next from one loader. It keeps no loader or worker alive."""

    #: The `__next__` of the loader's iterators, without the hook.
    _next: Callable[[Any], Any]

    def __init__(self, loader: Any) -> None:
        self._loader: weakref.ref[Any] = weakref.ref(loader)
        #: The iterator that was last read.
        self._iterator: Callable[[], Any] = lambda: None
        self.log = BatchLog()
        self.lock = threading.RLock()
        self.is_exhausted = self.has_failed = self.was_looked_through = self._is_for_training = False
        #: How many batches the program has been given: so far, and by the end of each iteration.
        self.given = 0
        self.given_by_iteration: list[int] = []
        #: The numbers of the batches that the program gets next, in place of the loader's.
        self.planned: deque[int] = deque()
        #: What the look-ahead took from an iterator. The program gets as many, so its epoch keeps its length.
        self._owed: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    @functools.cached_property
    def length(self) -> int | None:
        """The batches in an epoch, if the loader knows."""
        loader: Any = self._loader()
        try:
            return len(loader)
        except TypeError:
            return None

    def resume(self) -> Any:
        """The iterator that was last read, or a new one if it has gone, as after `next(iter(loader))`."""
        iterator, loader = self._iterator(), self._loader()
        return iter(loader) if iterator is None and loader is not None else iterator

    def next(self, call: Call) -> Any:
        """The batch that the program gets from `next(iterator)`."""
        self._next, iterator = call.function, call.first
        if torch.is_grad_enabled():
            self._is_for_training = True
        elif self._is_for_training and iterator is not self._iterator():
            # The program is evaluating on its training data.
            return call()
        with self.lock:
            if (number := self._next_substitute(iterator)) is not None:
                batch = self.log.copy_of(number)
            else:
                batch = self._take(iterator)
                if not self.was_looked_through:
                    self.log.keep_only([*self.log.largest.values(), *self.planned])
            self.given += 1
            return batch

    def take_ahead(self, iterator: Any) -> Any:
        """Take a batch that the program has not asked for."""
        batch = self._take(iterator)
        self.was_looked_through = True
        self._owed[iterator] = self._owed.get(iterator, 0) + 1
        return batch

    def plan(self, numbers: list[int], per_iteration: int) -> None:
        """Give each as the last batch of an iteration, when the earlier ones' gradients are in memory too."""
        with self.lock:
            for number in numbers:
                while (self.given + len(self.planned) + 1) % per_iteration:
                    self.planned.append(FIRST)
                self.planned.append(number)

    def _take(self, iterator: Any) -> Any:
        self._iterator = weakref.ref(iterator)
        try:
            batch = call_original(self._next, iterator)
        except StopIteration:
            self.is_exhausted = True
            raise
        self.is_exhausted = False
        self.log.add(batch)
        return batch

    def _next_substitute(self, iterator: Any) -> int | None:
        """The number of the batch to give in place of the iterator's own, if any."""
        global given_early
        number = None
        if self._owed.get(iterator):
            self._owed[iterator] -= 1
            number = FIRST
        if self.planned:
            number = self.planned.popleft()
            if number != FIRST:
                given_early = number
        return number
