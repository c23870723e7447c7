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
#: The timing of the first configuration of each kind that worked, while an autotuner of Triton's runs.
_first_timings: ContextVar[dict[object, Any]] = ContextVar("first_timings")


def shorten_do_bench(call: Call) -> Any:
    return call(warmup=0, rep=0) if _is_tuning.get() else call()


def run_autotuner(call: Call) -> Any:
    """Try the other configurations if the chosen one is too large for the card. The choice was arbitrary.

    It is kept for calls that are compiled differently, and those can need more shared memory.
    """
    from triton.compiler.errors import CompileTimeAssertionFailure
    from triton.runtime.errors import OutOfResources

    try:
        with setting(_first_timings, {}):
            return call()
    except OutOfResources:
        tuner, chosen = call.first, call.first.cache
        try:
            for config in tuner.prune_configs(call.keywords):
                tuner.cache = dict.fromkeys(chosen, config)
                with contextlib.suppress(OutOfResources, CompileTimeAssertionFailure):
                    return call()
        finally:
            tuner.cache = chosen
        raise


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
    first = _first_timings.get({})
    tuner, config = call["self"], call["config"]
    has_hooks = config.pre_hook or tuner.user_defined_pre_hook or tuner.user_defined_post_hook
    has_allocator = _has_allocator()
    kind = _switches(config) if has_allocator else None
    if kind in first and not has_hooks:
        return first[kind]
    with setting(_is_tuning, True), clock.paused():
        timing = call()
    if not has_hooks and timing[0] < math.inf and not (has_allocator and _has_taken_scratch(tuner)):
        first[kind] = timing
    return timing


def _switches(config: Any) -> object:
    """What could turn a kernel's scratch memory on. The size of a block changes only how much it takes."""
    settings = {name: bool(each) if isinstance(each, int) else each for name, each in config.kwargs.items()}
    return config.num_ctas, config.num_stages > 1, repr(settings)


def _has_taken_scratch(kernel: Any) -> bool:
    """Whether any compiled form of the kernel needs it. Decorators keep what they wrap in `fn`."""
    while not hasattr(kernel, "device_caches"):
        kernel = kernel.fn
    compiled = (each for cache in kernel.device_caches.values() for each in cache[0].values())
    return any(each.metadata.global_scratch_size for each in compiled)


def _has_allocator() -> bool:
    """Whether `triton.set_allocator` was called, without which a kernel gets no memory of its own."""
    allocation = sys.modules.get("triton.runtime._allocation")
    if allocation is None:
        return False
    allocator = allocation._allocator
    if isinstance(allocator, ContextVar):
        allocator = allocator.get()
    return not isinstance(allocator, allocation.NullAllocator)
