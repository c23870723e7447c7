"""What the workloads share. Each is an ordinary PyTorch program, which also runs on a real GPU."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

CONFIGS = Path(__file__).parent.parent / "configs"


def read_config(name: str) -> dict[str, Any]:
    return json.loads((CONFIGS / f"{name}.json").read_text())


def transformers_config(name: str) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(CONFIGS / f"{name}.json")


def empty_cache_and_reset_peaks() -> None:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def peaks(reserved_before: int = 0) -> dict[str, int]:
    """PyTorch's own, in bytes."""
    return {
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved() - reserved_before,
    }


def print_peaks(reserved_before: int = 0) -> None:
    print(json.dumps(peaks(reserved_before)), flush=True)


def outside_allocator() -> int:
    """All that the card holds beside PyTorch's allocator."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def event() -> Any:
    now = torch.cuda.Event(enable_timing=True)
    now.record()
    return now


def between(start: Any, end: Any) -> float:
    end.synchronize()
    return start.elapsed_time(end) / 1000


def seconds(work: Callable[[], object], calls: int) -> float:
    """The mean of so many calls, one after another."""
    start = event()
    for _ in range(calls):
        work()
    return between(start, event()) / calls
