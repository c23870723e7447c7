"""Makes NCCL's process groups without the other ranks."""

from __future__ import annotations

import ctypes
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from types import ModuleType
from typing import Any

from .. import native
from ..hooks import Call

#: No other rank will ever write to the store, so only another thread is worth waiting for.
_STORE_TIMEOUT = timedelta(seconds=20)
_UNIQUE_ID = bytes(128)
_groups_made = itertools.count()


def store_of_its_own(_create: object) -> Callable[..., Any]:
    return lambda *_, **__: sys.modules["torch"]._C._distributed_c10d.HashStore()


def make_group(call: Call) -> Any:
    name, rank, store = call["group_name"], call["group_rank"], call["store"]
    store.set_timeout(_STORE_TIMEOUT)
    numbers = range(next(_groups_made) + 8)
    number = (
        None if rank is None else _expect(call["global_ranks_in_group"] or range(call["group_size"]), rank)
    )
    if rank:
        # A group's first rank would leave the id of each communicator here. The names vary with torch.
        keys = [key for each in numbers for key in (str(each), f"{name}/nccl_storekey_{each}")]
        leave_ids(_c10d().PrefixStore(f"{name}/", store), keys)
    group, store = call()
    if number is not None:
        _tag(group, number)
    return group, store


def _tag(group: Any, number: int) -> None:
    """A communicator may be made only when it is first used. Its config then names its group."""
    for device in getattr(group, "_device_types", ()):
        if config := getattr(getattr(group._get_backend(device), "options", None), "config", None):
            config.net_name = f"vramscope-group-{number}"


def split_group(call: Call) -> Any:
    own = _c10d().get_rank(call["parent_pg"])
    for ranks in call["split_ranks"] or ():
        if own in ranks:
            in_job = _c10d().get_process_group_ranks(call["parent_pg"] or _c10d()._get_default_group())
            _expect([in_job[each] for each in ranks], list(ranks).index(own))
    return call()


def leave_ids(group_store: Any, keys: Iterable[str]) -> None:
    for key in keys:
        group_store.set(f"cuda//{key}", _UNIQUE_ID)
        # A group from `split_group` has no prefix for its device.
        group_store.set(key, _UNIQUE_ID)


def _expect(ranks: Sequence[int], own: int) -> int:
    """Give the virtual GPU a new group's ranks, which NCCL would learn by asking. Returns its number."""
    return int(native.vgpu_expect_group((ctypes.c_uint32 * len(ranks))(*ranks), len(ranks), own))


def _c10d() -> ModuleType:
    return sys.modules["torch.distributed.distributed_c10d"]
