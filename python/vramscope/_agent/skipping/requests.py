"""What one step asks of PyTorch's allocator: records it, and asks for it again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import native
from ..values.computing.memory import signals

#: In an order of events, where any other number frees the block of that number.
ALLOCATE = -1
#: The allocator rounds each request up to a multiple of this.
ROUNDING = 512
#: It serves the requests of up to this size from a pool of their own, in segments of twice the size.
_SMALL = 1 << 20
#: Small temporaries are left out of a replay only if what they could fragment is less than this share.
_NEGLIGIBLE = 1 / 400
_MAX_EVENTS = 1 << 22

_C: Any = torch._C


class Requests(NamedTuple):
    """One step on one card. The blocks that it inherited are numbered first, and then its own."""

    order: list[int]
    #: The bytes that it asked for.
    sizes: list[int]
    #: Which of those it hands on to the next step.
    kept: list[int]

    @property
    def inherited(self) -> int:
        return len(self.order) - 2 * len(self.sizes) + len(self.kept)


class Recorder:
    """Reads each step from PyTorch's history, whose sizes are not rounded. The probe tapes it too."""

    def __init__(self) -> None:
        #: For each card, the addresses of the blocks that the last step handed on.
        self.addresses: list[list[int]] = [[] for _ in range(torch.cuda.device_count())]
        #: Whether the last step gave cached memory back, which a replay would not.
        self.has_emptied_cache = False
        self._retries = self._collectives = 0

    def begin(self, slot: int) -> None:
        self._retries, self._collectives = self._count_retries(), signals.collectives
        torch.cuda.memory._record_memory_history("all", context=None, max_entries=_MAX_EVENTS)
        native.probe_cut_tape(slot)

    def stop(self) -> None:
        native.probe_cut_tape(-1)
        torch.cuda.memory._record_memory_history(None)

    def end(self) -> list[Requests] | None:
        """The step's requests on each card, or None if they could not be replayed."""
        traces = torch.cuda.memory._snapshot()["device_traces"]
        self.stop()
        has_released = any(
            event["action"] in ("segment_free", "segment_unmap") for each in traces for event in each
        )
        self.has_emptied_cache = has_released and self._count_retries() == self._retries
        cards = [self._read(card, trace) for card, trace in enumerate(traces)]
        # Other ranks would wait for the collectives of a step that was skipped.
        is_alone = signals.collectives == self._collectives
        return None if None in cards or not is_alone else [each for each in cards if each is not None]

    def _read(self, card: int, trace: list[dict[str, Any]]) -> Requests | None:
        inherited = len(self.addresses[card])
        live = {address: number for number, address in enumerate(self.addresses[card])}
        order: list[int] = []
        sizes: list[int] = []
        is_simple, uncompleted = True, 0
        for event in trace:
            action = event["action"]
            if action == "alloc":
                # A block that another stream has used is only free once that stream has caught up.
                is_simple &= not event["stream"] and not uncompleted
                live[event["addr"]] = inherited + len(sizes)
                order.append(ALLOCATE)
                sizes.append(event["size"])
            elif action == "free_requested":
                uncompleted += 1
                is_simple &= event["addr"] in live
                order.append(live.pop(event["addr"], ALLOCATE))
            elif action == "free_completed":
                uncompleted -= 1
        kept = {address: number - inherited for address, number in live.items() if number >= inherited}
        self.addresses[card] = list(kept)
        return Requests(order, sizes, list(kept.values())) if is_simple and len(kept) == len(live) else None

    def _count_retries(self) -> int:
        return sum(_C._cuda_memoryStats(card)["num_alloc_retries"] for card in range(len(self.addresses)))


class Script:
    """The requests of a step on one card, to be made again with each size grown along its slope."""

    def __init__(self, card: int, slot: int, requests: Requests, slopes: list[int]) -> None:
        self._card, self._slot, self._kept = card, slot, requests.kept
        self._blocks = requests.inherited + len(requests.sizes)
        is_left_out = _left_out(card, requests, slopes)
        self._is_left_out = bytes(is_left_out)
        #: A block's number, and its size and slope. A size of 0 frees it.
        self._events: list[tuple[int, int, int]] = []
        inherited, new = len(requests.kept), iter(range(len(requests.sizes)))
        for event in requests.order:
            if event != ALLOCATE:
                if event < inherited or not is_left_out[event - inherited]:
                    self._events.append((event, 0, 0))
            elif not is_left_out[index := next(new)]:
                self._events.append((inherited + index, requests.sizes[index], slopes[index]))

    def replay(
        self, times: int, inherited: Sequence[Block], storages: Sequence[torch.UntypedStorage]
    ) -> list[Block]:
        """Make the requests, and return the blocks that are kept. Any empty `storages` get those blocks."""
        if not self._events:
            return []
        if not native.probe_play_tape(self._slot, self._card, self._is_left_out, len(self._is_left_out)):
            raise AssertionError("the probe has taped other allocations than PyTorch's history has")
        allocate = _C._cuda_cudaCachingAllocator_raw_alloc
        free = _C._cuda_cudaCachingAllocator_raw_delete
        blocks: list[Any] = [*inherited, *[None] * (self._blocks - len(inherited))]
        kept = [len(inherited) + index for index in self._kept]
        for number, storage in zip(kept, storages, strict=False):
            blocks[number] = storage
        with torch.cuda.device(self._card):
            for number, size, slope in self._events:
                block = blocks[number]
                if block is None:
                    blocks[number] = allocate(size + slope * times, 0)
                elif type(block) is int:
                    free(block)
                else:
                    block.resize_(size + slope * times)
        return [blocks[number] for number in kept]


#: One of the program's storages, or the address of a block that only the replay holds.
Block = torch.UntypedStorage | int


def _left_out(card: int, requests: Requests, slopes: list[int]) -> list[bool]:
    """Which blocks to leave to the probe, which counts them many times faster than the allocator serves them.

    Most blocks are small temporaries of a constant size. They have no bearing on the pool of large blocks,
    and real steps make the segments that they need. They do decide where the small blocks that are kept lie.
    """
    small = sum(requests.sizes[index] for index in requests.kept if requests.sizes[index] <= _SMALL)
    if small + 2 * _SMALL > _NEGLIGIBLE * torch.cuda.memory_reserved(card):
        return [False] * len(slopes)
    is_left_out = [size <= _SMALL and not slope for size, slope in zip(requests.sizes, slopes, strict=True)]
    for index in requests.kept:
        is_left_out[index] = False
    return is_left_out
