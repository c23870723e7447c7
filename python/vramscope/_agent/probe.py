"""The preloaded probe, which intercepts every allocation and keeps this process's record."""

from __future__ import annotations

import ctypes
import json
import os
import sys
import sysconfig
import types

from .._protocol import codec
from .._protocol.journal import Caveat, CaveatKind, Entry
from .files import PACKAGE_FOLDER


class _Build(ctypes.Structure):
    _fields_ = (("minor", ctypes.c_uint32), ("file_name", ctypes.c_size_t), ("bytecode", ctypes.c_size_t))


# These calls are short and never wait for the GIL, so they keep it.
_library = ctypes.PyDLL(None)
_library.vramscope_probe_tell.restype = _library.vramscope_probe_attach.restype = ctypes.c_bool

label = _library.vramscope_probe_label
label.argtypes = (ctypes.c_size_t, ctypes.c_uint16)
enter = _library.vramscope_probe_enter
mark_loaded = _library.vramscope_probe_mark_loaded
add_mapped = _library.vramscope_probe_add_mapped
add_mapped.argtypes = (ctypes.c_uint64,)
count_step = _library.vramscope_probe_count_step
sum_up = _library.vramscope_probe_sum_up
allocations = _library.vramscope_probe_allocations
allocations.restype = ctypes.c_uint64
cut_tape = _library.vramscope_probe_cut_tape
play_tape = _library.vramscope_probe_play_tape
play_tape.argtypes = (ctypes.c_uint32, ctypes.c_uint16, ctypes.c_char_p, ctypes.c_size_t)
play_tape.restype = ctypes.c_bool


def record(entry: Entry) -> None:
    """Add an entry to this process's journal."""
    if not _library.vramscope_probe_tell(codec.encode(entry)):
        raise ValueError(f"the probe does not understand {entry}")


def caveat(kind: CaveatKind, message: str, decisive: bool = False) -> None:
    """A `decisive` caveat could turn the verdict, so the headline says it."""
    record(Caveat(kind, message, decisive))


def add_source(file: str, first_line: int, traceback: str) -> None:
    """Say that a generated `file`, from `first_line` on, was compiled from the code in `traceback`."""
    _library.vramscope_probe_add_source(os.fsencode(file), first_line, os.fsencode(traceback))


def attach() -> None:
    """Let the probe read this interpreter's stacks, so that it knows which line allocates."""
    torch_folders = getattr(sys.modules.get("torch"), "__path__", ())
    plumbing = [PACKAGE_FOLDER, os.path.dirname(os.__file__), *torch_folders]
    folders = json.dumps([os.path.join(folder, "") for folder in plumbing]).encode()
    build = _describe_build()
    if build is None or not _library.vramscope_probe_attach(ctypes.byref(build), folders):
        caveat("unmeasured", f"Source lines are not known in this build of Python {sys.version.split()[0]}.")


def _describe_build() -> _Build | None:
    unusual = sysconfig.get_config_var("Py_GIL_DISABLED") or hasattr(sys, "gettotalrefcount")
    if sys.implementation.name != "cpython" or unusual:
        return None
    code, size = attach.__code__, types.CodeType.__basicsize__
    words = list((ctypes.c_size_t * (size // 8)).from_address(id(code)))
    return _Build(sys.version_info.minor, words.index(id(code.co_filename)) * 8, size)
