"""Follows masks of ones that are too large to hold values, such as one over a batch of waveforms.

Speech models add such a mask up to find the length of each clip.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from ...operators import Arguments, Signature
from . import memory

#: The storages that hold nothing but ones, and the dtype of those.
storages: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.dtype] = weakref.WeakKeyDictionary()


def follow(signature: Signature, arguments: Arguments, result: Any) -> None:
    """Note what an operator has done to such a mask, or made of one."""
    if storages and signature.written:
        for written in filter(memory.is_dense, signature.outputs(arguments, result)):
            storages.pop(written.untyped_storage(), None)
    if signature.name in ("fill_", "copy_") and _counts(result):
        is_whole = not memory.is_small(result) and result.nbytes == result.untyped_storage().nbytes()
        if is_whole and _is_ones(arguments[1]):
            storages[result.untyped_storage()] = result.dtype
    elif storages and signature.name in ("sum", "cumsum") and _counts(result) and _is_ones(arguments[0]):
        mask = arguments[0]
        if signature.name == "sum":
            totals, count = result, mask.numel() // result.numel()
        else:
            totals, count = result.select(arguments[1], -1), mask.shape[arguments[1]]
        if memory.is_small(totals):
            # A kernel that no hook sees could have written to the mask.
            memory.write(totals, torch.tensor(count, device="cpu"), memory.PLAUSIBLE)


def _counts(tensor: Tensor) -> bool:
    is_integer = tensor.dtype in (torch.int32, torch.int64)
    return is_integer and tensor.is_cuda and memory.is_dense(tensor) and not memory.signals.capturing


def _is_ones(value: Tensor | float) -> bool:
    if not isinstance(value, Tensor):
        return value == 1
    if not memory.is_dense(value) or value.is_meta or not value.numel():
        return False
    if value.is_cuda:
        return storages.get(value.untyped_storage()) == value.dtype
    return bool(value[(0,) * value.dim()] == 1 and value.min() == value.max())
