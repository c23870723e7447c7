"""flash-attn's cross-entropy, which keeps no probabilities and can write its gradient over the logits."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...._protocol.work import Traffic
from ...stubs import Launch, stub
from .. import reports

__all__ = ["cross_entropy_loss"]


@stub
def _losses(logits: Tensor, needs_sums: bool) -> Launch:
    """Each row's loss, its z-loss, and the logarithm of its sum."""
    reports.stub_ran(2)
    rows = [logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2 + needs_sums)]
    return Launch("cross_entropy_fwd_kernel", Traffic("fused", logits.nbytes, 0), rows)


@stub
def _gradient(logits: Tensor, is_in_place: bool = False) -> Launch:
    result, writes = (logits, [logits]) if is_in_place else (torch.empty_like(logits), [])
    return Launch("cross_entropy_bwd_kernel", Traffic("fused", 2 * logits.nbytes, 0), result, writes)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, sums: Tensor | None, is_in_place: bool) -> Any:
        if logits.stride(-1) != 1:
            logits = logits.contiguous()
        losses, z_losses, *own_sums = _losses(logits, sums is None)
        ctx.save_for_backward(logits, labels, *(own_sums or [sums]))
        ctx.mark_non_differentiable(z_losses)
        ctx.is_in_place = is_in_place
        return losses, z_losses

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor, None, None, None]:
        return _gradient(ctx.saved_tensors[0], ctx.is_in_place), None, None, None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> Any:
    if logits.ndim != 2 or labels.shape != logits.shape[:1]:
        raise ValueError("cross_entropy_loss takes a matrix of logits, and a label for each row")
    if process_group is not None and process_group.size() > 1:
        raise NotImplementedError("vramscope's stub of flash-attn has no loss over a split vocabulary")
    sums = precomputed_lse if logit_scale == 1 and not label_smoothing else None
    return _CrossEntropy.apply(logits, labels, sums, inplace_backward)
