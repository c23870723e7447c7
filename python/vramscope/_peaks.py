"""The allocator's true peaks over any interval of a program, leaving PyTorch's own peak counters alone.

The extension keeps the highest totals since they were last taken. Whenever any interval begins or is read,
they are taken and credited to every interval that is open, so intervals nest and overlap freely.
"""

from __future__ import annotations

import functools
import threading
import weakref

from . import _core, _devices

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


def _credit_open_intervals() -> None:
    for index, allocated, reserved in _core.take_allocator_peaks():
        for interval in _open:
            interval.credit(index, allocated, reserved)


class Interval:
    """An interval of the program that began when this was made."""

    def __init__(self) -> None:
        self._is_unhooked = why_unhooked() is not None
        with _lock:
            _credit_open_intervals()
            self._peaks = {index: _devices.counters(index) for index in _devices.in_use()}
            self._counters_before = self._pytorchs_peaks()
            _open.add(self)

    def credit(self, index: int, allocated: int, reserved: int) -> None:
        before = self._peaks.get(index, (0, 0))
        self._peaks[index] = max(before[0], allocated), max(before[1], reserved)

    def peaks(self) -> dict[int, tuple[int, int]]:
        """The allocated and the reserved peak of each device so far."""
        with _lock:
            if self in _open:
                _credit_open_intervals()
                self._credit_from_counters()
            return dict(self._peaks)

    def peaks_of(self, device: _devices.Device) -> tuple[int, int]:
        """The peaks of one device. With no index, those of the fullest."""
        _devices.check(device)
        (is_cuda, index), peaks = _devices.parse(device), self.peaks()
        if not is_cuda:
            return 0, 0
        return max(peaks.values(), default=(0, 0)) if index is None else peaks.get(index, (0, 0))

    def close(self) -> None:
        with _lock:
            self.peaks()
            _open.discard(self)

    def _pytorchs_peaks(self) -> dict[int, tuple[int, int]]:
        return {index: _devices.counters(index, "peak") for index in _devices.in_use() if self._is_unhooked}

    def _credit_from_counters(self) -> None:
        """PyTorch's peak belongs to this interval only if it has moved. Else the present is a floor."""
        for index, peaks in self._pytorchs_peaks().items():
            before, now = self._counters_before.get(index, (0, 0)), _devices.counters(index)
            self.credit(
                index, *(peaks[each] if peaks[each] != before[each] else now[each] for each in range(2))
            )
