"""Whose code a source file holds."""

from __future__ import annotations

import functools
import os
import sys
from enum import Enum, auto

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
AGENT_FOLDER = os.path.dirname(__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class Owner(Enum):
    USER = auto()
    TORCH = auto()
    #: The standard library, an installed package other than torch, or generated code.
    LIBRARY = auto()
    #: vramscope's agent or worker.
    AGENT = auto()


def owner_of(file: str) -> Owner:
    """`file` is named as in a code object or a module's `__file__`."""
    if file.startswith(PACKAGE_FOLDER):
        return Owner.AGENT
    torch_folders = getattr(sys.modules.get("torch"), "__path__", ())
    if any(file.startswith(folder + os.sep) for folder in torch_folders):
        return Owner.TORCH
    return Owner.USER if not file.startswith(_STANDARD_LIBRARY) and _is_users(file) else Owner.LIBRARY


@functools.cache
def _is_users(file: str) -> bool:
    # It imports ctypes, which most processes of a run do without.
    from . import native

    return bool(native.probe_is_users(os.fsencode(file)))
