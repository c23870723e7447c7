"""Counts optimizer steps, and ends the program when `--steps` has had enough."""

from __future__ import annotations

import itertools
import os
import sys
import threading

from . import probe

_LIMIT = int(os.environ.get("VRAMSCOPE_STEPS", "0"))
_taken = itertools.count(1)


def count(recording: bool) -> None:
    taken = next(_taken)
    if recording:
        probe.count_step()
    if not _LIMIT or taken < _LIMIT:
        return
    probe.tell("stopped")
    if taken == _LIMIT and threading.current_thread() is threading.main_thread():
        raise SystemExit(0)
    # The program has caught that exit, or it would have ended only this thread.
    sys.stdout.flush()
    os._exit(0)
