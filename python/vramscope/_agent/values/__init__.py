"""Gives device tensors the values that decide a program's path.

Kernels do nothing on the virtual GPU. So every CUDA operator is hooked: it runs, which makes its true
allocations, and then its result is computed on the CPU if its inputs are small and have values.

- `memory` reads and writes device bytes, each of which is known, assumed or unknown.
- `operators` hooks the dispatcher, and `signature` says what an operator reads and writes.
- `compute` works out results, and `stand_ins` makes up the integers that would come from unknown floats.
- `reads` flags every value that is not known when it reaches the host or decides a shape.

An omission is safe: what no hook writes stays unknown, and is flagged when it matters.
"""

import functools
import os


@functools.cache
def install() -> None:
    if os.environ.get("VRAMSCOPE_VALUES") != "off":
        from . import operators

        operators.hook_all()
