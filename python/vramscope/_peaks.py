"""The allocator's true peaks over any interval of a program, leaving PyTorch's own peak counters alone.

The extension keeps the highest totals since they were last taken. Whenever any interval begins or is read,
they are taken and applied to every interval that is open, so intervals nest and overlap freely.
"""

from __future__ import annotations

import functools
import threading
import weakref

from . import _core, _devices
from ._devices import Totals

_ALLOCATOR_LIBRARY = "libc10_cuda.so"

_lock = threading.RLock()
_open: weakref.WeakSet[Interval] = weakref.WeakSet()


@functools.cache
def why_unhooked() -> str | None:
    """Hook the allocator. Returns the reason if that cannot be done."""
    try:
        import torch
    except ModuleNotFoundError:
        return None
    if not torch.backends.cuda.is_built():
        return None
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        return f"the allocator is {backend}"
    try:
        _core.hook_allocator(_ALLOCATOR_LIBRARY)
    except OSError as error:
        return str(error)
    return None


def _update_open_intervals() -> None:
    for index, allocated, reserved in _core.take_allocator_peaks():
        for interval in _open:
            interval.raise_to(index, Totals(allocated, reserved))


class Interval:
    """An interval of the program that began when this was made."""

    def __init__(self) -> None:
        self._is_unhooked = why_unhooked() is not None
        with _lock:
            _update_open_intervals()
            self._begin()
            _open.add(self)

    def _begin(self) -> None:
        self._peaks = {index: _devices.counters(index) for index in _devices.in_use()}
        self._counters_before = self._fallback_peaks()

    def raise_to(self, index: int, totals: Totals) -> None:
        self._peaks[index] = self._peaks.get(index, Totals()).highest(totals)

    def peaks(self) -> dict[int, Totals]:
        """The peaks of each device so far."""
        with _lock:
            if self in _open:
                _update_open_intervals()
                self._update_from_counters()
            return dict(self._peaks)

    def take(self, index: int | None) -> Totals:
        """Return the peaks of a card, or zeros for none, and begin again."""
        with _lock:
            peaks = self.peaks()
            self._begin()
        return Totals() if index is None else peaks.get(index, Totals())

    def close(self) -> None:
        with _lock:
            self.peaks()
            _open.discard(self)

    def _fallback_peaks(self) -> dict[int, Totals]:
        """PyTorch's own peak counters, which are used only if the allocator cannot be hooked."""
        if not self._is_unhooked:
            return {}
        return {index: _devices.counters(index, "peak") for index in _devices.in_use()}

    def _update_from_counters(self) -> None:
        """A peak that has changed was set in this interval. If not, the current total is a lower bound."""
        for index, peak in self._fallback_peaks().items():
            before, now = self._counters_before.get(index, Totals()), _devices.counters(index)
            allocated = now.allocated if peak.allocated == before.allocated else peak.allocated
            reserved = now.reserved if peak.reserved == before.reserved else peak.reserved
            self.raise_to(index, Totals(allocated, reserved))
