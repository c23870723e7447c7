"""Serves `explain --what-if`: puts a snapshot's requests to PyTorch's allocator again, on the virtual GPU."""

from __future__ import annotations

import struct
from pathlib import Path

from ..._agent import environment, outcome
from ..._protocol import files
from ..._protocol.worker import Done, Replay
from .. import allocator
from ..channel import Channel


def serve(channel: Channel) -> int:
    script = Path(channel.expect(Replay).path).read_bytes()
    with channel.setting_up("the allocator"):
        _start_allocator()
    failure = None
    try:
        _replay(script)
    except RuntimeError as error:
        failure = error
    outcome.finish(failure)
    channel.send(Done(id=0, exit_code=int(failure is not None)))
    return 0


def _start_allocator() -> None:
    environment.require("torch")
    with allocator.reading_settings("these allocator settings"):
        import torch

        torch.cuda.init()


def _replay(script: bytes) -> None:
    import torch

    allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc
    free = torch._C._cuda_cudaCachingAllocator_raw_delete
    blocks: list[int] = []
    # The allocator only tells streams apart, and the virtual GPU takes any number for one.
    for step, number, stream in struct.iter_unpack("=3Q", script):
        if step == files.REPLAY_ALLOCATE:
            blocks.append(allocate(number, stream))
        elif step == files.REPLAY_FREE:
            free(blocks[number])
        else:
            torch.cuda.empty_cache()
