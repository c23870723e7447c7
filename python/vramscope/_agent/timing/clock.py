"""The virtual GPU's clock. Until it is started, as in a run on a real card, all of this does nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..._protocol import codec
from ..._protocol.clock import Begin, DataWait, End, FirstToken, Lap, Mark, Repeat, Step
from ..._protocol.work import Work
from .. import native

_is_running = False
has_wanted_data = False


def start() -> None:
    global _is_running
    _is_running = True


def _mark(mark: Mark) -> None:
    if _is_running and not native.vgpu_mark_time(codec.encode(mark)):
        raise ValueError(f"the clock does not understand {mark}")


def begin(is_one_call: bool = False) -> None:
    """Loading is over. With `is_one_call`, all from here to the end is reported as one call."""
    _mark(Begin(is_one_call))


def end_step() -> None:
    _mark(Step())


def end() -> None:
    """Record the estimate."""
    _mark(End())


def wait_for_data(seconds: float) -> None:
    _mark(DataWait(seconds))


def lap() -> None:
    """End a piece of work that `repeat` may stand others for."""
    _mark(Lap())


def repeat(times: float) -> None:
    """Count the last lap this many more times."""
    _mark(Repeat(times))


def token(skipped: int) -> None:
    """A token is out. Those `skipped` since the last one each count as the mean of the two."""
    repeat(skipped / 2)
    lap()
    repeat(skipped / 2)


def first_token() -> None:
    _mark(FirstToken())


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """This thread's kernels take no time, and any two events are 1 ms apart."""
    was_paused = _is_running and native.vgpu_pause(1)
    try:
        yield
    finally:
        if _is_running:
            native.vgpu_pause(was_paused)


def describe(name: str, work: Work, is_lower_bound: bool = False, times: int = 1) -> int:
    """Give the virtual GPU a kernel that does `work` so many times, and return the number that it goes by."""
    number: int = native.vgpu_describe(name.encode(), codec.encode(work), times, is_lower_bound)
    if number < 0:
        raise ValueError(f"the clock does not understand {work}")
    return number
