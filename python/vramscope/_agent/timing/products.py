"""The rules for matrix products and convolutions."""

from __future__ import annotations

import math

from torch import Tensor

from ..._protocol.work import Convolution, Matmul, Traffic
from . import packing
from .call import Call, allows_tf32, precision, stored_bytes

#: cuBLAS's fast kernels load this many bytes at a time.
_ALIGNMENT = 16


def matmul(call: Call) -> Matmul:
    """`mm`, `bmm` and their kin. Those that add a bias have it first."""
    first, second = call.inputs()[1:3] if "add" in call.name else call.inputs()[:2]
    *batch, m, k = first.shape
    load = min(filter(None, map(_short_load, (first, second, call.outputs()[0]))), default=None)
    n = second.shape[-1] if second.dim() > 1 else 1
    if first.is_complex():
        # It is a real product with twice the sums, each twice as long.
        n, k = 2 * n, 2 * k
    product = Matmul(math.prod(batch), m, n, k, precision(first, allows_tf32()[0]), load)
    return packing.applied(product, first, second)


def _short_load(matrix: Tensor) -> int | None:
    """The elements that can be loaded at once, if its rows are not aligned."""
    size = math.gcd(max(matrix.stride()[-2:]) * matrix.itemsize, _ALIGNMENT)
    return None if size == _ALIGNMENT else size // matrix.itemsize


def grouped_matmul(call: Call) -> Matmul:
    first, second = call["self"], call["mat2"]
    return packing.applied(in_groups(first, second, call["offs"]), first, second)


def in_groups(first: Tensor, second: Tensor, offsets: Tensor | None) -> Matmul:
    """The groups are taken to be equal. One that gets no rows does not read its weights."""
    (m, k), n = first.shape[-2:], second.shape[-1]
    groups = max(len(first if offsets is None else offsets), 1)
    if first.dim() == second.dim() == 2:
        k = -(-k // groups)
    elif first.dim() == 2:
        groups = max(min(groups, m), 1)
        m = -(-m // groups)
    elif second.dim() == 2:
        n = -(-n // groups)
    return Matmul(groups, m, n, k, precision(first))


def packed_matmul(call: Call) -> Matmul:
    """A product with weights in 4 or 8 bits, which are unpacked on the chip."""
    (first, *others), output = call.inputs(), call.outputs()[0]
    k, n = first.shape[-1], output.shape[-1]
    bits = 8 * sum(stored_bytes(each) for each in others if each is not output) / (n * k)
    return Matmul(1, first.numel() // k, n, k, precision(first), weight_bits=bits)


def unpacking(call: Call) -> Traffic:
    """What is left of `packed_matmul` if it only unpacks the weights, and has another operator multiply."""
    product = packed_matmul(call)
    weights = product.n * product.k
    return _looked_up(weights, round(weights * (product.weight_bits or 0) / 8), call.inputs()[0].itemsize)


def dequantization(call: Call) -> Traffic:
    output = call.outputs()[0]
    packed = sum(stored_bytes(each) for each in call.inputs() if each is not output)
    return _looked_up(output.numel(), packed, output.itemsize)


def _looked_up(weights: int, packed_bytes: int, itemsize: int) -> Traffic:
    """bitsandbytes takes one byte at a time, and looks up its two weights in a table."""
    return Traffic("indexed", packed_bytes + weights * itemsize, weights // 2)


def recurrent(call: Call) -> Matmul:
    """Each step of each layer waits for the one before. Its gates take time too, so this is a lower bound."""
    source, k, layers = call["input"], call["hidden_size"], call["num_layers"]
    weights = sum(each.numel() for each in call["weight"]) * (2 if "backward" in call.name else 1)
    steps = len(call["batch_sizes"] or ()) or source.shape[int(call["batch_first"])]
    rows = -(-math.prod(source.shape[:-1]) // steps)
    arithmetic = precision(source, allows_tf32()[1])
    return Matmul(steps * layers, rows, weights // k // layers, k, arithmetic, is_serial=True)


def factorization(call: Call) -> Matmul:
    """Each column waits for the one before. Iterations take many times as long, so this is a lower bound."""
    *batch, m, n = call.inputs()[0].shape
    return Matmul(min(m, n), math.prod(batch), 1, max(m, n), "float32", is_serial=True)


def convolution(call: Call) -> Convolution:
    weight = call["weight"]
    is_backward = call.name == "convolution_backward"
    if is_backward:
        source, target = call["input"], call["grad_output"]
    else:
        source, target = call["self"], call.outputs()[0]
    finds_output = not is_backward
    finds_input, finds_weight = call["output_mask"][:2] if is_backward else (False, False)
    if call["transposed"] or call.name.endswith("transpose"):
        # It is the gradient of a convolution that goes the other way.
        source, target = target, source
        finds_input, finds_output = finds_output, finds_input
    return Convolution(
        precision(weight, allows_tf32()[1]),
        input_pixels=source.numel() // source.shape[1],
        output_pixels=target.numel() // target.shape[1],
        input_channels=source.shape[1],
        output_channels=target.shape[1],
        groups=max(source.shape[1] // weight.shape[1], 1),
        taps=math.prod(weight.shape[2:]),
        is_channels_last=source.stride(1) == 1 or target.stride(1) == 1,
        finds_output=finds_output,
        finds_input=finds_input,
        finds_weight=finds_weight,
    )
