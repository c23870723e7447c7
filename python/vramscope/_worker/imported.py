"""Notices that what this interpreter has imported is no longer what is installed."""

from __future__ import annotations

import os
import sys


class Imported:
    def __init__(self) -> None:
        # Installing or removing a package changes its folder on the path.
        files = [_file_of(module) for module in list(sys.modules.values())]
        self._times = {path: _changed_at(path) for path in (*sys.path, *files) if isinstance(path, str)}

    def has_changed(self) -> bool:
        return any(_changed_at(path) != time for path, time in self._times.items())


def _file_of(module: object) -> object:
    """A lazy module would import something if it were asked for an attribute."""
    try:
        return object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None


def _changed_at(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None
