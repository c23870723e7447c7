"""A store for a rank that runs alone. Every other rank is taken to have written what this one wrote."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch.distributed


class Mirror(torch.distributed.Store):
    """Symmetric memory's keys end in their rank, and its peers are then this process itself."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else value

    def get(self, key: str) -> bytes:
        return self._values[key if key in self._values else key.rstrip("0123456789") + "0"]

    def add(self, key: str, value: int) -> int:
        total = int(self._values.get(key, 0)) + value
        self.set(key, str(total))
        return total

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def wait(self, *_: Any) -> None:
        pass

    def clone(self) -> Mirror:
        return self


#: Only C++ holds a store, which does not keep its Python half alive.
_STORE = Mirror()


def create(_original: object) -> Callable[..., Mirror]:
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    return lambda *_, **__: _STORE
