"""Placeholders for the integers and booleans that would come from unknown values.

Each leads to the path that a healthy run takes, or else to the one that needs more memory: every value is
finite, no sequence ends early, experts are evenly loaded, and a mask selects everything.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import stack
from ...operators import Arguments, Signature
from ..tracing import lines
from . import leaning, memory
from .leaning import FLOAT

#: Whether a single unknown value has been compared, and not only masks.
has_compared_single = False

#: The operators with which a router may place its scores.
SCATTERS = ("scatter", "scatter_")

#: A healthy run answers these one way, whatever its comparisons gave.
FINITENESS_TESTS = ("isnan", "isposinf", "isneginf")

#: Gives the values of one output, or None to leave it unknown.
Rule = Callable[[Signature, Arguments, Tensor], Tensor | None]


def _constant(value: bool, _signature: Signature, _arguments: Arguments, output: Tensor) -> Tensor | None:
    return None if output.is_floating_point() else torch.scalar_tensor(value, dtype=output.dtype)


def _equality(equal: bool, signature: Signature, arguments: Arguments, output: Tensor) -> Tensor | None:
    """An unknown tensor equals only itself. It must equal that, since programs find NaN with `x != x`."""
    same = signature.get(arguments, "self") is signature.get(arguments, "other")
    return _constant(equal == same, signature, arguments, output)


def _order(
    compare: Callable[[Any, Any], bool], signature: Signature, arguments: Arguments, output: Tensor
) -> Tensor | None:
    """A mask selects everything, except that nothing is negative. A single value is compared as `FLOAT`."""
    global has_compared_single
    other, is_single = signature.get(arguments, "other"), output.numel() == 1
    is_number = isinstance(other, int | float)
    tests_sign = is_number and other <= 0
    selects = compare(FLOAT, other) if tests_sign or (is_number and is_single) else True
    has_compared_single |= is_single and not tests_sign
    # A healthy run passes its checks.
    if not (leaning.IS_USUAL or output.is_floating_point() or lines.is_checking()):
        if leaning.IS_SPARSE and selects and not is_single:
            return leaning.sparse_mask(output.shape)
        if not leaning.IS_SPARSE and is_single and not tests_sign:
            selects = compare(0, 1) == leaning.IS_HIGH
    return _constant(selects, signature, arguments, output)


def is_users_test(signature: Signature, arguments: Arguments) -> bool:
    """Whether the user's own line compares a single float, such as an accuracy, to choose its path."""
    if signature.name not in _ORDERS or arguments[0].numel() != 1 or not arguments[0].is_floating_point():
        return False
    return lines.is_users() and not lines.is_checking()


def _round_robin(signature: Signature, arguments: Arguments, output: Tensor) -> Tensor | None:
    """Round-robin indices, starting at n/2, since a vocabulary has its special tokens at either end."""
    source, dim = signature.get(arguments, "self"), signature.get(arguments, "dim")
    if output.dtype != torch.int64 or (signature.name in ("max", "min", "median") and dim is None):
        return None
    if signature.name == "multinomial":
        dim = -1
    if dim is None or source.dim() == 0:
        return torch.scalar_tensor(source.numel() // 2, dtype=torch.int64)
    candidates = source.shape[dim]
    if output.dim() < source.dim():
        output = output.unsqueeze(dim)
    picks = output.shape[dim]
    # Each row goes on where the one before it stopped. If a row takes every index, it starts one later.
    row_stride = picks if picks < candidates else 1
    row_starts = (
        candidates // 2 + torch.arange(output.numel() // picks, device="cpu").unsqueeze(1) * row_stride
    )
    choices: Tensor = (row_starts + torch.arange(picks, device="cpu")) % candidates
    return choices.reshape(output.movedim(dim, -1).shape).movedim(-1, dim)


def _nothing_overflowed(signature: Signature, arguments: Arguments, output: Tensor) -> Tensor | None:
    return torch.scalar_tensor(0.0) if output is signature.get(arguments, "found_inf") else None


_ORDERS = ("lt", "le", "gt", "ge")
RULES: dict[str, Rule] = {
    **dict.fromkeys(("argmax", "argmin", "max", "min", "median", "kthvalue", "mode"), _round_robin),
    **dict.fromkeys(("topk", "sort", "multinomial"), _round_robin),
    **dict.fromkeys(("any", "isin", *FINITENESS_TESTS), partial(_constant, False)),
    **{name: partial(_order, getattr(operator, name)) for name in _ORDERS},
    "all": partial(_constant, True),
    "eq": partial(_equality, True),
    "ne": partial(_equality, False),
    "_amp_foreach_non_finite_check_and_unscale_": _nothing_overflowed,
}


def apply(rule: Rule, signature: Signature, arguments: Arguments, outputs: list[Tensor]) -> None:
    trust = memory.GUESSED if signature.name in _ORDERS else memory.ASSUMED
    if rule is _round_robin:
        # Any index is one that a real card could have chosen.
        trust = memory.PLAUSIBLE
    for output in outputs:
        if output.is_cuda and output.numel() and memory.is_small(output):
            values = rule(signature, arguments, output)
            if values is not None:
                memory.write(output, values.reshape(output.shape) if values.dim() else values, trust)


def is_needless_redraw() -> bool:
    """Whether `trunc_normal_` is asking if any draw was rejected, with bounds so wide that none would be.

    Drawing again takes two more copies of the tensor, which a real run would not make.
    """
    caller = next(stack.frames(), None)
    if caller is None or caller.f_code.co_name != "_no_grad_trunc_normal_":
        return False
    match stack.variables(caller):
        case {"p": float(accepted), "tensor": Tensor() as tensor}:
            return (1 - accepted) * tensor.numel() < 0.5
    return False


def with_router_scores(signature: Signature, arguments: Arguments) -> Arguments | None:
    """For a scatter of floats, its arguments with `FLOAT` in place of those. None for any other operator.

    The router of a mixture of experts scatters its top scores into zeros, and then sends each token to the
    experts whose entry is above zero.
    """
    scores = signature.get(arguments, "src") if signature.name in SCATTERS else None
    if scores is None or not scores.is_floating_point() or not memory.is_small(scores):
        return None
    return {
        **arguments,
        signature.keys["src"]: torch.full(scores.shape, FLOAT, dtype=scores.dtype, device="cpu"),
    }
