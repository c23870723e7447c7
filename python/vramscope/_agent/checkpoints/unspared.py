"""`run --no-weights`: the files that it cannot make sparse, and the runs that it does not help.

A large file on the Hub that has no header to fetch is left out, as it is usually a second copy of the
weights. A short note takes its place. No format's reader accepts that, and Python refuses to open it.
"""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import Any

from ..._protocol import facts, variables
from .. import probe
from ..hooks import Call

#: Formats whose shapes cannot be had without the whole file.
OPAQUE = (
    *(".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack"),
    *(".ot", ".tflite", ".onnx", ".onnx_data", ".onnx.data"),
)
#: Anything smaller is fetched whole, whatever it is, and is not worth a caveat.
SMALL = 16 << 20

_NOTE = b"vramscope run --no-weights did not fetch this file. Drop the flag to read it.\n"
_REFUSAL = "--no-weights did not fetch {}, which is no safetensors file. Load those instead, or drop the flag"
_has_left_out = _has_read_whole = False


def leave_out(target: Path) -> None:
    global _has_left_out
    target.write_bytes(_NOTE)
    os.utime(target, (0, 0))
    if not _has_left_out:
        _has_left_out = True
        sys.addaudithook(_on_event)


def is_left_out(file: str | os.PathLike[str]) -> bool:
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return False
    return (status.st_size, status.st_mtime) == (len(_NOTE), 0)


def hint_for(message: str) -> str | None:
    """What lies behind an error of native code, which opens a file unseen, if the error names the file."""
    files = [word for word in re.findall(r"[\w./-]*\w", message) if is_left_out(word)]
    return _REFUSAL.format(os.path.basename(files[0])) if files and "--no-weights" not in message else None


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and not isinstance(arguments[0], int):
        _refuse_left_out(os.fsdecode(arguments[0]))


def _refuse_left_out(file: str) -> None:
    if file.endswith(OPAQUE) and is_left_out(file):
        raise RuntimeError(_REFUSAL.format(os.path.basename(file)) + ".")


def load(call: Call) -> Any:
    """`torch.load`, in any process of the run."""
    global _has_read_whole
    source = call["f"]
    file = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    if isinstance(file, str | os.PathLike) and os.path.isfile(file):
        _refuse_left_out(os.fsdecode(file))
        if not (_has_read_whole or call["mmap"]) and os.path.getsize(file) > SMALL:
            _has_read_whole = True
            note_checkpoint()
            fact = facts.weights_not_spared(file=os.path.basename(file))
            # The probe must not start before CUDA does.
            sys.modules["torch"].cuda._lazy_call(lambda: probe.report(fact))
    return call()


def note_checkpoint() -> None:
    """Tell the run's other processes that a checkpoint was spared, or has a caveat of its own."""
    _marker().touch()


def report_if_unused() -> None:
    if variables.NO_WEIGHTS in os.environ and not _marker().exists():
        probe.report(facts.weights_not_spared(file=None))


def _marker() -> Path:
    return Path(os.environ[variables.SCRATCH], "met-checkpoint")
