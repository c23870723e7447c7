"""Leaves weights and optimizer state on the host unwritten, so that they take none of this machine's RAM.

A page costs nothing until it is written. So when code that only handles weights runs an operator on large
float tensors, the results are allocated, and so counted, but never computed. They read as zeros. Tensors
of that size have no values on the virtual GPU either.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import native, stack
from .files import Owner, owner_of
from .operators import Arguments, Run, Signature, observe_on_host, tensors

_MOST_COMPUTED = 1 << 18

native.library.madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)

_places: list[str] = []


def within(*places: str) -> None:
    """Skip the work of the functions whose full names start so, as in "package." or "module.function"."""
    if not _places:
        observe_on_host(_on_operator)
        native.probe_overcommit(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2)
    _places.extend(places)


def _on_operator(signature: Signature, arguments: Arguments, run: Run) -> Any:
    is_large = any(_is_large(each) for argument in arguments.values() for each in tensors(argument))
    if not is_large or not _handles_weights():
        return run()
    if not signature.written:
        return _make_results(signature, arguments, run)
    written = [each for key in signature.written for each in tensors(arguments.get(key))]
    returns = len(signature.op._schema.returns)
    if not all(map(_is_large, written)) or (returns and (returns, len(written)) != (1, 1)):
        return run()
    for each in written:
        _clear(each)
    return written[0] if returns else None


def _is_large(tensor: Tensor) -> bool:
    return tensor.numel() > _MOST_COMPUTED and tensor.is_floating_point()


def _handles_weights() -> bool:
    """Whether one of those functions called the operator, directly or through PyTorch."""
    places = tuple(_places)
    for frame in stack.frames():
        if f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}".startswith(places):
            return True
        if owner_of(frame.f_code.co_filename) not in (Owner.AGENT, Owner.TORCH):
            break
    return False


def _make_results(signature: Signature, arguments: Arguments, run: Run) -> Any:
    on_meta = tree_map_only(Tensor, lambda each: _empty_like(each, "meta"), arguments)
    args = [value for key, value in on_meta.items() if isinstance(key, int)]
    kwargs = {key: value for key, value in on_meta.items() if isinstance(key, str)}
    try:
        shapes = signature.op(*args, **kwargs)
    except RuntimeError:
        # The shapes depend on the values, or the call is wrong and the kernel will say how.
        return run()
    results = list(tensors(shapes))
    if not results or not all(each.is_floating_point() for each in results):
        return run()
    return tree_map_only(Tensor, lambda each: _clear(_empty_like(each, "cpu")), shapes)


def _empty_like(tensor: Tensor, device: str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _clear(tensor: Tensor) -> Tensor:
    """Zero a tensor, which could hold a NaN, by giving its pages back to Linux."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if last + 1 != tensor.numel():
        # Its gaps belong to other tensors.
        return tensor
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    pages_start = min(end, start + -start % mmap.PAGESIZE)
    pages_end = max(pages_start, end - end % mmap.PAGESIZE)
    ctypes.memset(start, 0, pages_start - start)
    has_failed = native.library.madvise(pages_start, pages_end - pages_start, mmap.MADV_DONTNEED) != 0
    ctypes.memset(pages_end, 0, end - pages_end)
    # The pages of a mapped file, or of shared memory, come back with their contents.
    storage = tensor.untyped_storage()
    may_be_mapped = storage.is_shared() or not storage.resizable()
    if (has_failed or may_be_mapped) and tensor.count_nonzero():
        ctypes.memset(start, 0, tensor.nbytes)
    return tensor
