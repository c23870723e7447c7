"""Runs each cell in a process of its own, so that it has a fresh allocator and cannot harm the next."""

from __future__ import annotations

import gc
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .._agent import endings
from .._protocol import codec
from .._protocol.worker import Request
from .channel import Channel


@contextmanager
def importing() -> Iterator[None]:
    """Switch the garbage collector off, since imports make millions of objects and no garbage."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def start(work: Callable[[], int]) -> int:
    """Start `work` in a child, which exits with the result. Returns the child's id."""
    if child := os.fork():
        return child
    status = 1
    try:
        status = work()
    except BaseException:
        traceback.print_exc()
    finally:
        endings.exit_now(status)


def start_cell(
    channel: Channel,
    work: Callable[[], int],
    requests: list[Request],
    variables: dict[str, str],
    uses_cuda: bool = True,
) -> int:
    """Start `work` in a child that has `variables` in its environment.

    CUDA does not survive a fork. If this process has touched it, as a model's code may, a child that
    `uses_cuda` becomes a new interpreter instead. That takes the same role, and is given `requests`, which
    ask for the same work.
    """

    def work_or_restart() -> int:
        os.environ.update(variables)
        if uses_cuda and getattr(sys.modules["torch"]._C, "_cuda_isInBadFork", bool)():
            channel.hand_over()
            lines = [os.fsdecode(codec.encode(request)) for request in requests]
            os.execv(sys.executable, [sys.executable, *sys.argv[:2], *lines])
        return work()

    return start(work_or_restart)


def wait(child: int = -1) -> tuple[int, int]:
    """Wait for a child, by default any. Returns its id, and its status as a shell gives it."""
    child, status = os.waitpid(child, 0)
    code = os.waitstatus_to_exitcode(status)
    return child, code if code >= 0 else 128 - code
