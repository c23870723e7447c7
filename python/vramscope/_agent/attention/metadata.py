"""What `importlib.metadata` says of the stubs."""

from __future__ import annotations

import importlib.metadata
import re
from pathlib import Path
from typing import Any

#: The name and the release whose source each stub follows.
RELEASES = {2: ("flash_attn", "2.8.3"), 3: ("flash_attn_3", "3.0.0b1")}


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, version: int, package: str) -> None:
        name, release = RELEASES[version]
        self._files = {"METADATA": f"Name: {name}\nVersion: {release}\n", "top_level.txt": package}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


def distributions(packages: dict[int, str], name: str | None) -> list[_Distribution]:
    """The distributions of these versions' packages: those that have this name, or all if it is None."""
    wanted = name and re.sub(r"[-_.]+", "_", name).lower()
    return [_Distribution(each, packages[each]) for each in packages if wanted in (None, RELEASES[each][0])]
