"""A store for a rank that runs alone. Every other rank is taken to have written what this one wrote."""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import Any

from torch.distributed import Store  # type: ignore[attr-defined]


class Mirror(Store):  # type: ignore[misc]
    """Symmetric memory's keys end in their rank, and its peers are then this process itself."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else value

    def get(self, key: str) -> bytes:
        if key in self._values:
            return self._values[key]
        stem = key.rstrip("0123456789")
        own, rank = self._values[stem + "0"], int(key.removeprefix(stem))
        # A rank introduces itself with its card first and its host last. Multicast needs different cards.
        is_introduction = own.startswith(bytes(4)) and socket.gethostname().encode() in own
        return rank.to_bytes(4, "little") + own[4:] if is_introduction else own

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
    return lambda *_, **__: _STORE
