"""The lengths of sequence at which a step may differ from those before it."""

from __future__ import annotations

from collections.abc import Iterator

#: FlashAttention splits its work, and sizes its buffers, by the number of tiles of 64, 128 or 256 keys.
TILE = 64
#: Models differ in whether a limit counts the newest token, and some take a step to settle.
_AROUND = 2


class Boundaries:
    def __init__(self, settings: object) -> None:
        # Any number in a config may be such a length: a sliding window, a chunk, or the length past which
        # Phi-3 throws its cache away and reads the whole sequence again.
        self._near_setting = {
            number + offset for number in _integers(settings) for offset in range(-_AROUND, _AROUND + 1)
        }

    def plain_steps(self, length: int) -> int:
        """How many steps there are before the next that has to be run, from one that attends to `length`."""
        steps = 0
        while (length + steps) % TILE > 1 and length + steps not in self._near_setting:
            steps += 1
        return steps

    def is_only_a_new_tile(self, length: int) -> bool:
        return length % TILE == 1 and length not in self._near_setting


def _integers(value: object) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _integers(each)
