from __future__ import annotations

from .._devices import resolve
from .._peaks import Stretch
from .._usage import usage


class Figures:
    """Gives the figures that the callbacks log. Each reading's peaks are those since the one before."""

    def __init__(self) -> None:
        self._stretch = Stretch()

    def read(self) -> dict[str, int]:
        stretch, self._stretch = self._stretch, Stretch()
        stretch.close()
        now, (allocated, reserved) = usage(), stretch.peaks_of(resolve(None))
        figures = {
            "allocated": now.allocated,
            "cache": now.cache,
            "misc": now.misc,
            "peak_allocated": allocated,
            "peak_reserved": reserved,
        }
        return {f"memory/{name}": size for name, size in figures.items() if size is not None}
