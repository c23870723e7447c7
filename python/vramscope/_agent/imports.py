"""Waits for the program to import a module, so that the agent never imports one that it would not."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from .tracebacks import call_original, hide_own_frames


class _Watcher:
    """One finder for all the modules, since Python asks every finder about every import."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}
        self.searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in self.waiting or name in self.searching:
            return None
        self.searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching.discard(name)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_tell(module: ModuleType) -> None:
            try:
                call_original(execute, module)
            except BaseException as error:
                hide_own_frames(error)
                raise
            if module.__name__ == name:
                for then in self.waiting.pop(name, ()):
                    then(module)

        spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec


_watcher = _Watcher()


def when_imported(name: str, then: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        then(sys.modules[name])
        return
    _watcher.waiting.setdefault(name, []).append(then)
    # The program may have put a finder of its own in front.
    sys.meta_path[:] = [_watcher, *(finder for finder in sys.meta_path if finder is not _watcher)]
