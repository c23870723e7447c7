"""The run's scratch folder, which any guard lets the program write to."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .._protocol import variables

SCRATCH = Path(os.environ[variables.SCRATCH])


@contextlib.contextmanager
def written_whole(target: Path) -> Iterator[Path]:
    """A hidden path to write, which then takes the place of `target`. No other process sees it half done."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{os.urandom(16).hex()}")
    yield draft
    draft.replace(target)


def takes_files(folder: Path) -> bool:
    """Whether a folder can be made and written to. Landlock refuses what `os.access` allows."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
