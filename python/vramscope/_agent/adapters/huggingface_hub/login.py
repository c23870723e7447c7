"""Notes what a refresh of the Hub's login writes, so that vramscope can save it after the run."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ...._protocol import codec
from ...._protocol.files import LOGIN_FOLDER
from ...._protocol.login import LoginChange
from ...contexts import setting
from ...hooks import Call
from ...scratch import SCRATCH, takes_files, written_whole

#: Only its owner can enter it.
_FOLDER = SCRATCH / LOGIN_FOLDER
#: A login or a logout of the program's own is thrown away like any other write.
_refreshing = ContextVar("refreshing", default=False)
#: The file that each copy stands for.
_originals: dict[Path, Path] = {}


def refresh(call: Call) -> Any:
    _copy_if_read_only()
    with setting(_refreshing, True):
        return call()


def write(call: Call) -> None:
    path = Path(call["path"])
    if _refreshing.get():
        original = _originals.get(path, path.absolute())
        change = LoginChange(str(original), before=path.read_text(encoding="utf-8"), after=call["content"])
        # The Hub's client holds a lock, so the times are in order.
        with written_whole(_FOLDER / f"{time.time_ns():020}.json") as note:
            note.write_bytes(codec.encode(change))
    call()


@functools.cache
def _copy_if_read_only() -> None:
    """Give the client a copy of the login, which all processes share, if Landlock keeps it from writing."""
    from huggingface_hub import constants

    stored = Path(constants.HF_STORED_TOKENS_PATH)
    if not stored.exists() or takes_files(stored.parent):
        return
    for name in ("HF_TOKEN_PATH", "HF_STORED_TOKENS_PATH"):
        original, copy = Path(getattr(constants, name)).absolute(), _FOLDER / name
        partial = copy.with_suffix(f".{os.getpid()}")
        partial.write_bytes(original.read_bytes())
        with contextlib.suppress(FileExistsError):
            os.link(partial, copy)
        _originals[copy] = original
        setattr(constants, name, str(copy))
