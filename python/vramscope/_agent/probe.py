"""The preloaded probe, which intercepts every allocation and keeps this process's record."""

from __future__ import annotations

import ctypes
import json
import os
import sys
import sysconfig
import types

from .._protocol import codec, facts
from .._protocol.journal import Entry, Found, Line
from . import native
from .files import PACKAGE_FOLDER


class _Build(ctypes.Structure):
    _fields_ = (("minor", ctypes.c_uint32), ("file_name", ctypes.c_size_t), ("bytecode", ctypes.c_size_t))


def record(entry: Entry) -> None:
    """Add an entry to this process's journal."""
    if not native.probe_tell(codec.encode(entry)):
        raise ValueError(f"the probe does not understand {entry}")


def report(*found: facts.Fact, at: tuple[str, int] | None = None) -> None:
    """Record facts about a line of a file, or else about the line that is running."""
    for fact in found:
        record(Found(fact, Line(*at) if at else None))


def add_source(file: str, first_line: int, traceback: str) -> None:
    """Say that a generated `file`, from `first_line` on, was compiled from the code in `traceback`."""
    native.probe_add_source(os.fsencode(file), first_line, os.fsencode(traceback))


def attach() -> None:
    """Let the probe read this interpreter's stacks, so that it knows which line allocates."""
    torch_folders = getattr(sys.modules.get("torch"), "__path__", ())
    plumbing = [PACKAGE_FOLDER, os.path.dirname(os.__file__), *torch_folders]
    folders = json.dumps([os.path.join(folder, "") for folder in plumbing]).encode()
    build = _describe_build()
    if build is None or not native.probe_attach(ctypes.byref(build), folders):
        report(facts.no_source_lines(python=sys.version.split()[0]))


def _describe_build() -> _Build | None:
    unusual = sysconfig.get_config_var("Py_GIL_DISABLED") or hasattr(sys, "gettotalrefcount")
    if sys.implementation.name != "cpython" or unusual:
        return None
    code, size = attach.__code__, types.CodeType.__basicsize__
    words = list((ctypes.c_size_t * (size // 8)).from_address(id(code)))
    return _Build(sys.version_info.minor, words.index(id(code.co_filename)) * 8, size)
