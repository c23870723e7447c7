"""Gives device tensors the values that decide a program's path.

Kernels do nothing on the virtual GPU, but programs branch on their results. So after each operator has run,
and made its true allocations, its result is computed on the CPU if its inputs are small and have values.
Whatever else the program reads is a placeholder, and the report names the lines where one decides something.

Start at `observer`, which the operator hook calls. It relies on three packages, each with one job:

- `computing` keeps the values of device tensors: computed where it can, and placeholders where it cannot.
- `tracing` follows a placeholder that reached the host through the program's source.
- `loops` ends the loops that would wait for ever on a placeholder.

These files join them:

- `reads` handles the operators through which a value reaches the host or decides a shape.
- `sites` analyses each place in the program that makes such a read, once.
- `reports` tells vramscope what was found.

An omission is safe: bytes that nothing here writes stay unknown, and are flagged when they matter.
"""

import functools
import os

from ..._protocol import variables


@functools.cache
def install() -> None:
    if os.environ.get(variables.VALUES) != "off":
        from .. import operators
        from . import observer

        operators.observe(observer.on_operator, observer.routine)
