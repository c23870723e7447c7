"""The figures that every callback logs."""

from __future__ import annotations

from .._devices import resolve
from .._peaks import Interval
from .._usage import usage


def read(interval: Interval) -> dict[str, int]:
    """The usage now, and the peaks since the interval began or was last read."""
    peaks, now = interval.take(resolve(None)), usage()
    figures = {
        "allocated": now.allocated,
        "cache": now.cache,
        "misc": now.misc,
        "peak_allocated": peaks.allocated,
        "peak_reserved": peaks.reserved,
    }
    return {f"memory/{name}": size for name, size in figures.items() if size is not None}
