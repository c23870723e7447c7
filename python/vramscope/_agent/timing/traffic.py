"""The rules for kernels that do little but read and write memory."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..._protocol.work import Pattern, Traffic
from .call import Call, stored_bytes

#: A row of a softmax is read once if it fits in a block's shared memory.
_SHARED_MEMORY = 48 << 10


def through(pattern: Pattern, call: Call) -> Traffic:
    """It reads all of its inputs and writes all of its outputs."""
    touched = [*call.inputs(), *call.outputs()]
    elements = max((each.numel() for each in touched), default=0)
    return Traffic(pattern, sum(map(stored_bytes, touched)), elements)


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
    return through("contiguous" if is_alike and _is_dense(touched[0]) else "strided", call)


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
    if not output.dim() or output.shape[dim or -1] * output.itemsize <= _SHARED_MEMORY:
        return through("softmax", call)
    # The backward pass reads only one of its two inputs again.
    return through("normalization" if "backward" in call.name else "long_softmax", call)


def batch_norm(call: Call) -> Traffic:
    """With no statistics to gather, it is one pass."""
    return through("contiguous" if call["training"] is False else "normalization", call)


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
