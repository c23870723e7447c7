"""One call of an operator, as the rules see it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._protocol.work import Precision
from ..operators import Arguments, Signature, tensors

_C: Any = torch._C
_get_precision = getattr(_C, "_get_fp32_precision_getter", None)
_BY_WIDTH: dict[int, Precision] = {1: "byte", 2: "half", 4: "float32"}
_BY_DTYPE: dict[torch.dtype, Precision] = {torch.bfloat16: "bfloat16", torch.int8: "int8"}


@dataclass(frozen=True)
class Call:
    signature: Signature
    arguments: Arguments
    result: Any

    @property
    def name(self) -> str:
        return self.signature.name

    def __getitem__(self, name: str) -> Any:
        """An argument by name; None if the operator has no such argument."""
        return self.signature.get(self.arguments, name)

    def inputs(self) -> list[Tensor]:
        return _on_card([self.arguments.get(key) for key in self.signature.read])

    def outputs(self) -> list[Tensor]:
        return _on_card(self.signature.outputs(self.arguments, self.result))


def _on_card(values: list[Any]) -> list[Tensor]:
    """bitsandbytes' paged state is managed memory, which PyTorch takes for the CPU's."""
    dense = (each for each in tensors(values) if each.layout is torch.strided and not each.is_nested)
    return [each for each in dense if each.is_cuda or getattr(each, "is_paged", False)]


def stored_bytes(tensor: Tensor) -> int:
    """What is broadcast is read from memory once."""
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return math.prod(sizes) * tensor.itemsize


def allows_tf32() -> tuple[bool, bool]:
    """For products, and for convolutions. Once a program sets the newer switches, the older ones raise."""
    if _get_precision:
        return _get_precision("cuda", "matmul") == "tf32", _get_precision("cuda", "conv") == "tf32"
    return _C._get_cublas_allow_tf32(), _C._get_cudnn_allow_tf32()


def precision(tensor: Tensor, has_tf32: bool = False) -> Precision:
    width = tensor.itemsize // (2 if tensor.is_complex() else 1)
    by_width: Precision = "tf32" if has_tf32 and width == 4 else _BY_WIDTH.get(width, "float64")
    return _BY_DTYPE.get(tensor.dtype, by_width)
