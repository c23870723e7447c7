"""Counts the iterations of a training loop, and ends the program when `--steps` has had enough.

An iteration is not a call of `step()`. A program may have several optimizers, one for each parameter, or one
that it calls for each group of its weights. So steps are counted for each set of parameters, once for each
pass through the model, and the set that has had the most says how many iterations there have been.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections import Counter
from typing import Any

import torch

from . import probe
from .worst_batch import WorstBatch

#: How many more iterations to wait for an optimizer that steps less often than the others.
PATIENCE = 20


class Steps:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.iterations = 0
        self.passes = 0
        #: By the id of an optimizer's first parameter: its steps, and the pass after which it took the last.
        self.taken: Counter[int] = Counter()
        self.last_pass: dict[int, int] = {}
        self.optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.stepped: set[int] = set()
        self.worst_batch = WorstBatch() if limit else None
        #: The iteration to stop after, once that is known.
        self.last: int | None = None
        self.is_stopping = False

    def on_new_optimizer(self, optimizer: Any, *_: object) -> None:
        self.optimizers[id(optimizer)] = optimizer

    def on_pass(self) -> None:
        """A forward or a backward pass begins. Only that shows that the iteration before it is over."""
        self.passes += 1
        if self.last is not None and (self.iterations > self.last or self._has_ended(self.last)):
            self._stop()

    def on_step(self, optimizer: Any, recording: bool) -> None:
        parameters = _parameters(optimizer)
        key = parameters[0] if parameters else id(optimizer)
        self.stepped.update(parameters)
        if not self.passes or self.last_pass.get(key) != self.passes:
            self.taken[key] += 1
        self.last_pass[key] = self.passes
        is_new = self.taken[key] > self.iterations
        self.iterations += is_new
        # The iterations that run the largest batch count as part of the last.
        counts = is_new and self.last is None
        if recording:
            probe.count_step(counts)
        if counts and self.worst_batch:
            self.worst_batch.on_iteration()

    def settle(self) -> None:
        """Steps have been taken, and the program's own thread has control."""
        if self.worst_batch and self.last is None and self._has_had_enough():
            self.last = self.iterations + self.worst_batch.arrange()
        # With no modules and no autograd, there is no pass to wait for.
        if not self.passes and self.last is not None and self._has_ended(self.last):
            self._stop()

    def _has_had_enough(self) -> bool:
        if self.iterations >= self.limit + PATIENCE:
            return True
        return min(self.taken.values(), default=0) >= self.limit and not self._has_idle_optimizer()

    def _has_ended(self, iteration: int) -> bool:
        """Whether every optimizer that steps in each iteration has done so in this one."""
        return self.iterations >= iteration and (iteration == 1 or iteration - 1 not in self.taken.values())

    def _has_idle_optimizer(self) -> bool:
        def is_idle(optimizer: Any) -> bool:
            groups = getattr(optimizer, "param_groups", ())
            trained = [id(each) for group in groups for each in group["params"] if each.requires_grad]
            return bool(trained) and self.stepped.isdisjoint(trained)

        return any(map(is_idle, list(self.optimizers.values())))

    def _stop(self) -> None:
        if self.is_stopping:
            # The program has caught the exit.
            _leave()
        self.is_stopping = True
        if self.worst_batch:
            self.worst_batch.on_end()
        if self._has_idle_optimizer():
            message = "One of its optimizers had not yet taken a step, so its state is not counted."
            probe.caveat("incomplete", message, decisive=True)
        probe.tell("stopped")
        if threading.current_thread() is not threading.main_thread():
            _leave()
        raise SystemExit(0)


def _parameters(optimizer: torch.optim.Optimizer) -> list[int]:
    return [id(each) for group in optimizer.param_groups for each in group["params"]]


def _leave() -> None:
    sys.stdout.flush()
    os._exit(0)
