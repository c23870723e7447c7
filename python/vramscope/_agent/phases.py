"""Follows the program through loading, forward and backward passes, and optimizer steps."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import module as module_hooks
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from .._protocol import variables
from .._protocol.journal import Category, Undone
from . import labels, mapped_tensors, native, optimizers
from .hooks import Call
from .steps.iterations import Steps
from .timing import clock

_LIMIT = int(os.environ.get(variables.STEPS, "0"))
steps = Steps(_LIMIT)
#: The id of the optimizer whose step is running. If one optimizer wraps another, it is the outer.
_stepping: int | None = None
_forward_hook: RemovableHandle | None = None
#: How many nodes autograd had made when a first pass began with gradients on, and whether a graph is of use.
_nodes_before: int | None = None
_is_graph_wanted = False
_recomputes = False


def install() -> None:
    """Use the hooks that PyTorch offers. Its table in `adapters` has the functions that offer none."""
    module_hooks.register_module_parameter_registration_hook(_on_new_parameter)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def on_cuda() -> None:
    labels.is_recording = True
    _hook_next_forward()


def work_undone() -> Undone | None:
    """At the program's end: the work that it prepared for and never did, if any."""
    if steps.has_optimizer and not steps.iterations:
        return Undone(has_optimizer=True, wanted_data=clock.has_wanted_data)
    if labels.is_loading and labels.loaded_at == native.probe_allocations():
        return Undone(has_optimizer=False, wanted_data=clock.has_wanted_data)
    return None


def expect_graph() -> None:
    """Say that activations are kept on purpose, whether or not a backward pass follows."""
    global _is_graph_wanted
    _is_graph_wanted = True


def note_checkpointing(call: Call) -> Any:
    global _recomputes
    _recomputes = True
    return call()


def keeps_activations() -> bool:
    """At the program's end: whether it trained, and with no checkpointing."""
    return _is_graph_wanted and not _recomputes


def has_unused_graph() -> bool:
    """At the program's end: whether it recorded its forward passes for autograd, and to no purpose."""
    has_recorded = _nodes_before is not None and _count_nodes() > _nodes_before
    return has_recorded and not (_is_graph_wanted or steps.has_optimizer)


def _count_nodes() -> int:
    return int(torch._C._autograd._get_sequence_nr())  # type: ignore[attr-defined]


def copy_module(call: Call) -> Any:
    labels.modules[id(call.first)] = call.first
    return call()


def move_module(call: Call) -> Any:
    try:
        return call()
    finally:
        labels.note_moved(call.first)


def add_to_optimizer(call: Call) -> Any:
    steps.on_new_optimizer(call.first)
    return call()


def run_backward(call: Call) -> Any:
    expect_graph()
    _begin_pass()
    try:
        return call()
    finally:
        # Checkpointing runs a backward pass inside the outer one for every layer.
        if not _in_backward():
            _after_backward()


def hide_forward_hook(has_any_hook: Callable[[], bool]) -> Callable[[], bool]:
    """Keep `torch.compile(module)` from warning of a global hook that is not the program's."""
    return lambda: _forward_hook is None and has_any_hook()


def _on_new_parameter(module: torch.nn.Module, _name: str, parameter: Any) -> None:
    if not torch.compiler.is_compiling():
        labels.modules[id(module)] = module
        labels.note_weights([parameter])
        if labels.is_recording and not labels.is_loading:
            # An offloaded weight may be gone again before everything is next labelled.
            labels.label([parameter], Category.PARAMETERS)


def _hook_next_forward() -> None:
    """Hook the next forward pass alone, since any hook sends every module down a slower path."""
    global _forward_hook
    if _forward_hook is None:
        _forward_hook = module_hooks.register_module_forward_pre_hook(_on_forward)


def _on_forward(module: torch.nn.Module, _inputs: object) -> None:
    global _forward_hook, _nodes_before
    if torch.compiler.is_compiling() or not labels.is_recording:
        return
    hook, _forward_hook = _forward_hook, None
    if hook is not None:
        hook.remove()
    # A custom `Function` makes a node even under `no_grad`, so the count alone shows nothing.
    if (
        labels.is_loading
        and torch.is_grad_enabled()
        and any(each.requires_grad and each.is_cuda for each in module.parameters())
    ):
        _nodes_before = _count_nodes()
    if labels.is_loading or id(module) not in labels.modules:
        labels.remember(module)
        labels.label_everything()
    _begin_pass()


def _begin_pass() -> None:
    if labels.is_loading and labels.is_recording:
        # Weights that are still mapped now are used from there, as offloaded ones are.
        native.probe_add_mapped(mapped_tensors.size())
        clock.begin()
    labels.end_loading()
    labels.enter(Category.ACTIVATIONS)
    if not _in_backward():
        steps.on_pass()


def _after_backward() -> None:
    labels.label_everything()
    if _stepping is not None:
        # The pass was part of the optimizer's closure, so its step goes on.
        labels.enter(Category.OPTIMIZER_TEMPORARIES)
        _hook_next_forward()
    else:
        steps.on_backward()
        steps.check_limit()


def _before_step(optimizer: Any, *_: object) -> None:
    global _stepping
    optimizers.stepped[id(optimizer)] = optimizer
    if _LIMIT:
        optimizers.note_gradients(optimizer)
    if _stepping not in optimizers.stepped:
        _stepping = id(optimizer)
    labels.end_loading()
    labels.enter(Category.OPTIMIZER_TEMPORARIES)
    # The step may run a closure.
    _hook_next_forward()


def _after_step(optimizer: Any, *_: object) -> None:
    global _stepping
    if _stepping != id(optimizer):
        return
    _stepping = None
    _hook_next_forward()
    if labels.is_recording and variables.has_clock():
        from .timing import offload

        offload.step(optimizer)
    if _in_backward():
        # Each parameter has an optimizer that steps from a hook. All are labelled when the pass ends.
        labels.enter(Category.ACTIVATIONS)
        steps.on_step(optimizer)
        return
    labels.label_everything()
    labels.enter(Category.OTHER)
    steps.on_step(optimizer)
    steps.check_limit()


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
