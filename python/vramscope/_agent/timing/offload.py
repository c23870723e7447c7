"""Times the step of an optimizer whose parameters are on the host."""

from __future__ import annotations

import os
from typing import Any

import torch

from ..._protocol import variables
from ..._protocol.work import HostOptimizer
from .. import optimizers
from .observer import launch

#: Fewer take under a millisecond, and are scalars such as a temperature.
_LEAST_PARAMETERS = 1 << 19


def step(optimizer: Any) -> None:
    on_host = [each for each in optimizers.parameters(optimizer) if each.is_cpu and each.grad is not None]
    with torch._C.DisableTorchFunction():
        own = sum(getattr(each, "_local_tensor", each).numel() for each in on_host)
    if own < _LEAST_PARAMETERS or torch.cuda._is_in_bad_fork():
        return
    # The ranks of a machine share its memory's bandwidth.
    world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    ranks = min(world, int(os.environ[variables.COUNT]))
    is_fused = bool(optimizer.defaults.get("fused")) or type(optimizer).__module__.startswith("deepspeed.")
    launch("optimizer", HostOptimizer(own * ranks, is_fused))
