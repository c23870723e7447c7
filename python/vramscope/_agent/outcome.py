"""Records how the run went: its cards, its out-of-memory errors, and how it ended."""

from __future__ import annotations

import os
import sys
import time
from typing import Any, NoReturn

from . import environment, failures, history, probe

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
    failures.observe_out_of_memory(_on_out_of_memory)
    history.begin()


def finish(error: BaseException | None) -> None:
    """Record the end. `error` is the exception that nothing caught."""
    if error is not None:
        probe.tell("failed", message=failures.summary(error), out_of_memory=failures.is_out_of_memory(error))
    if _owner != os.getpid():
        return
    _tell_process()
    _label_everything()
    torch = sys.modules["torch"]
    for index in range(torch._C._cuda_getDeviceCount()):
        stats = torch._C._cuda_memoryStats(index)
        allocated, reserved = (stats[name]["all"]["peak"] for name in ("allocated_bytes", "reserved_bytes"))
        probe.tell("peaks", index=index, allocated=allocated, reserved=reserved)
        if stats["num_alloc_retries"]:
            probe.tell("cache_freed")
    history.save(_rank())
    # Autograd's thread takes the GIL just after `backward` returns, and aborts if Python has gone.
    time.sleep(0.01)


def give_up(reason: str) -> NoReturn:
    """End a process that would otherwise never end. The report gives `reason` and the current line."""
    probe.tell("stuck", message=reason)
    finish(None)
    sys.stdout.flush()
    os._exit(1)


def _rank() -> int:
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


def _tell_process() -> None:
    probe.tell(
        "process",
        rank=_rank(),
        versions=environment.versions(),
        allocator_settings=environment.allocator_settings(),
    )


def _label_everything() -> None:
    # It imports torch, which a process that merely failed may not have.
    from . import labels

    labels.label_everything()


def _on_out_of_memory(oom: dict[str, Any]) -> None:
    _label_everything()
    probe.tell("oom", oom=oom)
