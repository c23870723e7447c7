"""This process's rank, and a locked file that shows the other ranks that it is alive."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
import time
from pathlib import Path

from .._protocol import files, variables

_joined_as: int | None = None
_started = time.time()


def rank() -> int | None:
    return _variable("RANK") if _joined_as is None else _joined_as


def local_rank() -> int | None:
    """`LOCAL_RANK`, or else the rank: `torch.multiprocessing.spawn` sets none, and uses one machine."""
    named = _variable("LOCAL_RANK")
    return rank() if named is None else named


def join() -> None:
    """Take this process's rank, and lock the file that the virtual GPU's collectives look for."""
    global _joined_as
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    _joined_as = c10d.get_rank()
    job = Path(os.environ[variables.RECORD], files.RANKS_FOLDER, str(os.getppid()))
    job.mkdir(parents=True, exist_ok=True)
    for earlier in job.iterdir():
        with contextlib.suppress(FileNotFoundError):
            # It is of an earlier job with the same launcher.
            if earlier.stat().st_mtime < _started:
                earlier.unlink()
    create_locked(job / f"{_joined_as}.{os.getpid()}", str(c10d.get_world_size()))


def create_locked(path: Path, text: str = "") -> int:
    """Make a file that is locked from the start, until this process ends or closes the descriptor."""
    draft = path.parent.with_name(f"draft-{os.getpid()}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600)
    os.write(descriptor, text.encode())
    fcntl.lockf(descriptor, fcntl.LOCK_EX)
    draft.replace(path)
    return descriptor


def _variable(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None


def _restart_clock() -> None:
    global _started
    _started = time.time()


os.register_at_fork(after_in_child=_restart_clock)
