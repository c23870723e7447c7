"""Makes NCCL's process groups without the other ranks."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable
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
    if rank is not None:
        _expect_split(call["group_size"], rank)
    if rank:
        # A group's first rank would leave the id of each communicator here. The names vary with torch.
        keys = [key for number in numbers for key in (str(number), f"{name}/nccl_storekey_{number}")]
        leave_ids(_c10d().PrefixStore(f"{name}/", store), keys)
    return call()


def split_group(call: Call) -> Any:
    own = _c10d().get_rank(call["parent_pg"])
    for ranks in call["split_ranks"] or ():
        if own in ranks:
            _expect_split(len(ranks), list(ranks).index(own))
    return call()


def leave_ids(group_store: Any, keys: Iterable[str]) -> None:
    for key in keys:
        group_store.set(f"cuda//{key}", _UNIQUE_ID)
        # A group from `split_group` has no prefix for its device.
        group_store.set(key, _UNIQUE_ID)


def _expect_split(size: int, rank: int) -> None:
    """Give the virtual GPU a new group's size and rank, which NCCL would learn from the other ranks."""
    native.vgpu_expect_split(size, rank)


def _c10d() -> ModuleType:
    return sys.modules["torch.distributed.distributed_c10d"]
