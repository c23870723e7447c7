"""What an optimizer trains, and how much state it has made for that."""

from __future__ import annotations

from typing import Any

import torch


def parameters(optimizer: Any) -> list[torch.Tensor]:
    return [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]


def state_size(optimizer: Any) -> int:
    """In numbers, not bytes."""
    return _count(getattr(optimizer, "state", None))


def share_without_state(optimizers: list[Any]) -> float:
    """Of the weights whose optimizer keeps state for each of them, those for which it has made none yet."""
    sizes = [
        (each.numel(), bool(optimizer.state.get(each)))
        for optimizer in optimizers
        if _keeps_state_for_each(optimizer)
        for each in parameters(optimizer)
        if each.requires_grad
    ]
    return sum(size for size, has_state in sizes if not has_state) / (sum(size for size, _ in sizes) or 1)


def _keeps_state_for_each(optimizer: Any) -> bool:
    # L-BFGS keeps all of its state under its first parameter.
    return state_size(optimizer) > 0 and not isinstance(optimizer, torch.optim.LBFGS)


def _count(value: object) -> int:
    if isinstance(value, dict):
        return sum(map(_count, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_count, value))
    return value.numel() if isinstance(value, torch.Tensor) else 0
