"""What a generation carries from one step to the next: tensors such as its cache, and counters."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor
from transformers import PretrainedConfig

from ..values.computing import memory

#: Describes a state by numbers, each of which may grow from step to step.
Numbers = dict[Hashable, tuple[int, ...]]

_INTEGERS = (torch.bool, torch.int32, torch.int64)


class State:
    """It holds the program's tensors, so it must be dropped before the program goes on."""

    def __init__(self, addresses: list[list[int]], arguments: dict[str, Any]) -> None:
        """`addresses` are those of the blocks that were handed on, by card. `arguments` are the model's."""
        places = {
            (card, address): (card, number)
            for card, on_card in enumerate(addresses)
            for number, address in enumerate(on_card)
        }
        storages, views = {}, []
        # Many are only local variables of `generate`. Older objects are frozen, and so not listed.
        for tensor in gc.get_objects():
            if type(tensor) is Tensor and tensor.is_cuda and memory.is_dense(tensor):
                storage = tensor.untyped_storage()
                if place := places.get((tensor.device.index, storage.data_ptr())):
                    storages[place] = storage
                    views.append(((*place, str(tensor.dtype), tensor.dim()), _describe(tensor), tensor))

        #: Whether every block is a tensor's, and so can be moved.
        self.is_whole = len(storages) == len(places) and all(each.resizable() for each in storages.values())
        #: By card, in the order of `addresses`.
        self.storages = [
            [storages[place] for place in sorted(storages) if place[0] == card]
            for card in range(len(addresses))
        ]
        self.numbers: Numbers = {}
        self._tensors: dict[Hashable, Tensor] = {}
        alike: Counter[Hashable] = Counter()
        for kind, numbers, tensor in sorted(views, key=lambda view: view[:2]):
            alike[kind] += 1
            self._tensors[kind, alike[kind]], self.numbers[kind, alike[kind]] = tensor, numbers
        self._counters = {path: (holder, key) for path, holder, key in _counters(arguments, (), set())}
        self.numbers |= {path: (holder[key],) for path, (holder, key) in self._counters.items()}
        self._values: dict[Hashable, numpy.ndarray[Any, Any]] = {}

    def length(self, before: Numbers) -> int | None:
        """The tokens in a sequence: the longest dimension that has grown by one since the step before."""
        lengths = [
            size
            for key, tensor in self._tensors.items()
            for size, was in zip(tensor.shape, before[key], strict=False)
            if size == was + 1
        ]
        return max(lengths, default=None)

    def save_values(self) -> None:
        """Keep the tokens, masks and positions, whose blocks are about to be freed."""
        for key, tensor in self._tensors.items():
            if _trust(tensor) != memory.UNKNOWN:
                self._values[key] = memory.view(tensor).numpy().astype(numpy.int64)

    def move_to(self, numbers: Numbers) -> None:
        """Become a later state. The storages have their new blocks already."""
        for path, (holder, key) in self._counters.items():
            (holder[key],) = numbers[path]
        for name, tensor in self._tensors.items():
            rank = tensor.dim()
            *layout, offset, trust, last = numbers[name]
            tensor.set_(tensor.untyped_storage(), offset, layout[:rank], layout[rank:])
            if name in self._values:
                rise = last - self.numbers[name][-1]
                values = _continued(self._values[name], tensor.shape, rise)
                memory.write(tensor, torch.from_numpy(values), trust)


def _trust(tensor: Tensor) -> int:
    """How far a tensor's values are known. Floats are left unknown, which is always safe."""
    return memory.level(tensor) if tensor.dtype in _INTEGERS and tensor.numel() else memory.UNKNOWN


def _describe(tensor: Tensor) -> tuple[int, ...]:
    """Its shape, strides and offset, how far its values are trusted, and the last if they are known."""
    trust = _trust(tensor)
    last = int(memory.view(tensor).numpy().flat[-1]) if trust == memory.KNOWN else 0
    return (*tensor.shape, *tensor.stride(), int(tensor.storage_offset()), trust, last)


def _continued(values: numpy.ndarray[Any, Any], shape: torch.Size, rise: int) -> numpy.ndarray[Any, Any]:
    """Extend values to a later shape: positions go on counting, and a last token or column is repeated."""
    growth = [size - was for size, was in zip(shape, values.shape, strict=True)]
    if not any(growth):
        return numpy.asarray(values + rise)
    longer = numpy.pad(values, [(0, more) for more in growth], mode="edge")
    axis = growth.index(max(growth))
    numpy.moveaxis(longer, axis, -1)[..., -growth[axis] :] += (
        rise * numpy.arange(1, growth[axis] + 1) // growth[axis]
    )
    return longer


def _counters(value: object, path: tuple[object, ...], seen: set[int]) -> Iterator[tuple[Hashable, Any, Any]]:
    """The integers within `value`, such as a cache's count of tokens: each one's path, holder and key."""
    if id(value) in seen or isinstance(value, Tensor | torch.nn.Module | PretrainedConfig | type):
        return
    seen.add(id(value))
    holder = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    for key, each in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if type(each) is not int:
            yield from _counters(each, (*path, key), seen)
        elif not isinstance(holder, tuple):
            yield (*path, key), holder, key
