"""Products with weights that are stored in fewer bits than their tensors say."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from ..._protocol.work import Matmul, Precision
from ..operators import lessons

#: What a format's kernel turns its input into before it multiplies.
Arithmetic = Literal["float16", "int8", "fp8", "fp4"]

#: The first cards whose tensor cores have each. On older ones, a kernel widens the weights to 16 bits.
_SINCE: dict[Arithmetic | None, tuple[int, int]] = {"int8": (7, 5), "fp8": (8, 9), "fp4": (10, 0)}
_PRECISIONS: dict[Arithmetic | None, Precision] = {"int8": "int8", "fp4": "fp4"}


@dataclass(frozen=True)
class Packing:
    #: For each weight, with its share of the scales and zeros.
    bits: float
    #: With None, the kernel multiplies in its input's dtype.
    arithmetic: Arithmetic | None = None
    #: Whether the tensor has a row for each input, and not for each output.
    is_transposed: bool = False

    def forward(self, product: Matmul) -> Matmul:
        """`product`, whose second matrix is this one, as the format's kernel does it."""
        packed = replace(product, weight_bits=self.bits, short_loads=None)
        since = _SINCE.get(self.arithmetic)
        if since is None or torch.cuda.get_device_capability() < since:
            return self._in_16_bits(packed)
        return replace(packed, precision=_PRECISIONS.get(self.arithmetic, "byte"))

    def backward(self, product: Matmul) -> Matmul:
        """No format has a kernel for the input's gradient, so the matrix is unpacked for an ordinary one."""
        return self._in_16_bits(replace(product, weight_bits=self.bits, is_unpacked_first=True))

    def _in_16_bits(self, product: Matmul) -> Matmul:
        keeps_dtype = product.precision == "bfloat16" and self.arithmetic != "float16"
        return product if keeps_dtype else replace(product, precision="half")


#: By the id of the storage. To ask a tensor for its storage would give that a second owner for good, and
#: autograd adds gradients in place only if it has one.
_declared: dict[int, Packing] = {}


def declare(weight: Tensor, packing: Packing) -> None:
    """Time every product with this tensor, or with a view of it, as one with packed weights."""
    if not _declared:
        lessons.forget()
    storage = weight.untyped_storage()
    _declared[storage._cdata] = packing
    weakref.finalize(storage, _declared.pop, storage._cdata, None)


def is_in_use() -> bool:
    return bool(_declared)


def of(value: object) -> Packing | None:
    if _declared and isinstance(value, Tensor) and value.layout is torch.strided:
        return _declared.get(torch._C._storage_id(value))  # type: ignore[attr-defined]
    return None


def applied(product: Matmul, first: Tensor, second: Tensor) -> Matmul:
    """The product of these two as it is done, if one of them is packed."""
    if packing := of(second):
        sums_along_rows = second.stride(-1) != 1
    elif packing := of(first):
        product, sums_along_rows = replace(product, m=product.n, n=product.m), first.stride(-1) == 1
    else:
        return product
    sums_over_inputs = sums_along_rows != packing.is_transposed
    return packing.forward(product) if sums_over_inputs else packing.backward(product)
