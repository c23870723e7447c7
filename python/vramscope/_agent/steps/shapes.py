"""How large a batch is, whatever it is made of."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

#: How far into containers and objects to look.
MAX_DEPTH = 6
_INTEGERS = (torch.bool, torch.int32, torch.int64)

Shape = tuple[int, ...]


class _Leaf(NamedTuple):
    """A tensor, an array, an image, a text or a list of numbers."""

    shape: Shape
    is_on_gpu: bool = False


@dataclass(frozen=True)
class Size:
    #: The figures that memory may grow with, most important first. Each may have another largest batch.
    measures: dict[str, int]
    #: The shape of its largest field.
    shape: Shape
    is_on_gpu: bool

    @classmethod
    def of(cls, batch: object) -> Size:
        fields: dict[str, list[Shape]] = {}
        filled: dict[str, int] = {}
        is_on_gpu = False
        for name, field in _fields(batch):
            leaves = list(_leaves(field, MAX_DEPTH))
            is_on_gpu |= any(leaf.is_on_gpu for leaf in leaves)
            if leaves:
                fields[name] = [leaf.shape for leaf in leaves]
            if isinstance(field, torch.Tensor) and _may_give_lengths(field):
                # The longest of some lengths, or how much of a mask or of some tokens is not padding.
                filled[f"filled {name}"] = int(field.max() if field.ndim == 1 else field.count_nonzero())
        padded = {name: _padded(shapes) for name, shapes in fields.items()}
        measures = {
            "padded": sum(map(math.prod, padded.values())),
            # Attention takes the square of the length.
            "squared": sum(math.prod(shape) * max(shape[1:], default=1) for shape in padded.values()),
            "packed": sum(math.prod(shape) for shapes in fields.values() for shape in shapes),
            **{f"field {name}": math.prod(shape) for name, shape in padded.items()},
            **filled,
        }
        return cls(measures, max(padded.values(), key=math.prod, default=()), is_on_gpu)

    def exceeds(self, other: Size | None, measure: str) -> bool:
        return self.measures.get(measure, 0) > (other.measures.get(measure, 0) if other else 0)

    def differs_from(self, first: Size) -> bool:
        """Whether batches vary. A short last batch does not count, nor does a slightly longer file name."""
        return self.shape[1:] != first.shape[1:] or self.measures["packed"] > first.measures["packed"] * 1.01

    def __str__(self) -> str:
        return " \N{MULTIPLICATION SIGN} ".join(map(str, self.shape))


def _may_give_lengths(field: torch.Tensor) -> bool:
    """Whether it could be lengths, a mask or padded tokens, by which a program trims its batch."""
    is_plain = field.is_cpu and field.layout is torch.strided and not field.is_nested
    return is_plain and field.dtype in _INTEGERS and field.ndim in (1, 2) and field.numel() > 0


def _fields(batch: object) -> list[tuple[str, object]]:
    """The parts of a batch. A short sequence is `(inputs, labels)`, and a longer one is a list of samples."""
    if isinstance(batch, Mapping):
        return [(str(name), field) for name, field in batch.items()]
    if isinstance(batch, list | tuple) and len(batch) <= 3 and not any(isinstance(x, str) for x in batch):
        return [(str(index), field) for index, field in enumerate(batch)]
    return [("", batch)]


def _leaves(value: Any, depth: int) -> Iterator[_Leaf]:
    # Attributes are looked up on the type, since a `__getattr__` may invent or compute them.
    if getattr(type(value), "is_nested", False) and value.is_nested:
        yield from _leaves(value.unbind(), depth)
    elif hasattr(type(value), "shape") and isinstance(value.shape, tuple):
        yield _Leaf(tuple(value.shape), getattr(value, "is_cuda", False) is True)
    elif isinstance(value, str | bytes):
        yield _Leaf((len(value),))
    elif hasattr(type(value), "getbands"):
        # It is one of PIL's images.
        yield _Leaf(value.size)
    elif isinstance(value, list | tuple) and value and isinstance(value[0], int | float):
        yield _Leaf((len(value),))
    elif depth:
        for inner in _contents(value):
            yield from _leaves(inner, depth - 1)


def _contents(value: object) -> Iterable[object]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return list(getattr(value, "__dict__", {}).values())


def _padded(shapes: list[Shape]) -> Shape:
    """The shape that these would have if they were padded and stacked."""
    largest = max(shapes, key=math.prod)
    if len(shapes) == 1:
        return largest
    same_rank = [each for each in shapes if len(each) == len(largest)]
    return len(shapes), *map(max, zip(*same_rank, strict=True))
