"""`flash_attn.layers.rotary`, as far as the vision towers of transformers use it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...._protocol.work import Traffic
from ...stubs import Launch, stub

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


@stub
def _rotate(x: Tensor, is_in_place: bool = False) -> Launch:
    result, writes = (x, [x]) if is_in_place else (torch.empty_like(x), [])
    return Launch("rotary_kernel", Traffic("fused", 2 * x.nbytes, 0), result, writes)


_ROTATE = torch.library.custom_op(
    "vramscope::rotate", _rotate, mutates_args=(), schema="(Tensor x) -> Tensor"
)
_ROTATE.register_fake(lambda x: torch.empty_like(x))


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, is_in_place: bool) -> Any:
        ctx.save_for_backward(cos, sin)
        ctx.is_in_place = is_in_place
        return _rotate(x, True) if is_in_place else _ROTATE(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _rotate(gradient, True) if ctx.is_in_place else _ROTATE(gradient), None, None, None


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False, *_: Any, **__: Any
) -> Any:
    return _Rotation.apply(x, cos, sin, inplace)


apply_rotary_emb_func = apply_rotary_emb
