"""Stands in for the kernels of Liger's loss. They allocate nothing, and would take seconds to compile."""

from __future__ import annotations

from functools import partial

from liger_kernel.ops import fused_linear_cross_entropy
from triton import JITFunction

from ..timing import traffic
from . import Launch, stub


@stub
def _run(name: str, /, *args: object, **kwargs: object) -> Launch:
    return Launch(name, traffic.fused([*args, *kwargs.values()]), is_lower_bound=True)


def install() -> None:
    for kernel in vars(fused_linear_cross_entropy).values():
        if isinstance(kernel, JITFunction):
            kernel.run = partial(_run, kernel.fn.__name__)
