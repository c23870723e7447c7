"""What an optimizer trains, and how much state it has made for that."""

from __future__ import annotations

import weakref
from typing import Any

import torch

#: The optimizers that have begun a step, by id.
stepped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
#: The ids of the parameters that have had a gradient as a step began.
_updated: set[int] = set()


def note_gradients(optimizer: Any) -> None:
    _updated.update(id(each) for each in parameters(optimizer) if each.grad is not None)


def parameters(optimizer: Any) -> list[torch.Tensor]:
    return [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]


def state_size(optimizer: Any) -> int:
    """The number of elements in all the tensors of its state."""
    return _count(getattr(optimizer, "state", None))


def share_without_state(optimizers: list[Any]) -> float:
    """The share of the trained weights that have no state yet. Optimizers that keep none are left out."""
    total = without_state = 0
    for optimizer in filter(_keeps_state_for_each, optimizers):
        for parameter in parameters(optimizer):
            if parameter.requires_grad:
                total += parameter.numel()
                # An optimizer may keep the state of a whole group under its first parameter.
                if not optimizer.state.get(parameter) and id(parameter) not in _updated:
                    without_state += parameter.numel()
    return without_state / total if total else 0.0


def _keeps_state_for_each(optimizer: Any) -> bool:
    # L-BFGS keeps all of its state under its first parameter.
    return state_size(optimizer) > 0 and not isinstance(optimizer, torch.optim.LBFGS)


def _count(value: object) -> int:
    if isinstance(value, dict):
        return sum(map(_count, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_count, value))
    return value.numel() if isinstance(value, torch.Tensor) else 0
