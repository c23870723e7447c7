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
        self.finding: dict[str, list[Callable[[ModuleSpec], None]]] = {}
        #: Those of the modules that are being looked for, and those whose code is running.
        self.searching: set[str] = set()
        self.running: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if (name not in self.waiting and name not in self.finding) or name in self.searching:
            return None
        self.searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching.discard(name)
        # The name stays in `finding`, since this may be a mere `find_spec` and not yet the import.
        while spec is not None and self.finding.get(name):
            self.finding[name].pop(0)(spec)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_tell(module: ModuleType) -> None:
            # One loader may serve many modules.
            loaded = module.__name__
            self.running.add(loaded)
            try:
                call_original(execute, module)
            except BaseException as error:
                hide_own_frames(error)
                raise
            finally:
                self.running.discard(loaded)
            for then in self.waiting.pop(loaded, ()):
                then(module)

        spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec


_watcher = _Watcher()


def when_imported(name: str, then: Callable[[ModuleType], None]) -> None:
    """Call `then` once a module's code has run."""
    if name in sys.modules and name not in _watcher.running:
        then(sys.modules[name])
        return
    _watcher.waiting.setdefault(name, []).append(then)
    _go_first()


def when_found(name: str, then: Callable[[ModuleSpec], None]) -> None:
    """Call `then` before a package is first imported, as soon as its files are known."""
    if spec := getattr(sys.modules.get(name), "__spec__", None):
        then(spec)
        return
    _watcher.finding.setdefault(name, []).append(then)
    _go_first()


def _go_first() -> None:
    """The program may have put a finder of its own in front."""
    sys.meta_path[:] = [_watcher, *(finder for finder in sys.meta_path if finder is not _watcher)]
