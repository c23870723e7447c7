"""Makes `--steps` run the largest batch of the epoch too, or say that it could not."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import math
import os
from datetime import timedelta
from typing import NamedTuple

import torch

from ..._protocol import facts, variables
from .. import probe
from . import loaders
from .loaders import Feed
from .look_ahead import look_ahead

SECONDS = float(os.environ.get(variables.LOOK_AHEAD, "0"))


class _Allocations(NamedTuple):
    """A number of allocations, and the bytes that they asked for."""

    number: int
    size: int

    @classmethod
    def so_far(cls) -> _Allocations:
        stats = torch.cuda.memory_stats_as_nested_dict()
        return cls(stats["allocation"]["all"]["allocated"], stats["requested_bytes"]["all"]["allocated"])

    def since(self, earlier: _Allocations) -> _Allocations:
        return _Allocations(self.number - earlier.number, self.size - earlier.size)


class WorstBatch:
    def __init__(self) -> None:
        #: The iterations before those that run the largest batches.
        self._iterations = 0
        #: The running totals at the end of each of them.
        self._totals: list[_Allocations] = []
        #: The feeds that the training loop reads.
        self._feeds: list[Feed] = []
        #: Whether a batch is to be run that is more than twice as large as those before it.
        self._expects_more_memory = False

    def on_iteration(self) -> None:
        self._iterations += 1
        for feed in list(loaders.feeds.values()):
            feed.given_by_iteration.append(feed.given)
        if torch.cuda.is_initialized():
            self._totals.append(_Allocations.so_far())

    def schedule(self) -> int:
        """Find the largest batches, and return how many more iterations it takes to run them."""
        # Loaders that are read at the same rate are taken to belong together.
        groups: dict[int, list[Feed]] = {}
        for feed in list(loaders.feeds.values()):
            if per_iteration := self._batches_per_iteration(feed):
                groups.setdefault(per_iteration, []).append(feed)
                self._feeds.append(feed)
        # This comes before the look-ahead, which logs batches that have not been run.
        ran_several_shapes = any(len({size.shape for size in feed.log.sizes}) > 1 for feed in self._feeds)
        more = 0
        for per_iteration, group in groups.items():
            more = max(more, self._schedule_group(group, per_iteration, SECONDS / len(groups)))
        batches_vary = ran_several_shapes or any(feed.log.varies for feed in self._feeds)
        if not batches_vary and self._has_memory_varied():
            _flag_varying_batches("no DataLoader's batches show what is to come")
        atexit.register(self.on_exit)
        return _most_of_any_rank(more)

    def _batches_per_iteration(self, feed: Feed) -> int:
        """How many batches the training loop takes from a loader at a time, or 0 if it takes none."""
        # A loader that was made late had given nothing before.
        totals = [0] * (self._iterations + 1 - len(feed.given_by_iteration)) + feed.given_by_iteration
        taken = [after - before for before, after in itertools.pairwise(totals)]
        # The first iteration's count includes prefetched batches, and one that ends an epoch has fewer.
        most = max(taken[1:] or taken)
        # A loader that was read from end to end within a single iteration is for evaluation.
        is_whole_epoch = feed.is_exhausted and most >= (feed.length or math.inf) > 1
        return 0 if is_whole_epoch and self._iterations > 1 and taken.count(most) == 1 else most

    def _schedule_group(self, group: list[Feed], per_iteration: int, seconds: float) -> int:
        had_time = look_ahead(group, seconds)
        # The program may have fetched batches that it has not run yet.
        run = {feed: min(feed.given, per_iteration * self._iterations) for feed in group}
        numbers: list[int] = []
        for feed in group:
            log = feed.log
            # The first iteration ran without the optimizer's state, so it does not count.
            already_run = log.sizes[per_iteration : run[feed]] or log.sizes[:1]
            candidates = log.candidates(already_run) if seconds and not log.obstacle else []
            _report_look_ahead(feed, had_time, candidates)
            numbers += [number for number in candidates if number not in numbers]
            largest_run = max(size.measures["padded"] for size in already_run)
            if any(log.size_of(number).measures["padded"] > 2 * largest_run for number in candidates):
                self._expects_more_memory = True
        if not numbers:
            return 0
        for feed in group:
            if not feed.log.obstacle:
                feed.plan(numbers, per_iteration)
        batches_to_run = max(feed.given - run[feed] + len(feed.planned) for feed in group)
        return math.ceil(batches_to_run / per_iteration)

    def _allocations_by_iteration(self) -> list[_Allocations]:
        return [after.since(before) for before, after in itertools.pairwise(self._totals)]

    def _has_memory_varied(self) -> bool:
        """Whether two iterations made the same allocations in different sizes."""
        return any(
            one.number == other.number and not math.isclose(one.size, other.size, rel_tol=1e-4)
            for one, other in itertools.combinations(self._allocations_by_iteration(), 2)
        )

    def on_stop(self, iterations: int) -> None:
        """Flag a largest batch that did not run. `iterations` includes those that were added for them."""
        atexit.unregister(self.on_exit)
        extra_iterations = iterations - self._iterations
        if any(feed.planned for feed in self._feeds):
            _flag_varying_batches("the program did not take the largest")
        elif self._expects_more_memory and len(self._totals) > 1 and extra_iterations > 0:
            usual = max(each.size for each in self._allocations_by_iteration())
            if _Allocations.so_far().since(self._totals[-1]).size < usual * extra_iterations * 1.01:
                _flag_varying_batches(
                    "the largest took no more memory than the others, so the program may have skipped it"
                )

    def on_exit(self) -> None:
        """The program has ended before it could be stopped."""
        if any(feed.planned for feed in self._feeds):
            _flag_varying_batches("the program ended before it took the largest")
        elif any(feed.was_looked_through for feed in self._feeds):
            probe.report(facts.last_batches_changed())


def _flag_varying_batches(reason: str) -> None:
    probe.report(facts.batches_may_vary(reason=reason))


def _report_look_ahead(feed: Feed, had_time: bool, candidates: list[int]) -> None:
    count, length = feed.log.count, feed.length
    is_whole = had_time or feed.is_exhausted
    if feed.has_failed:
        probe.report(facts.loader_failed(obstacle=str(feed.log.obstacle)))
    elif feed.log.varies and (feed.log.obstacle or not is_whole):
        seen = f"{count} of {length}" if length else f"the first {count}"
        _flag_varying_batches(feed.log.obstacle or f"--look-ahead gave time to see only {seen} batches")
    elif feed.log.varies and variables.WORLD_SIZE in os.environ:
        _flag_varying_batches("only rank 0's batches were seen")
    if not feed.log.obstacle:
        largest = (candidates[0], str(feed.log.size_of(candidates[0]))) if candidates else None
        probe.report(facts.looked_ahead(only_first=None if is_whole else count, largest=largest))


def _most_of_any_rank(iterations: int) -> int:
    """Agree on a number of iterations with the other ranks, which wait for each other in every one."""
    dist = torch.distributed
    if not (dist.is_available() and dist.is_initialized()) or variables.WORLD_SIZE in os.environ:
        return iterations
    store = dist.distributed_c10d._get_default_store()
    keys = [f"vramscope/{rank}" for rank in range(dist.get_world_size())]
    store.set(keys[dist.get_rank()], str(iterations))
    # A rank that trains nothing never sets its key, and the wait times out.
    with contextlib.suppress(RuntimeError):
        store.wait(keys, timedelta(seconds=SECONDS + 30))
        return max(int(store.get(key)) for key in keys)
    return iterations
