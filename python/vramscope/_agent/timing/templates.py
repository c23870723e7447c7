"""The rules for Inductor's templates: FlexAttention, and matrix products."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._protocol.work import Matmul
from ..values.computing import memory
from . import attention, clock
from .call import allows_tf32, precision


def describe(name: str, arguments: dict[str, Any]) -> int | None:
    """The number of a kernel's description, if its arguments have the names of such a template's."""
    match arguments:
        case {
            "arg_Q": Tensor(ndim=4),
            "arg_K": Tensor(ndim=4),
            "arg_V": Tensor(ndim=4),
            "arg_KV_IDX": Tensor(),
        }:
            return _flex(arguments)
        case {"arg_A": Tensor(ndim=2 | 3) as first, "arg_B": Tensor(ndim=2 | 3) as second}:
            *batch, m, k = first.shape
            if second.shape[-2] == k:
                arithmetic = precision(first, allows_tf32()[0])
                return clock.describe(name, Matmul(math.prod(batch), m, second.shape[-1], k, arithmetic))
    return None


def _flex(arguments: dict[str, Any]) -> int:
    q, k, v = (arguments[f"arg_{name}"].transpose(1, 2) for name in "QKV")
    work = attention.of_tensors(
        "cudnn", (q, k.expand(len(q), -1, -1, -1), v), is_backward="arg_DO" in arguments
    )
    blocks = arguments["arg_KV_IDX"]
    if blocks.shape[-2:] == (1, 1):
        return clock.describe("flex_attention", work)
    counts = [
        arguments[name] for name in ("arg_KV_NUM_BLKS", "arg_FULL_KV_NUM_BLKS") if arguments[name].numel()
    ]
    if min(map(memory.level, counts)) < memory.PLAUSIBLE:
        name = "flex_attention (its mask is taken to be causal)"
        return clock.describe(name, replace(work, is_causal=True), is_lower_bound=True)
    seen = sum(float(memory.view(each).mean(dtype=torch.float64)) for each in counts) / blocks.shape[-1]
    return clock.describe("flex_attention", replace(work, window=max(round(seen * work.keys), 1)))
