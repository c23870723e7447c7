"""These tests run on the virtual GPU, inside `vramscope run --gpu h100 --count 2`."""

import json
import os
from pathlib import Path

import pytest
import torch


@pytest.fixture
def flagged():
    """Returns the kinds of the caveats that were recorded since it was last called."""
    torch.cuda.init()
    (journal,) = Path(os.environ["VRAMSCOPE_RECORD"]).glob(f"*-{os.getpid()}.journal")
    with journal.open() as lines:
        lines.read()
        yield lambda: {entry["kind"] for entry in map(json.loads, lines) if entry["event"] == "caveat"}
