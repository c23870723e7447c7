"""How large a batch is, whatever it is made of."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

#: How far into containers and objects to look.
DEPTH = 6

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Size:
    #: The figures that memory may follow, most telling first. No one batch need lead in all.
    measures: dict[str, int]
    #: That of its largest part.
    shape: Shape
    is_on_gpu: bool

    @classmethod
    def of(cls, batch: object) -> Size:
        fields: dict[str, list[Shape]] = {}
        is_on_gpu = False
        for name, field in _fields(batch):
            leaves = list(_leaves(field, DEPTH))
            is_on_gpu |= any(on_gpu for _, on_gpu in leaves)
            if leaves:
                fields[name] = [shape for shape, _ in leaves]
        padded = {name: _padded(shapes) for name, shapes in fields.items()}
        measures = {
            "padded": sum(map(math.prod, padded.values())),
            # Attention takes the square of the length.
            "squared": sum(math.prod(shape) * max(shape[1:], default=1) for shape in padded.values()),
            "packed": sum(math.prod(shape) for shapes in fields.values() for shape in shapes),
            **{f"field {name}": math.prod(shape) for name, shape in padded.items()},
        }
        return cls(measures, max(padded.values(), key=math.prod, default=()), is_on_gpu)

    def exceeds(self, other: Size | None, measure: str) -> bool:
        return self.measures.get(measure, 0) > (other.measures.get(measure, 0) if other else 0)

    def __str__(self) -> str:
        return " \N{MULTIPLICATION SIGN} ".join(map(str, self.shape))


def _fields(batch: object) -> list[tuple[str, object]]:
    if isinstance(batch, Mapping):
        return [(str(name), field) for name, field in batch.items()]
    if isinstance(batch, list | tuple) and len(batch) <= 3 and not any(isinstance(x, str) for x in batch):
        return [(str(index), field) for index, field in enumerate(batch)]
    return [("", batch)]


def _leaves(value: Any, depth: int) -> Iterator[tuple[Shape, bool]]:
    """The shape of each tensor, array, image, text and list of numbers, and whether it is on a GPU."""
    if getattr(type(value), "is_nested", False) and value.is_nested:
        yield from _leaves(value.unbind(), depth)
    elif hasattr(type(value), "shape") and isinstance(value.shape, tuple):
        yield tuple(value.shape), getattr(value, "is_cuda", False) is True
    elif isinstance(value, str | bytes):
        yield (len(value),), False
    elif hasattr(type(value), "getbands"):
        yield value.size, False
    elif isinstance(value, list | tuple) and value and isinstance(value[0], int | float):
        yield (len(value),), False
    elif depth:
        fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for inner in value if isinstance(value, list | tuple) else fields.values():
            yield from _leaves(inner, depth - 1)


def _padded(shapes: list[Shape]) -> Shape:
    """The shape that these would have if they were padded and stacked."""
    largest = max(shapes, key=math.prod)
    if len(shapes) == 1:
        return largest
    return len(shapes), *map(max, zip(*(each for each in shapes if len(each) == len(largest)), strict=True))
