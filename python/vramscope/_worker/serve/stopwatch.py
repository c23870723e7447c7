"""Times the steps of one rank on the virtual clock. The engine calls `start` and `stop` in each rank."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from ..._agent.adapters.vllm import ranks
from ..._agent.stubs import vllm as kernels
from ..._agent.timing import clock, observer
from .layers import Layers, Step

#: A moment on the clock: as it is likely to be, and with all work at each end of its range.
Moment = list[float]


@dataclass(frozen=True)
class Reading:
    stage: int
    #: When each step began, and when the last one ended.
    moments: list[Moment]
    has_unpriced_layers: bool


class _Stopwatch:
    def __init__(self, worker: Any) -> None:
        self.layers = Layers(worker.get_model())
        self.keys = 0
        self.moments: list[Moment] = []
        kernels.time_operators()
        ranks.on_step = self._on_step

    def _on_step(self, plan: Any) -> None:
        """The layers' work is queued first, so that it overlaps the host's as it would layer by layer."""
        if tokens := list(plan.num_scheduled_tokens.values()):
            self.moments.append(clock.now())
            step = Step(len(tokens), sum(tokens) // len(tokens), self.keys)
            for work, times in self.layers.work(step).items():
                observer.launch(type(work).__name__.lower(), work, times=times)


@functools.cache
def _of(rank: Any) -> _Stopwatch:
    """The engine passes the worker's wrapper."""
    return _Stopwatch(rank.worker)


def start(rank: Any, keys: int) -> None:
    """From here on, every request is taken to be `keys` tokens long. Filling the cache would take minutes."""
    stopwatch = _of(rank)
    stopwatch.keys, stopwatch.moments = keys, []


def stop(rank: Any) -> Reading:
    from vllm.distributed import get_pp_group

    stopwatch = _of(rank)
    is_covered = stopwatch.layers.cover(kernels.left_to_layers)
    return Reading(get_pp_group().rank_in_group, [*stopwatch.moments, clock.now()], not is_covered)
