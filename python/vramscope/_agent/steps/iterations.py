"""Counts the iterations of a training loop, and ends the program when `--steps` is reached.

An iteration is not a call of `step()`. A program may have several optimizers, one for each parameter, or one
that it calls for each group of its weights. So steps are counted for each set of parameters, once for each
pass through the model, and the set that has had the most says how many iterations there have been.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from ..._protocol import facts, journal
from .. import endings, labels, native, optimizers, probe
from ..timing import clock
from .worst_batch import WorstBatch

#: How many more iterations to wait for an optimizer that steps less often than the others.
MAX_EXTRA_ITERATIONS = 20
#: After this many backward passes with no optimizer, the program is taken to update its weights by hand.
PASSES_WITHOUT_OPTIMIZER = 20
#: A smaller share of weights with no state is ignored. Many models have a part, such as a pooler, unused.
NOTABLE_SHARE = 0.05


@dataclass
class _ParameterSet:
    """The parameters that one call of `step()` updates."""

    steps: int = 0
    #: The pass after which it took its last step.
    last_pass: int | None = None


class Steps:
    """`limit` is the value of `--steps`. With 0, it only counts."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.iterations = 0
        #: Whether the program has ever made an optimizer.
        self.has_optimizer = False
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        #: The forward and backward passes that have begun, and the backward passes that have ended.
        self._passes = self._backward_passes = 0
        #: By the id of the set's first parameter.
        self._sets: dict[int, _ParameterSet] = defaultdict(_ParameterSet)
        #: The ids of all the parameters that have taken a step.
        self._stepped: set[int] = set()
        #: The size of the optimizers' state after each iteration.
        self._state_sizes: list[int] = []
        self._worst_batch = WorstBatch() if limit else None
        #: The iteration to stop after, once that is known.
        self._final_iteration: int | None = None
        #: The process that is to stop. A DataLoader's worker inherits all this, and may call modules too.
        self._process: int | None = None
        self._is_stopping = False

    def on_new_optimizer(self, optimizer: Any) -> None:
        self._optimizers[id(optimizer)] = optimizer
        self.has_optimizer = True

    def on_pass(self) -> None:
        """A forward or a backward pass begins. Nothing earlier shows that the iteration before it is over."""
        self._passes += 1
        final = self._final_iteration
        if final is not None and (self.iterations > final or self._is_complete(final)):
            self._stop()

    def on_backward(self) -> None:
        """A backward pass has ended. If weights are updated by hand, it counts as a step."""
        self._backward_passes += 1
        if self._limit and not self.has_optimizer and self._backward_passes > PASSES_WITHOUT_OPTIMIZER:
            self.on_step(None)

    def on_step(self, optimizer: Any) -> None:
        ids = [id(each) for each in optimizers.parameters(optimizer)]
        self._stepped.update(ids)
        updated = self._sets[ids[0] if ids else id(optimizer)]
        if not self._passes or updated.last_pass != self._passes:
            updated.steps += 1
        updated.last_pass = self._passes
        is_new_iteration = updated.steps > self.iterations
        if is_new_iteration:
            self.iterations += 1
        # The iterations that run the largest batch are reported as part of the last.
        counts = is_new_iteration and self._final_iteration is None
        if labels.is_recording:
            native.probe_count_step(counts)
        if counts:
            clock.end_step()
        if counts and self._worst_batch:
            self._worst_batch.on_iteration()

    def check_limit(self) -> None:
        """Decide when to stop. Call it after a step, from the program's own thread and not autograd's."""
        if self._worst_batch and self._final_iteration is None:
            if len(self._state_sizes) < self.iterations:
                self._state_sizes.append(sum(map(optimizers.state_size, list(self._optimizers.values()))))
            if self._has_reached_limit():
                self._final_iteration = self.iterations + self._worst_batch.schedule()
                self._process = os.getpid()
        # With no modules and no autograd, there is no next pass to stop at.
        final = self._final_iteration
        if not self._passes and final is not None and self._is_complete(final):
            self._stop()

    def _has_reached_limit(self) -> bool:
        if self.iterations >= self._limit + MAX_EXTRA_ITERATIONS:
            return True
        fewest_steps = min((each.steps for each in self._sets.values()), default=0)
        return fewest_steps >= self._limit and not self._has_idle_optimizer()

    def _is_complete(self, iteration: int) -> bool:
        """Whether every optimizer that steps in each iteration has done so in this one."""
        if self.iterations < iteration:
            return False
        return iteration == 1 or not any(each.steps == iteration - 1 for each in self._sets.values())

    def _has_idle_optimizer(self) -> bool:
        for optimizer in list(self._optimizers.values()):
            trained = [id(each) for each in optimizers.parameters(optimizer) if each.requires_grad]
            if trained and self._stepped.isdisjoint(trained):
                return True
        return False

    def _why_state_may_grow(self) -> facts.Fact | None:
        if not self.has_optimizer:
            return facts.no_optimizer(passes=PASSES_WITHOUT_OPTIMIZER)
        if self._has_idle_optimizer():
            return facts.idle_optimizer()
        recent = self._state_sizes[-3:]
        if len(recent) == 3 and all(before < after for before, after in itertools.pairwise(recent)):
            return facts.growing_optimizer_state()
        if (share := optimizers.share_without_state(list(self._optimizers.values()))) >= NOTABLE_SHARE:
            return facts.weights_without_state(share=share)
        return None

    def _stop(self) -> None:
        if self._process != os.getpid():
            return
        if self._is_stopping:
            # The program caught the `SystemExit` and went on.
            endings.exit_now(0)
        self._is_stopping = True
        if self._worst_batch:
            self._worst_batch.on_stop(self.iterations)
        if reason := self._why_state_may_grow():
            probe.report(reason)
        probe.record(journal.Stopped())
        # In any other thread, `SystemExit` would end only that thread.
        if threading.current_thread() is not threading.main_thread():
            endings.exit_now(0)
        raise SystemExit(0)
