"""Makes `--steps` run the largest batch of the epoch too, or say that it could not."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import math
import os
from datetime import timedelta

import torch

from . import loaders, probe
from .loaders import Feed

SECONDS = float(os.environ.get("VRAMSCOPE_LOOK_AHEAD", "0"))


class WorstBatch:
    def __init__(self) -> None:
        loaders.install()
        self.iterations = 0
        #: The allocations so far and their bytes, at the end of each iteration.
        self.totals: list[tuple[int, int]] = []
        #: The feeds whose largest batch is still to be run.
        self.pending: list[Feed] = []

    def on_iteration(self) -> None:
        self.iterations += 1
        for feed in list(loaders.feeds.values()):
            feed.marks.append(feed.given)
        if torch.cuda.is_initialized():
            stats = torch.cuda.memory_stats_as_nested_dict()
            self.totals.append(
                (stats["allocation"]["all"]["allocated"], stats["requested_bytes"]["all"]["allocated"])
            )

    def arrange(self) -> int:
        """Find the largest batches, and return how many more iterations it takes to run them."""
        feeds = [feed for feed in list(loaders.feeds.values()) if self._stride(feed)]
        more = [self._arrange(feed, SECONDS / len(feeds)) for feed in feeds]
        if not any(feed.varies for feed in feeds) and self._has_varied():
            _doubt("no DataLoader's batches show what is to come")
        atexit.register(self.on_end)
        return _most_of_any_rank(max(more, default=0))

    def _stride(self, feed: Feed) -> int:
        """The batches that an iteration takes, or 0 if the loader has not been feeding the loop."""
        marks = [0] * (self.iterations + 1 - len(feed.marks)) + feed.marks
        # The first iteration's include those that are fetched ahead, and one that ends an epoch has fewer.
        strides = [after - before for before, after in itertools.pairwise(marks)]
        stride = max(strides[1:] or strides)
        is_whole_epoch = feed.is_exhausted and self.iterations > 1 and stride >= (feed.length or math.inf) > 1
        return 0 if is_whole_epoch and strides.count(stride) == 1 else stride

    def _arrange(self, feed: Feed, seconds: float) -> int:
        stride, given = self._stride(feed), feed.given
        is_whole = feed.look_ahead(seconds)
        # The first iteration ran without the optimizer's state, so it does not count.
        done = min(given, stride * self.iterations)
        candidates = [] if feed.obstacle else feed.candidates(feed.sizes[stride:done] or feed.sizes[:1])
        if feed.has_failed:
            probe.caveat("incomplete", f"The loader's {feed.obstacle}".rstrip(".") + ".", decisive=True)
        elif feed.varies and not is_whole:
            seen = f"{len(feed.sizes)} of {feed.length}" if feed.length else f"the first {len(feed.sizes)}"
            _doubt(feed.obstacle or f"--look-ahead gave time to see only {seen} batches")
        elif feed.varies and "VRAMSCOPE_WORLD_SIZE" in os.environ:
            _doubt("only rank 0's batches were seen")
        if not feed.obstacle:
            probe.caveat("incomplete", _account(feed, is_whole, candidates))

        if len(feed.sizes) > given or candidates:
            feed.take_over(candidates, stride)
        if not candidates:
            return 0
        self.pending.append(feed)
        return math.ceil((given - done + len(feed.planned)) / stride)

    def _has_varied(self) -> bool:
        """Whether two iterations made the same allocations in different sizes."""
        steps = [(count - was, size - had) for (was, had), (count, size) in itertools.pairwise(self.totals)]
        return any(
            one[0] == other[0] and not math.isclose(one[1], other[1], rel_tol=1e-4)
            for one, other in itertools.combinations(steps, 2)
        )

    def on_end(self) -> None:
        if any(feed.planned for feed in self.pending):
            _doubt("the program ended before it took the largest")


def _doubt(reason: str) -> None:
    message = f"Its batches vary in size, and a later one may need more: {reason}."
    probe.caveat("incomplete", message, decisive=True)


def _account(feed: Feed, is_whole: bool, candidates: list[loaders.Candidate]) -> str:
    seen = "The rest of the epoch was" if is_whole else f"The first {len(feed.sizes)} batches were"
    if not candidates:
        return f"{seen} looked through, and no batch is larger than those that were run."
    first = candidates[0]
    return (
        f"{seen} looked through, and the largest batch was run too: number {first.number}, of {first.size}."
    )


def _most_of_any_rank(iterations: int) -> int:
    """Ranks wait for each other in every iteration, so they must all run the same number."""
    dist = torch.distributed
    if not (dist.is_available() and dist.is_initialized()) or "VRAMSCOPE_WORLD_SIZE" in os.environ:
        return iterations
    store, keys = dist.distributed_c10d._get_default_store(), range(dist.get_world_size())
    store.set(f"vramscope/{dist.get_rank()}", str(iterations))
    # A rank that trains nothing never comes.
    with contextlib.suppress(RuntimeError):
        store.wait([f"vramscope/{rank}" for rank in keys], timedelta(seconds=SECONDS + 30))
        return max(int(store.get(f"vramscope/{rank}")) for rank in keys)
    return iterations
