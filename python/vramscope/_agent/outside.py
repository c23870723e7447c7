"""What this process holds on a card outside PyTorch's allocator: its context, NCCL, and extensions."""

from __future__ import annotations

import os
import sys

from .._protocol import facts, journal, variables
from . import native, probe

_ON_REAL_CARDS = variables.REAL_CARDS in os.environ


def watch(index: int, uuid: str) -> None:
    """Have the probe read a real card from time to time."""
    if _ON_REAL_CARDS:
        native.probe_watch_card(index, uuid.encode(), _has_context(index))


def process_total(index: int) -> int | None:
    """All that the process holds on a card, if that can be known. A real card's reading is recorded too."""
    if not _ON_REAL_CARDS:
        return native.vgpu_process_total(index) or None
    reserved = _reserved(index)
    total: int | None = native.probe_process_total(index, reserved) or None
    # Another thread may have allocated meanwhile.
    if total is not None and _reserved(index) == reserved:
        probe.record(journal.Measured(index, total - reserved))
    return total


def finish(index: int) -> None:
    """Take a last reading of a real card."""
    if _ON_REAL_CARDS and _has_context(index) and process_total(index) is None:
        probe.report(facts.driver_hides_process())


def _has_context(index: int) -> bool:
    return bool(sys.modules["torch"]._C._cuda_hasPrimaryContext(index))


def _reserved(index: int) -> int:
    return int(sys.modules["torch"]._C._cuda_memoryStats(index)["reserved_bytes"]["all"]["current"])
