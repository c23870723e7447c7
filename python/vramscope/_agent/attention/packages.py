"""Finds the stubs of flash-attn when no other finder has the package. Every process imports this file."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ..._protocol import variables
from ..files import Owner, owner_of

#: The top-level module of each version.
NAMES = {2: "flash_attn", 3: "flash_attn_interface"}
_VERSIONS = {name: version for version, name in NAMES.items()} | {"flash_attn_3": 3}
#: For each module, the file in `stubs` that has its contents, if it has any.
_STUBS = {
    "flash_attn": "flash2",
    "flash_attn.flash_attn_interface": "flash2",
    "flash_attn.bert_padding": "padding",
    "flash_attn.layers": None,
    "flash_attn.layers.rotary": "rotary",
    "flash_attn.ops": None,
    "flash_attn.ops.triton": None,
    "flash_attn.ops.triton.cross_entropy": "loss",
    "flash_attn_interface": "flash3",
    "flash_attn_3": None,
    "flash_attn_3.flash_attn_interface": "flash3",
}
_SETTINGS = {"": (), "off": (), "2": (2,), "3": (3,), "2,3": (2, 3)}

#: The versions that count as installed. The real machine has any that the program cannot do without.
provided: set[int] = set()
#: The versions that a library failed to import, and went on without.
_missed: set[int] = set()


def install() -> None:
    setting = os.environ.get(variables.FLASH_ATTN, "")
    if setting not in _SETTINGS:
        print(
            f"vramscope: {variables.FLASH_ATTN} is {setting!r}. Set it to 2, 3, 2,3 or off.", file=sys.stderr
        )
        os._exit(2)
    if setting != "off":
        provided.update(version for version in _SETTINGS[setting] if is_absent(version))
        sys.meta_path.append(_FINDER)


def is_absent(version: int) -> bool:
    """Whether the real package is not installed."""
    others = (finder for finder in sys.meta_path if finder is not _FINDER and hasattr(finder, "find_spec"))
    return not any(finder.find_spec(NAMES[version], None) for finder in others)


def require(version: int) -> None:
    """Import the stub for a program that is about to fail for want of this version."""
    if _FINDER in sys.meta_path and version not in provided and is_absent(version):
        provided.add(version)
        importlib.import_module(NAMES[version])


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        version = _VERSIONS.get(name.partition(".")[0])
        if version is None:
            return None
        from . import fallbacks, reports

        if name in _VERSIONS and version not in provided:
            if not fallbacks.is_importing() or fallbacks.would_survive():
                # Many libraries look for the package as they are imported, so they get no caveat.
                if owner_of(fallbacks.asker()) is Owner.USER:
                    reports.went_without(version)
                elif fallbacks.is_importing() and not fallbacks.is_torch_or_transformers():
                    _missed.add(version)
                return None
            provided.add(version)
        if version not in provided:
            return None
        if name in _STUBS:
            return ModuleSpec(name, self, origin="vramscope's stub", is_package=True)  # type: ignore[arg-type]
        if fallbacks.is_importing():
            raise ModuleNotFoundError(f"vramscope's stub of flash-attn has no module {name}", name=name)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        from . import metadata, reloading, reports, stubs

        if file := _STUBS[module.__name__]:
            stubs.fill(module, file)
        if version := _VERSIONS.get(module.__name__):
            reports.name_stub(version)
            if version in _missed:
                # The real machine has it after all, so there that library takes another path.
                reports.went_without(version)
            reloading.update_transformers(NAMES[version], metadata.RELEASES[version][0])

    def find_distributions(self, context: Any) -> list[Any]:
        """Libraries take a package's version from `importlib.metadata`, which calls this."""
        if not provided:
            return []
        from . import metadata

        return metadata.distributions({version: NAMES[version] for version in provided}, context.name)


_FINDER = _Finder()
