"""Calls a function around a module's forward and backward pass.

PyTorch's own backward hooks add nodes to the graph, and fail on outputs that are changed in place. These
hang on the nodes that are there already.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle


def _computed(values: Any) -> torch.Tensor | None:
    """The first tensor that autograd will pass a gradient through."""
    return next((each for each in tree_leaves(values) if getattr(each, "grad_fn", None) is not None), None)


def surround(
    module: torch.nn.Module, name: str, tell: Callable[[str], object], is_wanted: Callable[[], bool]
) -> list[RemovableHandle]:
    #: For each forward pass that is running: whether its input will say when its backward pass has ended.
    hooked_input: list[bool] = []

    def after_backward(*_: object) -> None:
        tell(f"after {name} backward")

    def before_forward(_module: object, args: Any, kwargs: Any) -> None:
        if is_wanted():
            tell(f"before {name} forward")
            source = _computed((args, kwargs)) if torch.is_grad_enabled() else None
            hooked_input.append(source is not None)
            if source is not None:
                source.register_hook(after_backward)

    def after_forward(_module: object, _args: object, output: Any) -> None:
        if not hooked_input:
            return
        ends_by_itself, result = hooked_input.pop(), _computed(output)
        tell(f"after {name} forward")

        def before_backward(*_: object) -> None:
            tell(f"before {name} backward")
            if not ends_by_itself:
                torch.autograd.Variable._execution_engine.queue_callback(after_backward)

        # A node's hooks run after its tensor's, so the next module's backward pass is seen to end first.
        if result is not None and result.grad_fn is not None:
            result.grad_fn.register_prehook(before_backward)

    return [
        module.register_forward_pre_hook(before_forward, with_kwargs=True),
        module.register_forward_hook(after_forward, always_call=True),
    ]
