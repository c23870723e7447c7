"""`track`: the true peaks of a block or a function."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar, cast, overload

from . import _core, _devices, _distributed, _peaks
from ._agent import environment, failures
from ._devices import Device
from ._report import Report
from ._snapshots import CrashRecorder
from ._wrappers import within

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: The allocator's counts that make a block tight if they rise, the graver first.
_SIGNS_OF_TIGHT = {
    "num_ooms": "The block ran out of memory, caught the error and went on.",
    "num_alloc_retries": "The allocator had to give its cache back to make room, which is slow.",
}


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


class _Visit:
    """One time through the block."""

    def __init__(self, device: Device, on_oom: str | os.PathLike[str] | None) -> None:
        _devices.check(device)
        self.caller, (self.is_cuda, self.index) = _caller(), _devices.parse(device)
        self.recorder = None if on_oom is None else CrashRecorder(on_oom)
        self.interval = _peaks.Interval()
        self.sampler = _core.Sampler()
        self.phases: dict[str, Phase] = {}
        self.peak_resident = 0
        self.failure: dict[str, str] | None = None
        self.signs_before = self.signs = self._count_signs()
        self.is_open = True
        self.look()

    def look(self) -> None:
        if self.is_open:
            self.peak_resident = max(self.peak_resident, self.sampler.take_resident_peak())
            for index in _devices.in_use():
                self.sampler.watch_card(_devices.uuid(index))
            self.signs = self._count_signs()

    def covers(self, index: int) -> bool:
        return self.is_cuda and self.index in (None, index)

    def _count_signs(self) -> dict[str, int]:
        cards = list(filter(self.covers, _devices.in_use()))
        return {name: sum(_devices.statistic(card, name) for card in cards) for name in _SIGNS_OF_TIGHT}

    def outcome(self) -> dict[str, Any]:
        self.look()
        if self.failure is not None:
            return {**self.failure, "caveats": []}
        for name, message in _SIGNS_OF_TIGHT.items():
            if self.signs[name] > self.signs_before[name]:
                return {"verdict": "tight", "caveats": [{"kind": "tight", "message": message}]}
        return {"verdict": "fits", "caveats": []}

    def close(self, error: BaseException | None) -> None:
        self.interval.close()
        self.look()
        self.sampler.stop()
        self.is_open = False
        ran_out = error is not None and failures.is_out_of_memory(error)
        # A generator that is left early has not failed.
        if error is not None and not isinstance(error, GeneratorExit):
            self.failure = {"verdict": "oom" if ran_out else "unknown", "error": failures.summary(error)}
        if self.recorder is not None:
            self.recorder.finish(error, ran_out)

    def device(self, index: int, allocated: int, reserved: int) -> dict[str, Any]:
        return {
            "index": index,
            "rank": _distributed.rank(),
            "capacity": sys.modules["torch"].cuda.get_device_properties(index).total_memory,
            "peak_allocated": allocated,
            "peak_reserved": reserved,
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
        self._open: list[_Visit] = []
        self._last: _Visit | None = None

    def __enter__(self) -> Tracker:
        self._begin()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._end(self._visit, error)

    def _begin(self) -> _Visit:
        visit = _Visit(self._device, self._on_oom)
        self._open.append(visit)
        return visit

    def _end(self, visit: _Visit, error: BaseException | None) -> None:
        visit.close(error)
        self._last = visit
        self._open.remove(visit)

    @contextmanager
    def _call(self) -> Iterator[None]:
        """Calls end in any order, so each holds on to its own visit."""
        visit = self._begin()
        try:
            yield
        except BaseException as error:
            self._end(visit, error)
            raise
        self._end(visit, None)

    def __call__(self, function: _Function) -> _Function:
        """Track every call of a function. The wrapper's `tracker` attribute is this object."""
        self._name = self._name or getattr(function, "__qualname__", None)
        wrapper = within(self._call, function)
        vars(wrapper)["tracker"] = self
        return cast("_Function", wrapper)

    @property
    def _visit(self) -> _Visit:
        caller, visits = _caller(), list(self._open)
        own = [visit for visit in visits if visit.caller is caller]
        visit = (own or visits)[-1] if visits else self._last
        if visit is None:
            raise RuntimeError("Nothing has been tracked yet. Use `with vramscope.track() as t:`.")
        return visit

    @property
    def peak_allocated(self) -> int:
        """The most that tensors held, counting those from before the block."""
        return self._visit.interval.peaks_of(self._device)[0]

    @property
    def peak_reserved(self) -> int:
        """The most that the allocator held."""
        return self._visit.interval.peaks_of(self._device)[1]

    @property
    def peak_resident(self) -> int:
        """The most RAM that the process was seen to hold."""
        self._visit.look()
        return self._visit.peak_resident

    @property
    def phases(self) -> dict[str, Phase]:
        """The phases by name, in the order in which they first began."""
        return dict(self._visit.phases)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Keep the peaks of a part of the block. Phases may nest, and a name may be used again."""
        if not self._open:
            raise RuntimeError("A phase belongs inside its `with vramscope.track()` block.")
        visit, interval = self._visit, _peaks.Interval()
        visit.phases.setdefault(name, Phase())
        try:
            yield
        finally:
            interval.close()
            (allocated, reserved), before = interval.peaks_of(self._device), visit.phases[name]
            peaks = max(before.peak_allocated, allocated), max(before.peak_reserved, reserved)
            visit.phases[name] = Phase(before.calls + 1, *peaks)

    @property
    def report(self) -> Report:
        _devices.check(self._device)
        visit = self._visit
        peaks = sorted(visit.interval.peaks().items())
        run = {
            **visit.outcome(),
            "source": "virtual" if "VRAMSCOPE_GPU" in os.environ else "measured",
            "devices": [visit.device(index, *pair) for index, pair in peaks if visit.covers(index)],
            "host": {"peak_resident": self.peak_resident},
            "phases": [{"name": str(name), **vars(phase)} for name, phase in visit.phases.items()],
        }
        if reason := _peaks.why_unhooked():
            message = (
                f"The allocator cannot be hooked: {reason}. The peaks come from PyTorch's counters, "
                "and are lower bounds unless the block set a new peak for the process."
            )
            run["caveats"].append({"kind": "unmeasured", "message": message})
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
    name if the block ends for want of memory; `{rank}` in it stands for the rank.
    """
    if callable(name):
        return Tracker(None, device, on_oom)(name)
    return Tracker(name, device, on_oom)
