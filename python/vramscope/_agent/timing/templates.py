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
    """The number of a kernel's description, if its arguments are those of such a template.

    A kernel gets whole buffers, and has the views of them in its code. So the shapes have to be checked.
    """
    match arguments:
        case {"arg_Q": Tensor(ndim=4) as q, "arg_K": Tensor(ndim=4) as k, "arg_V": Tensor(ndim=4) as v}:
            sums = getattr(arguments.get("arg_LSE"), "shape", None)
            if q.shape[:3] == sums and k.shape[:3] == v.shape[:3] and q.shape[1] % k.shape[1] == 0:
                return _flex(arguments)
        case {"arg_A": Tensor() as first, "arg_B": Tensor() as second, "out_ptr0": Tensor(ndim=2 | 3) as out}:
            *batches, m, n = out.shape
            batch = math.prod(batches)
            length = first.numel() // max(batch * m, 1)
            if (first.numel(), second.numel()) == (batch * m * length, batch * length * n):
                return clock.describe(name, Matmul(batch, m, n, length, precision(first, allows_tf32()[0])))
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
