"""Times the step of an optimizer whose parameters are on the host."""

from __future__ import annotations

import os
from typing import Any

import torch

from ..._protocol.work import HostOptimizer
from .. import optimizers
from .observer import launch


def step(optimizer: Any) -> None:
    on_host = [each for each in optimizers.parameters(optimizer) if each.is_cpu and each.grad is not None]
    if not on_host:
        return
    with torch._C.DisableTorchFunction():
        own = sum(getattr(each, "_local_tensor", each).numel() for each in on_host)
    # The ranks of a machine share its memory's bandwidth.
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    is_fused = bool(optimizer.defaults.get("fused")) or not type(optimizer).__module__.startswith("torch.")
    launch("optimizer", HostOptimizer(own * ranks, is_fused))
    torch.cuda.current_stream().synchronize()
