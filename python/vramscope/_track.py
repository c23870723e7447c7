"""`track`: the true peaks of a block or a function."""

from __future__ import annotations

import json
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar, cast, overload

from . import _core, _devices, _distributed, _peaks
from ._agent import environment, failures
from ._devices import Device, Totals
from ._protocol import facts, variables
from ._report import Report, to_json
from ._snapshots import CrashRecorder
from ._wrappers import within

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: The allocator's statistics that make the verdict `tight` if they rise.
_CAUGHT_ERRORS = "num_ooms"
_CACHE_FREES = "num_alloc_retries"
_NOTHING_MEASURED = (
    "No GPU was used, so nothing was measured and the peak is 0. "
    "To run the tests on a virtual one: vramscope run --gpu NAME -- pytest"
)


@dataclass(frozen=True)
class Phase:
    """The highest peaks over all the times that a named phase ran."""

    calls: int = 0
    peak_allocated: int = 0
    peak_reserved: int = 0


def _caller() -> object:
    """The asyncio task that is running, or else the thread."""
    if asyncio := sys.modules.get("asyncio"):
        with suppress(RuntimeError):
            return asyncio.current_task()
    return threading.current_thread()


class _Measurement:
    """The measurement of one run of the block, or one call of the function."""

    def __init__(self, device: Device, on_oom: str | os.PathLike[str] | None) -> None:
        _devices.check(device)
        self.caller, self._device = _caller(), device
        self.is_cuda, self.index = _devices.parse(device)
        self.recorder = None if on_oom is None else CrashRecorder(on_oom)
        self.interval = _peaks.Interval()
        self.sampler = _core.Sampler()
        self.phases: dict[str, Phase] = {}
        self.peak_resident = 0
        self.error: str | None = None
        self.ran_out = False
        self.tight_events_before = self.tight_events = self._count_tight_events()
        self.is_open = True
        self.refresh()

    def refresh(self) -> None:
        """Bring the figures up to date, and have the sampler watch any card that has come into use."""
        if self.is_open:
            self.peak_resident = max(self.peak_resident, self.sampler.take_resident_peak())
            for index in _devices.in_use():
                self.sampler.watch_card(_devices.uuid(index))
            self.tight_events = self._count_tight_events()

    def covers(self, index: int) -> bool:
        return self.is_cuda and self.index in (None, index)

    def peaks(self, interval: _peaks.Interval) -> dict[int, Totals]:
        """An interval's peaks on the cards that are tracked."""
        _devices.check(self._device)
        return {index: peaks for index, peaks in sorted(interval.peaks().items()) if self.covers(index)}

    def fullest(self, interval: _peaks.Interval | None = None) -> Totals:
        return max(self.peaks(interval or self.interval).values(), default=Totals())

    def _count_tight_events(self) -> dict[str, int]:
        cards = list(filter(self.covers, _devices.in_use()))
        return {
            name: sum(_devices.statistic(card, name) for card in cards)
            for name in (_CAUGHT_ERRORS, _CACHE_FREES)
        }

    def with_verdict(self, run: dict[str, Any]) -> dict[str, Any]:
        self.refresh()
        rose = {name: count > self.tight_events_before[name] for name, count in self.tight_events.items()}
        unhooked = _peaks.why_unhooked()
        judged = _core.judge(
            to_json({**run, "error": self.error}),
            json.dumps([(facts.allocator_not_hooked(reason=unhooked), None)] if unhooked else []),
            ran_out=self.ran_out,
            caught_error=rose[_CAUGHT_ERRORS],
            cache_freed=rose[_CACHE_FREES],
        )
        return cast("dict[str, Any]", json.loads(judged))

    def close(self, error: BaseException | None) -> None:
        self.interval.close()
        self.refresh()
        self.sampler.stop()
        self.is_open = False
        self.ran_out = error is not None and failures.is_out_of_memory(error)
        # A generator that is left early has not failed.
        if error is not None and not isinstance(error, GeneratorExit):
            self.error = failures.summary(error)
        if self.recorder is not None:
            self.recorder.finish(error, self.ran_out)

    def device(self, index: int, peaks: Totals) -> dict[str, Any]:
        return {
            "index": index,
            "rank": _distributed.rank(),
            "capacity": sys.modules["torch"].cuda.get_device_properties(index).total_memory,
            "peak_allocated": peaks.allocated,
            "peak_reserved": peaks.reserved,
            "peak_process": self.sampler.card_peak(_devices.uuid(index)),
        }


class Tracker:
    """What `track` returns.

    Inside a block or a call its figures are live, and each thread or task sees its own. Afterwards they are
    those of the one that ended last.
    """

    def __init__(self, name: str | None, device: Device, on_oom: str | os.PathLike[str] | None) -> None:
        _devices.check(device)
        self._name, self._device, self._on_oom = name, device, on_oom
        self._open: list[_Measurement] = []
        self._last: _Measurement | None = None

    def __enter__(self) -> Tracker:
        self._begin()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._end(self._current, error)

    def _begin(self) -> _Measurement:
        measurement = _Measurement(self._device, self._on_oom)
        self._open.append(measurement)
        return measurement

    def _end(self, measurement: _Measurement, error: BaseException | None) -> None:
        measurement.close(error)
        self._last = measurement
        self._open.remove(measurement)

    @contextmanager
    def _call(self) -> Iterator[None]:
        """Calls may end in any order, so each keeps its own measurement."""
        measurement = self._begin()
        try:
            yield
        except BaseException as error:
            self._end(measurement, error)
            raise
        self._end(measurement, None)

    def __call__(self, function: _Function) -> _Function:
        """Track every call of a function. The wrapper's `tracker` attribute is this object."""
        self._name = self._name or getattr(function, "__qualname__", None)
        wrapper = within(self._call, function)
        vars(wrapper)["tracker"] = self
        return cast("_Function", wrapper)

    @property
    def _current(self) -> _Measurement:
        """The caller's innermost open one, or else the latest that is open, or else the last that ended."""
        caller, measurements = _caller(), list(self._open)
        if measurements:
            own = [each for each in measurements if each.caller is caller]
            return (own or measurements)[-1]
        if self._last is None:
            raise RuntimeError("Nothing has been tracked yet. Use `with vramscope.track() as t:`.")
        return self._last

    def _peaks(self) -> Totals:
        measurement = self._current
        # A test that holds a peak under a limit would pass on a figure of 0.
        if measurement.is_cuda and not _devices.in_use() and not variables.is_dry_run():
            warnings.warn(_NOTHING_MEASURED, RuntimeWarning, stacklevel=3)
        return measurement.fullest()

    @property
    def peak_allocated(self) -> int:
        """The most that tensors held, counting those from before the block."""
        return self._peaks().allocated

    @property
    def peak_reserved(self) -> int:
        """The most that the allocator held."""
        return self._peaks().reserved

    @property
    def peak_resident(self) -> int:
        """The most RAM that the process was seen to hold."""
        self._current.refresh()
        return self._current.peak_resident

    @property
    def phases(self) -> dict[str, Phase]:
        """The phases by name, in the order in which they first began."""
        return dict(self._current.phases)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Keep the peaks of a part of the block. Phases may nest, and a name may be used again."""
        if not self._open:
            raise RuntimeError("A phase belongs inside its `with vramscope.track()` block.")
        measurement, interval = self._current, _peaks.Interval()
        measurement.phases.setdefault(name, Phase())
        try:
            yield
        finally:
            interval.close()
            peaks, before = measurement.fullest(interval), measurement.phases[name]
            measurement.phases[name] = Phase(
                calls=before.calls + 1,
                peak_allocated=max(before.peak_allocated, peaks.allocated),
                peak_reserved=max(before.peak_reserved, peaks.reserved),
            )

    @property
    def report(self) -> Report:
        measurement = self._current
        peaks = measurement.peaks(measurement.interval)
        run: dict[str, Any] = {
            "source": "virtual" if variables.is_dry_run() else "measured",
            "devices": [measurement.device(index, totals) for index, totals in peaks.items()],
            "host": {"peak_resident": self.peak_resident},
            "phases": [{"name": str(name), **vars(phase)} for name, phase in measurement.phases.items()],
        }
        run = measurement.with_verdict(run)
        setup = {
            "versions": {**environment.versions(), "vramscope": _core.version},
            "allocator_settings": environment.allocator_settings(),
        }
        return Report(
            {"schema": _core.SCHEMA, "title": self._name or "The tracked block", **setup, "runs": [run]}
        )


@overload
def track(name: _Function) -> _Function: ...
@overload
def track(
    name: str | None = None, *, device: Device = None, on_oom: str | os.PathLike[str] | None = None
) -> Tracker: ...
def track(name: Any = None, *, device: Device = None, on_oom: str | os.PathLike[str] | None = None) -> Any:
    """Measure the true peaks of a block or a function, and leave PyTorch's own peak counters alone.

    With no `device`, the figures are those of the fullest card. With `on_oom`, a snapshot is saved under that
    name if the block runs out of memory; `{rank}` in it stands for the rank.
    """
    if callable(name):
        return Tracker(None, device, on_oom)(name)
    return Tracker(name, device, on_oom)
