"""Stands in for kernels that are absent, or that would take too long to compile.

A stub makes the kernel's allocations, and returns a `Launch`. That has the result and the work together, so a
stub cannot give the one without the other:

    @stub
    def scale(x: Tensor) -> Launch:
        return Launch("scale", Traffic("contiguous", 2 * x.nbytes, x.numel()), torch.empty_like(x))

Each file here has the stubs of one library. Those of flash-attn are in `attention.stubs`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..._protocol.work import Work
from ..timing import observer
from ..values.computing import cpu


@dataclass(frozen=True)
class Launch:
    name: str
    work: Work
    #: What the stub's caller gets.
    result: Any = None
    #: The tensors that it changes in place, or None if it could write anywhere.
    writes: Sequence[Tensor] | None = ()
    #: Whether the kernel may do far more than `work`. The report then names it.
    is_lower_bound: bool = False


def stub(kernel: Callable[..., Launch]) -> Callable[..., Any]:
    """Make a function that launches what `kernel` describes, and returns its result."""

    @functools.wraps(kernel)
    def run(*args: Any, **kwargs: Any) -> Any:
        launch = kernel(*args, **kwargs)
        if not isinstance(launch, Launch):
            raise TypeError(f"the stub {kernel.__qualname__} must return a Launch, which has its work")
        cpu.invalidate(list(launch.writes or ()))
        observer.launch(
            launch.name, launch.work, launch.is_lower_bound, writes_anywhere=launch.writes is None
        )
        return launch.result

    return run
