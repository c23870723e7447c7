"""`track`: the true peaks of a block or a function."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, cast, overload

from . import _core, _devices, _distributed, _peaks
from ._agent import environment, failures
from ._devices import Device
from ._report import Report
from ._snapshots import CrashRecorder

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Phase:
    """The highest peaks over all the times that a named phase ran."""

    calls: int = 0
    peak_allocated: int = 0
    peak_reserved: int = 0


class _Visit:
    """One time through the block."""

    def __init__(self, on_oom: str | os.PathLike[str] | None) -> None:
        self.recorder = None if on_oom is None else CrashRecorder(on_oom)
        self.stretch = _peaks.Stretch()
        self.sampler = _core.Sampler()
        self.phases: dict[str, Phase] = {}
        self.peak_resident = 0
        self.outcome: dict[str, Any] = {"verdict": "fits"}
        self.is_open = True
        self.look()

    def look(self) -> None:
        if self.is_open:
            self.peak_resident = max(self.peak_resident, self.sampler.take_resident_peak())
            for index in _devices.in_use():
                self.sampler.watch_card(_devices.uuid(index))

    def close(self, error: BaseException | None) -> None:
        self.stretch.close()
        self.look()
        self.sampler.stop()
        self.is_open = False
        ran_out = error is not None and failures.is_out_of_memory(error)
        if error is not None:
            self.outcome = {"verdict": "oom" if ran_out else "unknown", "error": failures.summary(error)}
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
    """What `track` returns. Its figures are those of the latest block or call, and are live inside one."""

    def __init__(self, name: str | None, device: Device, on_oom: str | os.PathLike[str] | None) -> None:
        _devices.parse(device)
        self._name, self._device, self._on_oom = name, device, on_oom
        self._open: list[_Visit] = []
        self._last: _Visit | None = None

    def __enter__(self) -> Tracker:
        self._open.append(_Visit(self._on_oom))
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._last = self._open.pop()
        self._last.close(error)

    def __call__(self, function: _Function) -> _Function:
        """Track every call of a function. The wrapper's `tracker` attribute is this object."""
        self._name = self._name or getattr(function, "__qualname__", None)

        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        def yielding(*args: Any, **kwargs: Any) -> Any:
            with self:
                return (yield from function(*args, **kwargs))

        is_async, is_generator = inspect.iscoroutinefunction(function), inspect.isgeneratorfunction(function)
        wrapper = functools.wraps(function)(awaiting if is_async else yielding if is_generator else plain)
        vars(wrapper)["tracker"] = self
        return cast("_Function", wrapper)

    @property
    def _visit(self) -> _Visit:
        visit = self._open[-1] if self._open else self._last
        if visit is None:
            raise RuntimeError("Nothing has been tracked yet. Use `with vramscope.track() as t:`.")
        return visit

    @property
    def peak_allocated(self) -> int:
        """The most that tensors held, counting those from before the block."""
        return self._visit.stretch.peaks_of(self._device)[0]

    @property
    def peak_reserved(self) -> int:
        """The most that the allocator held."""
        return self._visit.stretch.peaks_of(self._device)[1]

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
        visit, stretch = self._visit, _peaks.Stretch()
        visit.phases.setdefault(name, Phase())
        try:
            yield
        finally:
            stretch.close()
            (allocated, reserved), before = stretch.peaks_of(self._device), visit.phases[name]
            peaks = max(before.peak_allocated, allocated), max(before.peak_reserved, reserved)
            visit.phases[name] = Phase(before.calls + 1, *peaks)

    @property
    def report(self) -> Report:
        visit, (is_cuda, wanted) = self._visit, _devices.parse(self._device)
        peaks = sorted(visit.stretch.peaks().items())
        run = {
            **visit.outcome,
            "source": "virtual" if "VRAMSCOPE_GPU" in os.environ else "measured",
            "devices": [
                visit.device(index, *pair) for index, pair in peaks if is_cuda and wanted in (None, index)
            ],
            "host": {"peak_resident": self.peak_resident},
            "phases": [{"name": str(name), **vars(phase)} for name, phase in visit.phases.items()],
            "caveats": [],
        }
        if reason := _peaks.why_deaf():
            message = (
                f"The allocator cannot be heard: {reason}. The peaks come from PyTorch's counters, "
                "and are lower bounds unless the block set a new peak for the process."
            )
            run["caveats"] = [{"kind": "unmeasured", "message": message}]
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
