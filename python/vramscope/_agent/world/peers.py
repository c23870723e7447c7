"""Starts the other ranks that this one turns out to need, and tells whether they are still running.

A rank that has been started has a file, which it keeps locked for as long as it can still send.
"""

from __future__ import annotations

import atexit
import fcntl
import multiprocessing
import os
from pathlib import Path
from subprocess import Popen

from ..._protocol import facts, files, variables
from .. import probe, ranks
from . import launchers

#: Each is a whole process, with its own copy of torch.
MOST_RANKS = 8


class Peers:
    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.folder = Path(os.environ[variables.RECORD], files.WORLD_FOLDER, launchers.job)
        (self.folder / "started").mkdir(parents=True, exist_ok=True)
        self._claim(rank)
        self._children: list[Popen[bytes]] = []
        self._lock = ranks.create_locked(self.folder / f"alive-{rank}")
        atexit.register(self._leave, os.getpid())

    def is_started(self, rank: int) -> bool:
        return (self.folder / "started" / str(rank)).exists()

    def start(self, rank: int) -> bool:
        """Have that rank run too. Says whether it does."""
        if self.is_started(rank):
            return True
        if len(os.listdir(self.folder / "started")) >= MOST_RANKS:
            probe.report(facts.too_many_ranks(most=MOST_RANKS))
            return False
        # A program that starts its own ranks with multiprocessing has started that one too.
        if self._claim(rank) and multiprocessing.parent_process() is None:
            self._children.append(launchers.start_as(rank))
        return True

    def has_ended(self, rank: int, should_have_joined: bool) -> bool:
        try:
            with (self.folder / f"alive-{rank}").open("rb") as file:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return should_have_joined
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _claim(self, rank: int) -> bool:
        try:
            (self.folder / "started" / str(rank)).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _leave(self, owner: int) -> None:
        """Wait for the ranks that this one started, since a launcher would kill them once it has ended."""
        if os.getpid() == owner:
            os.close(self._lock)
            for child in self._children:
                child.wait()
