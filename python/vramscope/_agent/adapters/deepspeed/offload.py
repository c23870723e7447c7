"""Lets ZeRO offload to the host in a dry run, where what it moves has no values and should take no RAM."""

from __future__ import annotations

from typing import Any

from ... import unwritten
from ...hooks import Call
from ...values import reads

#: The code that moves weights, gradients and optimizer state about, and nothing of the user's data.
_OFFLOADING = (
    *("deepspeed.runtime.zero.", "deepspeed.runtime.engine.", "deepspeed.runtime.utils."),
    *("deepspeed.runtime.base_optimizer.", "deepspeed.accelerator.", "deepspeed.utils."),
    *("deepspeed.ops.adam.", "deepspeed.ops.lion.", "deepspeed.ops.adagrad."),
)


def spare_the_ram(_engine: type) -> None:
    unwritten.within(*_OFFLOADING)


def move_weights(call: Call) -> Any:
    """Their values decide nothing, so the report need not say that they reached the host."""
    with reads.private():
        return call()
