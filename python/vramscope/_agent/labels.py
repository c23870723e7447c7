"""Tells the probe what each block of memory is for.

A new block belongs to the phase that the program is in, which `phases` follows. Parameters, gradients and
optimizer state are labelled afterwards, by address, which corrects the split at a peak that they were in.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn import Module

from .._protocol.journal import Category
from . import native, optimizers

#: The probe must not be touched before CUDA is, or children forked meanwhile could not record.
is_recording = False
#: True until the first pass or step.
is_loading = True
#: How many allocations had been made when weights last came onto a card.
loaded_at: int | None = None
#: By id, since a module may define equality.
modules: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
#: Each labels what a library holds outside its modules and its optimizers' state.
_library_labellers: list[Callable[[], None]] = []
add_labeller = _library_labellers.append


def enter(phase: Category) -> None:
    """Give this category to the blocks that are allocated from now on."""
    if is_recording:
        native.probe_enter(phase)


def end_loading() -> None:
    """Count whatever happens to the weights from now on as part of the work."""
    global is_loading
    is_loading = False


def label(values: Iterable[object], category: Category) -> None:
    """Label the CUDA tensors among `values`."""
    with torch._C.DisableTorchFunction():
        for value in values:
            if isinstance(value, list | tuple):
                label(value, category)
            elif not isinstance(value, torch.Tensor) or not value.is_cuda:
                continue
            elif flatten := getattr(value, "__tensor_flatten__", None):
                names, _ = flatten()
                label([getattr(value, name) for name in names], category)
            elif value.layout is torch.strided and not torch._C._dispatch_isTensorSubclassLike(value):
                native.probe_label(value.untyped_storage().data_ptr(), category)


def label_everything() -> None:
    if not is_recording:
        return
    _label_modules(list(modules.values()))
    for optimizer in list(optimizers.stepped.values()):
        _label_parameters(optimizers.parameters(optimizer))
        states = [list(state.values()) for state in optimizer.state.values() if isinstance(state, dict)]
        label(states, Category.OPTIMIZER)
    for label_library in _library_labellers:
        label_library()


def remember(model: Module) -> None:
    modules.update({id(module): module for module in model.modules()})


def note_moved(model: Module) -> None:
    """Label a model that has been moved to another device, or converted."""
    remember(model)
    if is_recording:
        _label_modules(list(model.modules()))
    note_weights(Module.parameters(model))


def note_weights(parameters: Iterable[Any]) -> None:
    global loaded_at
    if is_recording and is_loading and any(getattr(each, "is_cuda", False) for each in parameters):
        loaded_at = native.probe_allocations()


def _label_modules(layers: list[Module]) -> None:
    label([list(module._buffers.values()) for module in layers], Category.BUFFERS)
    label([_scales(module) for module in layers if "quant_state" in vars(module)], Category.PARAMETERS)
    _label_parameters([each for module in layers for each in module._parameters.values()])
    if is_loading:
        native.probe_mark_loaded()


def _label_parameters(parameters: list[Any]) -> None:
    label(parameters, Category.PARAMETERS)
    label([getattr(each, "__dict__", {}).get("ds_tensor") for each in parameters], Category.PARAMETERS)
    label([_scales(each) for each in parameters if type(each) is not torch.nn.Parameter], Category.PARAMETERS)
    label([each.grad for each in parameters if each is not None and each.is_leaf], Category.GRADIENTS)


def _scales(holder: object) -> list[object]:
    """What bitsandbytes keeps beside a quantized weight, on the parameter or on its module."""
    attributes = getattr(holder, "__dict__", {})
    state = attributes.get("quant_state")
    states = (state, getattr(state, "state2", None))
    return [attributes.get("SCB"), *(getattr(each, "absmax", None) for each in states)]
