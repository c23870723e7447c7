"""The bytes of device tensors. Device memory is host memory, so a CPU tensor can share them."""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from ... import native

#: How far a byte can be trusted, numbered as in the vgpu crate's `Level`. An enum would slow every operator.
#: - `UNKNOWN`: a kernel would have written it. It reads as zero.
#: - `GUESSED`: it comes from comparing unknown floats, which a healthy run may answer either way.
#: - `ASSUMED`: it is another placeholder, or was computed from one.
#: - `PLAUSIBLE`: a real card could hold it, as with a random draw.
#: - `KNOWN`: a real card would hold it.
UNKNOWN, GUESSED, ASSUMED, PLAUSIBLE, KNOWN = range(5)

#: The most elements that are computed. Integers and booleans are masks, indices and tokens.
MAX_ELEMENTS = {
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), 1 << 23),
    **dict.fromkeys((torch.uint16, torch.uint32, torch.uint64), 1 << 23),
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32, torch.float64), 1 << 18),
}


def expect_packed_weights() -> None:
    """Give narrow integers the limit of floats. To compute quantized weights would take gigabytes of RAM."""
    MAX_ELEMENTS.update(dict.fromkeys((torch.uint8, torch.int8, torch.int32), MAX_ELEMENTS[torch.float32]))


class _Signals(ctypes.Structure):
    """Shared with the virtual GPU.

    `generation` rises whenever bytes are given values, and `collectives` with each of those. `capturing` is
    set while a CUDA graph is being captured.
    """

    _fields_ = (
        ("generation", ctypes.c_uint32),
        ("collectives", ctypes.c_uint32),
        ("capturing", ctypes.c_int32),
    )


signals = _Signals.in_dll(native.library, "vramscope_vgpu_signals")
_level, _mark = native.vgpu_level, native.vgpu_mark
#: Changes the count of the running operators whose outputs will be handled, and returns it.
watch: Callable[[int], int] = native.vgpu_watch

# `data_ptr` would copy a lazily cloned tensor, which allocates.
_address = getattr(torch._C.TensorBase, "const_data_ptr", torch._C.TensorBase.data_ptr)


def _region(tensor: Tensor) -> tuple[int, int, bytes | None, int]:
    """A tensor's bytes as the virtual GPU takes them: address, run length, (size, stride) pairs, and rank."""
    address = _address(tensor)
    if tensor.is_contiguous():
        return address, tensor.nbytes, None, 0
    width = tensor.element_size()
    pairs: list[int] = []
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        pairs += size, stride * width
    return address, width, array("Q", pairs).tobytes(), tensor.dim()


def is_dense(tensor: Tensor) -> bool:
    """Whether it has bytes of its own. A sparse or nested tensor has only parts, which are dense."""
    return tensor.layout is torch.strided and not tensor.is_nested


def is_small(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.numel() <= MAX_ELEMENTS.get(tensor.dtype, -1)


def allocated() -> int:
    """The allocator's bytes on the current card."""
    return int(torch._C._cuda_memoryStats(torch._C._cuda_getDevice())["allocated_bytes"]["all"]["current"])


def level(tensor: Tensor) -> int:
    """The level of a CUDA tensor's least trusted byte."""
    return int(_level(*_region(tensor)))


def invalidate(tensor: Tensor) -> None:
    _mark(*_region(tensor), UNKNOWN)


def view(tensor: Tensor) -> Tensor:
    """A CPU tensor over the bytes of a CUDA tensor. Unknown bytes read as zeros."""
    address = _address(tensor)
    start, end, everything = _whole_device(tensor.dtype)
    if start <= address < end:
        return everything.as_strided(tensor.shape, tensor.stride(), (address - start) // tensor.itemsize)
    if tensor.numel() == 0 or level(tensor) != KNOWN:
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    # Its bytes are in pinned host memory.
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    flat = _tensor_at(address, (last + 1) * tensor.itemsize, tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride())


def write(tensor: Tensor, values: Tensor, trust: int) -> None:
    target = view(tensor)
    if 0 in target.stride():
        # `fill_` can write to a broadcast tensor, but `copy_` cannot. So each element is written once.
        first = tuple(slice(None if stride else 1) for stride in target.stride())
        target, values = target[first], values.expand(target.shape)[first]
    target.copy_(values)
    _mark(*_region(tensor), trust)


@functools.cache
def _whole_device(dtype: torch.dtype) -> tuple[int, int, Tensor]:
    """The range of device addresses, and one CPU tensor over all of it, from which views are cheap."""
    bounds = (ctypes.c_size_t * 2)()
    native.vgpu_addresses(bounds)
    start, end = bounds
    return start, end, _tensor_at(start, end - start, dtype)


def _tensor_at(address: int, size: int, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype)
