"""Keeps Inductor's caches in the scratch folder, wherever the program puts them.

The user's would be filled with stubs and arbitrary choices. And reading them would skip the autotuning that
a rented machine still has to do.
"""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import Any

from ..._protocol import variables
from ..hooks import Call
from ..scratch import SCRATCH


def of_run(name: str) -> Path:
    """A folder that the processes of one run share. Each cell of `fit` is a run of its own."""
    run = hashlib.sha256(os.fsencode(os.environ[variables.RECORD])).hexdigest()[:16]
    folder = SCRATCH / "compilers" / run / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def inductor(_call: Call) -> str:
    # A program that names another folder, as `fresh_cache` does, expects another cache.
    named = os.fsencode(os.environ.get("TORCHINDUCTOR_CACHE_DIR", ""))
    return str(of_run(hashlib.sha256(named).hexdigest()[:16]))


def default(_call: Call) -> str:
    return str(of_run("default"))


def triton(_call: Call) -> str:
    return str(of_run("triton"))


def refuse_remote(call: Call) -> Any:
    return call() if call["local_cache_cls"] else None
