"""Gives device tensors the values that decide a program's path.

Kernels do nothing on the virtual GPU. So every CUDA operator is hooked: it runs, which makes its true
allocations, and then its result is computed on the CPU if its inputs are small and have values.

- `memory` reads and writes device bytes, each of which is known, assumed or unknown.
- `operators` hooks the dispatcher, and `signature` says what an operator reads and writes.
- `compute` works out results, and `placeholders` makes up the integers that would come from unknown floats.
- `reads` answers for every value that reaches the host or decides a shape.
- `stack` says what the program does with such a value, from its `source`: `flow` follows it, and `exits`
  finds the loops that wait for it.
- `flags` words the caveats, and `sizes` weighs the tensors that a placeholder sized.
- `loops` ends the loops that wait and make no `progress`.

An omission is safe: what no hook writes stays unknown, and is flagged when it matters.
"""

import functools
import os


@functools.cache
def install() -> None:
    if os.environ.get("VRAMSCOPE_VALUES") != "off":
        from .. import failures
        from . import flags, operators, sizes

        operators.hook_all()
        failures.observe_out_of_memory(flags.on_out_of_memory)
        failures.observe_out_of_memory(sizes.on_out_of_memory)
