"""What each library needs, in a file or a package that has its name and a table of `PATCHES`.

A table is read just before its library is imported, so it must not import that library itself. The
experiment trackers that need only a few rows share the table in `trackers`.
"""

from __future__ import annotations

import importlib
import os

from .. import hooks, trackers
from ..imports import when_found

_WITH_A_FILE = {name.removesuffix(".py") for name in os.listdir(__path__[0]) if name[0].isalpha()}
LIBRARIES = sorted({*_WITH_A_FILE, *trackers.NAMES})


def patches_of(library: str) -> list[hooks.Patch]:
    if library in _WITH_A_FILE:
        return list(importlib.import_module(f".{library}", __name__).PATCHES)
    return [patch for patch in trackers.PATCHES if patch.library == library]


def install() -> None:
    for library in LIBRARIES:
        when_found(library, lambda found: hooks.install(patches_of(found.name)))
