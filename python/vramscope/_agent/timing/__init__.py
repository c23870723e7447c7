"""Tells the virtual clock what each kernel does, and which part of the program to time.

The clock is in the virtual GPU, which sees every launch, copy, collective and event, and the `cost` crate
gives the times. Only Python knows the shapes, so each operator that launched something is described here,
once for each set of shapes.

- `clock` calls the virtual GPU. It has the marks for steps and tokens.
- `observer` is what the operator hook calls. It has the table of rules.
- `products`, `attention` and `traffic` are the rules: each turns a call into `Work`.
- `packing` has the weights that stand in for quantized ones, and what their format makes of a product.
- `launches` does the same for Triton's kernels, which are no operators, with the rules in `templates`.
- `offload` times an optimizer on the CPU.

A kernel that nothing describes still counts as a launch, and the report names it as a lower bound.
"""

import functools

from ..._protocol import variables
from . import clock

__all__ = ["clock", "install"]


@functools.cache
def install() -> None:
    if variables.has_clock():
        from .. import native, operators
        from . import observer

        operators.observe(observer.on_operator, observer.routine)
        native.vgpu_queue_backward_with(observer.queue_from_rust)
        clock.start()
