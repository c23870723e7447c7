"""What reaches the card without being an operator: Triton's kernels, `torch.cuda._sleep`, timers and data."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ..._protocol.work import Spin
from ..hooks import Call
from ..operators import hide_from_dynamo
from ..tracebacks import call_original, hide_own_frames
from . import clock, packing, products, templates, traffic
from .observer import launch, remembered, shapes, timed

#: Gives the number of a kernel's description, from the kernel and its arguments.
Describe = Callable[[Any, list[Any]], int]


def fuse_experts(call: Call) -> Any:
    """A format's kernel takes all the experts at once. On most cards, PyTorch's has a launch for each."""
    inputs, weights = call["input"], call["weight"]
    if not (packed := packing.of(weights)):
        return call()
    with clock.paused():
        result = call()
    launch("grouped_mm", packed.forward(products.in_groups(inputs, weights, call["offs"])))
    return result


def sleep(call: Call) -> Any:
    return timed(call, lambda _: clock.describe("sleep", Spin(max(int(call.first), 0))))


def elapsed_time(call: Call) -> Any:
    """A program may read events that a real card has passed meanwhile, in time that the clock leaves out."""
    call["self"].synchronize()
    call["end_event"].synchronize()
    return call()


def next_batch(call: Call) -> Any:
    clock.has_wanted_data, started = True, time.perf_counter()
    batch = call()
    clock.wait_for_data(time.perf_counter() - started)
    return batch


def _timing(describe: Describe, original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the method that runs a kernel."""

    def describe_once(kernel: Any, arguments: list[Any], _result: Any) -> int:
        relevant = [each for each in arguments if isinstance(each, Tensor) or type(each) is int]
        return remembered(shapes(relevant, (id(kernel),)), lambda: describe(kernel, relevant))

    @hide_from_dynamo
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            given = [*args, *(each for each in kwargs.values() if isinstance(each, Tensor))]
            call = partial(call_original, original, kernel, *args, **kwargs)
            return timed(call, partial(describe_once, kernel, given))
        except BaseException as error:
            hide_own_frames(error)
            raise

    return run


def _written_by_hand(kernel: Any, arguments: list[Any]) -> int:
    return clock.describe(kernel.fn.__name__, traffic.fused(arguments), is_lower_bound=True)


def _generated(kernel: Any, arguments: list[Any]) -> int:
    """Inductor's own pointwise kernels and reductions are bound by memory. Its templates need not be.

    Their last arguments are the sizes of their loops, and they touch no more of a tensor than that.
    """
    name = kernel.inductor_meta.get("kernel_name") or kernel.fn.__name__
    named = dict(zip(kernel.fn.arg_names, arguments, strict=False))
    if (template := templates.describe(name, named)) is not None:
        return template
    loops = len(kernel.size_hints or ())
    sizes = [each for each in arguments[-loops:] if type(each) is int] if loops else []
    most = math.prod(sizes) if sizes and len(sizes) == loops else math.inf
    is_simple = name.startswith(("triton_poi", "triton_red", "triton_per", "triton_spl", "triton_for"))
    return clock.describe(name, traffic.fused(arguments, most), is_lower_bound=not is_simple)


time_written_by_hand, time_generated = partial(_timing, _written_by_hand), partial(_timing, _generated)
