"""Stands in for the kernels of transformers' FP8 layers, which come from the Hub."""

from __future__ import annotations

from torch import Tensor

from ..._protocol.work import Matmul
from . import Launch, stub


@stub
def multiply(inputs: Tensor, weight: Tensor, scales: Tensor, *_: object, **options: object) -> Launch:
    rows, (n, k) = inputs.shape[:-1].numel(), weight.shape[-2:]
    # The batched kernel reads an expert for each row, and the grouped one each expert that has rows.
    groups = rows if "expert_ids" in options else min(weight.shape[:-2].numel(), rows)
    bits = 8 * (weight.nbytes + scales.nbytes) / weight.numel()
    work = Matmul(groups, -(-rows // max(groups, 1)), n, k, "byte", weight_bits=bits)
    return Launch("fp8_matmul", work, inputs.new_empty(*inputs.shape[:-1], n))
