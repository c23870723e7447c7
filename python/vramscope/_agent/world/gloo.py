"""Replaces gloo, whose ranks would connect to each other. Each is taken to send what this one sends."""

from __future__ import annotations

import sys
from typing import Any

import torch

from ..hooks import Call

c10d = sys.modules["torch.distributed.distributed_c10d"]
_FAKE = torch._C._distributed_c10d.FakeProcessGroup


def unconnected(gloo: Any) -> type:
    class Unconnected(gloo):  # type: ignore[misc]
        """It takes gloo's place while a group is made, since torch checks its type and sets its options."""

        def __init__(self, store: Any, _rank: int, _size: int, *args: Any, **kwargs: Any) -> None:
            super().__init__(store, 0, 1, *args, **kwargs)

    return Unconnected


def make_group(call: Call) -> Any:
    group, store = call()
    custom = c10d.ProcessGroup.BackendType.CUSTOM
    devices = getattr(group, "_device_types", [])
    on_gloo = [
        each for each in devices if isinstance(group._get_backend(each), c10d.ProcessGroupGloo.__base__)
    ]
    if not on_gloo:
        return group, store
    # A group keeps these in its backends, and a device mesh finds it by its name.
    name, description = group.group_name, group.group_desc
    # torch refuses a backend for a second device unless it is bound as the first is.
    bound, group.bound_device_id = group.bound_device_id, None
    for device in on_gloo:
        backend = getattr(_FAKE, "_create_internal", _FAKE)(call["group_rank"], call["group_size"])
        group._register_backend(device, custom, backend)
    group.bound_device_id = bound
    group._set_group_name(name)
    group._set_group_desc(description)
    if on_gloo == devices:
        group._set_default_backend(custom)
    return group, store


def _is_faked(call: Call) -> bool:
    group = call["group"] or c10d._get_default_group()
    device = call["tensor"].device
    return device.type in [each.type for each in getattr(group, "_device_types", ())] and isinstance(
        group._get_backend(device), _FAKE
    )


# PyTorch's fake backend leaves the results of these two as they were.
def all_reduce(call: Call) -> Any:
    tensor, is_sum = call["tensor"], call["op"] is None or call["op"] == c10d.ReduceOp.SUM
    if _is_faked(call) and is_sum and tensor.dtype != torch.bool:
        tensor.detach().mul_(c10d.get_world_size(call["group"]))
    return call()


def gather(call: Call) -> Any:
    if _is_faked(call):
        for target in call["gather_list"] or ():
            target.detach().copy_(call["tensor"].detach())
    return call()
