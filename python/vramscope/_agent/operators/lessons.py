"""Teaches the virtual GPU which calls are routine, so that it runs the next ones with no Python.

`crates/vgpu/src/operators` is the other side.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from .. import native
from .signature import Arguments, Signature, tensors

#: An observer's word on calls that have these shapes, dtypes and integers. None means that it must see them
#: all. Otherwise it need see none of which one of the arguments that it names has no values, or none at all.
Routine = Callable[[Signature, Arguments], list[int | str] | None]

_C: Any = torch._C

is_wanted, forget = native.vgpu_wants_lesson, native.vgpu_forget_lessons


class _Lesson(ctypes.Structure):
    _fields_ = (
        ("below", ctypes.c_uint64),
        ("backend", ctypes.c_uint16),
        ("arguments", ctypes.c_uint16),
        ("is_on_card", ctypes.c_bool),
        ("is_routine", ctypes.c_bool),
        ("floats", ctypes.c_uint64),
        ("written", ctypes.c_uint64),
    )


def never(_signature: Signature, _arguments: Arguments) -> None:
    """The `Routine` of an observer that has to see every call."""


def start() -> None:
    """Show the virtual GPU a call whose arguments it knows, by which it checks that it can read others."""
    sample = Signature("aten::sum.dim_IntList")
    keys = _C.DispatchKeySet(_C.DispatchKey.CPU).add(_C.DispatchKey.BackendSelect)
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        tensor = torch.empty(0, 3, 5, dtype=torch.float32, device="cpu")
        offer(sample)
        sample.bind(keys, (tensor, [2, 1], True), {"dtype": torch.float32})()


def offer(signature: Signature) -> None:
    """Let the virtual GPU see an operator's calls before its hook does."""
    handle = signature.op._handle
    if type(type(handle)).__name__ == "pybind11_type":
        # Such an object starts with the address of its C++ value.
        address = ctypes.c_void_p.from_address(id(handle) + object.__basicsize__)
        native.vgpu_attach(address, _C.DispatchKey.BackendSelect.value)


def give(signature: Signature, below: Any, answers: list[list[int | str] | None], result: object) -> None:
    """End a call with what the observers have said of it. `below` has the dispatch keys below the hook."""

    def bits(keys: list[int | str]) -> int:
        return sum(1 << position for position, key in enumerate(signature.keys.values()) if key in keys)

    backend = below.highestPriorityTypeId()
    is_dense = all(each.layout is torch.strided and not each.is_nested for each in tensors(result))
    lesson = _Lesson(
        below=below.raw_repr(),
        backend=backend.value,
        arguments=len(signature.keys),
        is_on_card=backend == _C.DispatchKey.CUDA,
        is_routine=is_dense and None not in answers,
        floats=bits([key for keys in answers for key in keys or ()]),
        written=bits(signature.written),
    )
    native.vgpu_learn(ctypes.byref(lesson))
