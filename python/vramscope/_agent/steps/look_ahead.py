"""Reads the rest of an epoch without running it, to find its largest batches."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from .. import failures
from .loaders import Feed

#: The share of the time that is spent on loaders whose batches all look alike.
QUICK_SHARE = 1 / 4


def look_ahead(group: list[Feed], seconds: float) -> bool:
    """Read the loaders together, as `zip` would, since their batches may belong together.

    Returns whether there was time to read them to their ends.
    """
    started = time.monotonic()
    with contextlib.ExitStack() as locks:
        for feed in group:
            locks.enter_context(feed.lock)
        iterators = {feed: feed.resume() for feed in group if _has_more(feed)}
        while remaining := list(filter(_has_more, iterators)):
            allowed = seconds if any(map(_deserves_full_time, remaining)) else seconds * QUICK_SHARE
            if time.monotonic() - started >= allowed:
                return False
            batches = {}
            for feed in remaining:
                try:
                    batches[feed] = feed.take_ahead(iterators[feed])
                except StopIteration:
                    continue
                except Exception as error:
                    feed.log.obstacle = f"batch {feed.log.count + 1} failed with {failures.summary(error)}"
                    feed.has_failed = True
            _keep_largest(group, batches)
    return True


def _has_more(feed: Feed) -> bool:
    return not feed.is_exhausted and not feed.log.obstacle


def _deserves_full_time(feed: Feed) -> bool:
    """Whether its batches vary, or the full time would be enough to see them all."""
    if feed.log.varies:
        return True
    return bool(feed.length and feed.log.count >= feed.length * QUICK_SHARE)


def _keep_largest(group: list[Feed], latest: dict[Feed, Any]) -> None:
    """Where one loader's batch is its largest, the others keep theirs too, to be run beside it."""
    largest = {number for feed in group for number in feed.log.largest.values()}
    for feed, batch in latest.items():
        if feed.log.count in largest:
            feed.log.keep_latest(batch)
        feed.log.keep_only([*largest, *feed.planned])
