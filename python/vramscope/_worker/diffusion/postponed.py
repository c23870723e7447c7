"""Lets a library import a package whose code is to run only when the package is first used."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any


def postpone(package: str) -> None:
    """Run a package's code on first use. For importlib's `LazyLoader`, a second `import` counts as a use."""
    spec = None if package in sys.modules else importlib.util.find_spec(package)
    if spec is None:
        return
    module = sys.modules[package] = importlib.util.module_from_spec(spec)

    def on_first_use(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        finish(package)
        return getattr(module, name)

    vars(module).update(__getattr__=on_first_use, __postponed__=spec.loader)


def finish(package: str) -> None:
    """Run the package's code, if that is still to be done. It has to be before any submodule is imported."""
    module = importlib.import_module(package)
    if loader := vars(module).pop("__postponed__", None):
        del vars(module)["__getattr__"]
        loader.exec_module(module)
