"""The entries of the compile cache. Each is a ZIP file, whose checksums reveal any damage.

A run only reads the cache. It leaves its own entries in an outbox, which `launch` takes in when the run ends.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import platform
import sys
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from ..._protocol import files, variables
from ..scratch import SCRATCH, written_whole

_OUTBOX = SCRATCH / files.COMPILED_FOLDER
#: What reading a missing or damaged ZIP file can raise.
_UNREADABLE = (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error)


def restore(key: str, folder: Path) -> list[Path]:
    """Put an entry's files in a folder, and list them. There are none if there is no such entry."""
    name = _file_name(key)
    # Other ranks, and other cells of `fit`, may have just made it.
    contents = _read(_OUTBOX / name)
    if not contents and variables.COMPILE_CACHE in os.environ:
        contents = _read(Path(os.environ[variables.COMPILE_CACHE], name))
        if contents:
            _OUTBOX.mkdir(exist_ok=True)
            (_OUTBOX / name).touch()
    for file, data in contents.items():
        with written_whole(folder / file) as path:
            path.write_bytes(data)
    return [folder / file for file in contents]


def keep(key: str, paths: Iterable[Path]) -> None:
    """Make an entry of these files. If there is no room for it, a later run compiles again."""
    with (
        contextlib.suppress(OSError),
        written_whole(_OUTBOX / _file_name(key)) as entry,
        zipfile.ZipFile(entry, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for path in paths:
            archive.write(path, path.name)


def _file_name(key: str) -> str:
    """A hash of the key and the setup. Each installation of vramscope has a folder of its own."""
    versions = [getattr(sys.modules.get(name), "__version__", None) for name in ("torch", "triton")]
    system = sys.version, platform.machine(), os.confstr("CS_GNU_LIBC_VERSION")
    # Inductor folds constants on the card, so a graph depends on whether they have values.
    run = os.environ[variables.CARD], os.environ.get(variables.VALUES)
    return hashlib.sha256(repr((key, run, versions, system)).encode()).hexdigest()


def _read(entry: Path) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(entry) as archive:
            return {os.path.basename(name): archive.read(name) for name in archive.namelist()}
    except _UNREADABLE:
        return {}
