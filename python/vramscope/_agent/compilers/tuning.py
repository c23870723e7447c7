"""Cuts autotuning down to its allocations: the buffer that flushes the L2 cache, and copies of arguments.

The clock cannot tell one configuration from another, so it is paused, and repeating a kernel changes no
choice. The allocator serves each repetition from the blocks of the one before, so it changes no peak either.
"""

from __future__ import annotations

import contextlib
import math
import sys
from contextvars import ContextVar
from typing import Any

from ..contexts import setting
from ..hooks import Call
from ..timing import clock
from ..tracebacks import call_original

#: Whether an autotuner is timing something. A program's own use of `do_bench` is left as it is.
_is_tuning = ContextVar("is_tuning", default=False)
#: The timing of the first configuration that worked, while one of Triton's autotuners goes through them.
_first_timing: ContextVar[list[Any]] = ContextVar("first_timing")


def shorten_do_bench(call: Call) -> Any:
    return call(warmup=0, rep=0) if _is_tuning.get() else call()


def run_autotuner(call: Call) -> Any:
    with setting(_first_timing, []):
        return call()


def benchmark_for_inductor(call: Call) -> Any:
    from ..values.computing.cpu import is_computing
    from . import graphs

    def work() -> Any:
        with setting(is_computing, True):
            return call_original(call["_callable"])

    graphs.note_allocation()
    # Whether padding a matrix product pays is one choice that the clock can make.
    is_timed = getattr(call["_callable"], "__module__", None) == "torch._inductor.fx_passes.pad_mm"
    timing = contextlib.nullcontext() if is_timed else clock.paused()
    # A small card's flush buffer is small enough to be given values, which nothing reads.
    with setting(_is_tuning, True), setting(is_computing, False), timing:
        return call(_callable=work, estimation_iters=1, memory_warmup_iters=0, benchmark_iters=1)


def benchmark_for_triton(call: Call) -> Any:
    """Time the first configuration that works, and skip those that allocate the same. It wins a tie."""
    first = _first_timing.get([])
    tuner = call["self"]
    has_hooks = call["config"].pre_hook or tuner.user_defined_pre_hook or tuner.user_defined_post_hook
    is_plain = not has_hooks and not _may_take_scratch()
    if first and is_plain:
        return first[0]
    with setting(_is_tuning, True), clock.paused():
        timing = call()
    if is_plain and timing[0] < math.inf:
        first.append(timing)
    return timing


def _may_take_scratch() -> bool:
    """Whether `triton.set_allocator` was called, without which a kernel gets no memory of its own."""
    allocation = sys.modules.get("triton.runtime._allocation")
    if allocation is None:
        return False
    allocator = allocation._allocator
    if isinstance(allocator, ContextVar):
        allocator = allocator.get()
    return not isinstance(allocator, allocation.NullAllocator)
