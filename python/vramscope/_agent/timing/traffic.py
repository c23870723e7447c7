"""The rules for kernels that do little but read and write memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..._protocol.work import Pattern, Traffic
from .call import Call, stored_bytes

#: A row of a softmax is read once if it fits in a block's shared memory.
_SHARED_MEMORY = 48 << 10
_LONGEST_SUM = 1 << 15


def through(pattern: Pattern, call: Call, rows: int = 0) -> Traffic:
    """It reads all of its inputs and writes all of its outputs."""
    touched = [*call.inputs(), *call.outputs()]
    elements = max((each.numel() for each in touched), default=0)
    return Traffic(pattern, sum(map(stored_bytes, touched)), elements, rows)


def fused(arguments: Iterable[object], most_elements: float = math.inf) -> Traffic:
    """A kernel of Triton's touches each of its tensors once, and no more than so many elements of any."""
    given = [each for each in arguments if isinstance(each, Tensor)]
    sizes = [min(stored_bytes(each), most_elements * each.itemsize) for each in given]
    return Traffic("fused", int(sum(sizes)), 0)


def elementwise(call: Call) -> Traffic:
    """PyTorch loads vectors only if the tensors are laid out alike, and none has to be cast."""
    touched = [*call.inputs(), *call.outputs()]
    dtypes = [each.dtype for each in touched if each.dtype != torch.bool]
    # These two casts have kernels of their own.
    is_narrowing = dtypes in ([torch.float32, torch.bfloat16], [torch.float32, torch.float16])
    is_alike = len(set(map(_layout, touched))) == 1 and (len(set(dtypes)) <= 1 or is_narrowing)
    if is_alike and _is_dense(touched[0]):
        return through("contiguous", call)
    whole = [
        each for each in touched if stored_bytes(each) == each.nbytes and each.shape == touched[-1].shape
    ]
    return through("transposed" if len(set(map(_innermost, whole))) > 1 else "strided", call)


def _innermost(tensor: Tensor) -> int | None:
    """The dimension along which it lies in memory."""
    stored = [dim for dim, size in enumerate(tensor.shape) if size > 1 and tensor.stride(dim)]
    return min(stored, key=tensor.stride, default=None)


def _layout(tensor: Tensor) -> tuple[tuple[int, int], ...]:
    return tuple(each for each in zip(tensor.stride(), tensor.shape, strict=True) if each[1] > 1)


def _is_dense(tensor: Tensor) -> bool:
    expected = 1
    for stride, size in sorted(_layout(tensor)):
        if stride != expected:
            return False
        expected *= size
    return True


def softmax(call: Call) -> Traffic:
    output, dim = call.outputs()[0], call["dim"]
    if not output.dim() or output.shape[-1 if dim is None else dim] * output.itemsize <= _SHARED_MEMORY:
        return through("softmax", call)
    # The backward pass reads only one of its two inputs again.
    return through("normalization" if "backward" in call.name else "long_softmax", call)


def reduction(call: Call) -> Traffic:
    """Along the innermost dimension a block shares a sum. Along another, a few threads go through it."""
    source, dims = call.inputs()[0], call["dim"]
    summed = {dim % max(source.dim(), 1) for dim in ([dims] if isinstance(dims, int) else dims or ())}
    is_across = summed and _innermost(source) not in summed and "cum" not in call.name
    # Many blocks share a sum that is longer still.
    rows = max(call.outputs()[0].numel(), source.numel() // _LONGEST_SUM)
    return through("reduction", call, rows if is_across else 0)


def layer_norm(call: Call) -> Traffic:
    rows = call["input"].numel() // max(math.prod(call["normalized_shape"]), 1)
    return through("normalization_backward" if "backward" in call.name else "normalization", call, rows)


def batch_norm(call: Call) -> Traffic:
    """With channels first, a block takes a channel of the whole batch. With no statistics, it is one pass."""
    if call["training"] is False or (call["train"] is False and not any(call["output_mask"][1:])):
        return through("strided", call)
    source = call["input"]
    rows = 0 if source.stride(1) == 1 else source.shape[1]
    is_backward = "backward" in call.name
    if "cudnn" in call.name:
        return through("cudnn_statistics_backward" if is_backward else "cudnn_statistics", call, rows)
    return through("statistics_backward" if is_backward else "statistics", call, rows)


def group_norm(call: Call) -> Traffic:
    if "backward" in call.name:
        return through("statistics_backward", call, call["N"] * call["C"])
    return through("statistics", call, call["N"] * call["group"])


def lists(call: Call) -> Traffic:
    listed = call["self"]
    return dataclasses.replace(through("lists", call), listed=len(listed) if isinstance(listed, list) else 0)


def gather(call: Call) -> Traffic:
    """It reads only what it picks."""
    output = call.outputs()[0]
    indices = sum(map(stored_bytes, call.inputs()[1:]))
    return Traffic("indexed", 2 * output.nbytes + indices, output.numel())


def scatter(call: Call) -> Traffic:
    """It writes only what it is given. If it fills or copies the rest, it has another operator do that."""
    given = call.inputs()[call["self"] is not None :]
    if "nll_loss" in call.name:
        given = [call["target"]]
    return Traffic(
        "indexed", 2 * sum(map(stored_bytes, given)), max((each.numel() for each in given), default=0)
    )
