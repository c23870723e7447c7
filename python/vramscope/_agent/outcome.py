"""Records how the run went: its cards, its out-of-memory errors, and how it ended."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from . import environment, probe

#: The process that is using CUDA. A forked child inherits this module, and not the device.
_owner: int | None = None


def install() -> None:
    global _owner
    _owner = os.getpid()
    torch = sys.modules["torch"]
    _tell_process()
    for index in range(torch._C._cuda_getDeviceCount()):
        card = torch.cuda.get_device_properties(index)
        probe.tell("card", index=index, name=card.name, major=card.major, capacity=card.total_memory)
    if torch.cuda.get_allocator_backend() == "native":
        torch._C._cuda_attach_out_of_memory_observer(_on_out_of_memory)


def finish(error: BaseException | None) -> None:
    """Record the end. `error` is the exception that nothing caught."""
    if error is not None:
        lines = str(error).strip().splitlines()
        message = f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
        probe.tell("failed", message=message, out_of_memory=any(map(_is_out_of_memory, _chain(error))))
    if _owner != os.getpid():
        return
    _tell_process()
    _label_everything()
    for index in range(sys.modules["torch"]._C._cuda_getDeviceCount()):
        stats = _stats(index)
        allocated, reserved = (stats[name]["all"]["peak"] for name in ("allocated_bytes", "reserved_bytes"))
        probe.tell("peaks", index=index, allocated=allocated, reserved=reserved)
        if stats["num_alloc_retries"]:
            probe.tell("cache_freed")
    # Autograd's thread takes the GIL just after `backward` returns, and aborts if Python has gone.
    time.sleep(0.01)


def _tell_process() -> None:
    rank = os.environ.get("RANK", "")
    probe.tell(
        "process",
        rank=int(rank) if rank.isdecimal() else 0,
        versions=environment.versions(),
        allocator_settings=environment.allocator_settings(),
    )


def _label_everything() -> None:
    from . import labels

    labels.label_everything()


def _stats(index: int) -> Any:
    return sys.modules["torch"]._C._cuda_memoryStats(index)


def _on_out_of_memory(device: int, requested: int, allowed: int, free: int) -> None:
    _label_everything()
    stats = _stats(device)
    capacity = sys.modules["torch"].cuda.get_device_properties(device).total_memory
    oom = {
        "device": device,
        "requested": requested,
        "capacity": capacity,
        "allocated": stats["allocated_bytes"]["all"]["current"],
        "reserved": stats["reserved_bytes"]["all"]["current"],
        "free": free,
        "limit": allowed if allowed < capacity else None,
    }
    probe.tell("oom", oom=oom)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_out_of_memory(error: BaseException) -> bool:
    return any(words in str(error) for words in ("CUDA out of memory", "CUDA error: out of memory"))
