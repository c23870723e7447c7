"""Puts a snapshot's requests to PyTorch's allocator again, on the virtual GPU."""

from __future__ import annotations

import os
import struct
from pathlib import Path

from . import environment, outcome
from .workload import Refusal
from .workload.channel import Channel

#: Each step is three numbers: one of these, a size or a block's number, and a stream.
ALLOCATE, FREE, EMPTY_CACHE = range(3)


def _start_allocator() -> None:
    environment.require("torch")
    try:
        import torch

        torch.cuda.init()
    except (RuntimeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise Refusal(
            f"PyTorch refuses these allocator settings: {reason}. Try expandable_segments:True."
        ) from None


def _replay(script: bytes) -> None:
    import torch

    allocate, free = (
        torch._C._cuda_cudaCachingAllocator_raw_alloc,
        torch._C._cuda_cudaCachingAllocator_raw_delete,
    )
    blocks: list[int] = []
    # The allocator only tells streams apart, and the virtual GPU takes any number for one.
    for step, number, stream in struct.iter_unpack("=3Q", script):
        if step == ALLOCATE:
            blocks.append(allocate(number, stream))
        elif step == FREE:
            free(blocks[number])
        else:
            torch.cuda.empty_cache()


def main() -> None:
    channel = Channel()
    script = Path(channel.receive()).read_bytes()
    with channel.setting_up("the allocator"):
        _start_allocator()
    try:
        _replay(script)
    except RuntimeError as error:
        outcome.finish(error)
        channel.send("done", exit_code=1)
    else:
        outcome.finish(None)
        channel.send("done", exit_code=0)
    os._exit(0)
