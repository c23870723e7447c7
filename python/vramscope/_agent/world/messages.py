"""Messages that one rank cannot stand in for: those between the stages of a pipeline, and broadcast objects.

The rank at the other end is started, and so is counted too. Integers and objects, which carry shapes and
settings, reach it as files. Activations do not, and only the clocks wait for them, afterwards.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import pickle
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from ..._protocol import facts, variables
from .. import native, probe
from ..contexts import setting
from ..hooks import Call
from ..scratch import written_whole
from . import groups
from .peers import Peers

_MOST_BYTES = 1 << 20
_START_SECONDS = 300

c10d = sys.modules["torch.distributed.distributed_c10d"]
#: Within a batch, what is to be received once all of it has been sent.
_put_off: ContextVar[list[Callable[[], None]] | None] = ContextVar("put_off", default=None)
#: The number of the next message, for each sender, receiver and group.
_numbers: defaultdict[str, itertools.count[int]] = defaultdict(itertools.count)


@functools.cache
def _peers() -> Peers:
    return Peers(c10d.get_rank())


def join(call: Call) -> Any:
    result = call()
    os.environ[variables.JOINED] = "1"
    _peers()
    return result


def send(call: Call) -> Any:
    peer, tensor = _other_end(call, "dst"), call["tensor"]
    if peer is not None and _is_passed_on(tensor):
        _write(_next_file(call, _peers().rank, peer), tensor.cpu().numpy())
    return call()


def receive(call: Call) -> Any:
    peer, tensor = _other_end(call, "src"), call["tensor"]
    work = call()
    if peer is None or not _is_passed_on(tensor):
        return work

    def fill() -> None:
        values = _wait_for(_next_file(call, peer, _peers().rank), peer)
        tensor.copy_(torch.from_numpy(values).reshape(tensor.shape))

    if (put_off := _put_off.get()) is None:
        fill()
    else:
        put_off.append(fill)
    return work


def batch(call: Call) -> Any:
    put_off: list[Callable[[], None]] = []
    with setting(_put_off, put_off):
        works = call()
    for fill in put_off:
        fill()
    return works


def broadcast_objects(call: Call) -> Any:
    if c10d._rank_not_in_group(call["group"]):
        return call()
    source, objects = _global_rank(call, "src") or 0, call["object_list"]
    file = _next_file(call, source, "all")
    if source == _peers().rank:
        _write(file, objects)
        return call()
    # Programs leave it to rank 0 to decide things for all. Any other is taken to agree with this one.
    if _peers().start(source) if source == 0 else _peers().is_started(source):
        objects[:] = _wait_for(file, source)
    else:
        probe.report(facts.broadcast_skipped(rank=int(source)))
    return None


def _is_passed_on(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex()) and tensor.nbytes <= _MOST_BYTES


def _other_end(call: Call, role: str) -> int | None:
    """Start the peer, and return its rank unless it cannot run."""
    group, peer = _group(call), _global_rank(call, role)
    if c10d._rank_not_in_group(group) or peer is None:
        return None
    # Older torch makes a communicator for each pair, whose id the lower rank would leave.
    pair = sorted([group.rank(), c10d.get_group_rank(group, peer)])
    groups.leave_ids(c10d._get_process_group_store(group), ["{}:{}".format(*pair)])
    native.vgpu_expect_peer(peer)
    return peer if _peers().start(peer) else None


def _global_rank(call: Call, role: str) -> int | None:
    within = call[f"group_{role}"]
    rank: int | None = call[role] if within is None else c10d.get_global_rank(_group(call), within)
    return rank


def _group(call: Call) -> Any:
    return call["group"] or c10d._get_default_group()


def _next_file(call: Call, sender: int, receiver: int | str) -> Path:
    group = hashlib.sha256(repr(c10d.get_process_group_ranks(_group(call))).encode()).hexdigest()[:16]
    channel = f"from-{sender}-to-{receiver}-{group}"
    return _peers().folder / f"{channel}-{next(_numbers[channel])}"


def _write(file: Path, message: object) -> None:
    with written_whole(file) as draft:
        draft.write_bytes(pickle.dumps(message))


def _wait_for(file: Path, sender: int) -> Any:
    deadline = time.monotonic() + _START_SECONDS
    while True:
        # This comes first, since the sender may write the message and then end.
        has_ended = _peers().has_ended(sender, should_have_joined=time.monotonic() > deadline)
        if file.exists():
            return pickle.loads(file.read_bytes())
        if has_ended:
            raise ConnectionError(f"Connection closed by peer: rank {sender} ended before it sent this")
        time.sleep(0.02)
