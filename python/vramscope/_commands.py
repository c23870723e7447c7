"""`vramscope fit`, as a function."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable
from typing import Literal

from . import _answerer
from ._report import Report

_BAD_INPUT = 2


def fit(
    model: str | os.PathLike[str],
    gpu: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None = None,
    *,
    mode: Literal["forward", "forward-grad", "generate", "train"] | None = None,
    batch: int | Iterable[int] | None = None,
    length: int | str | Iterable[int | str] | None = None,
    max: Literal["batch", "length", "size", "frames", "audio-seconds"] | None = None,  # noqa: A002
    python: str | os.PathLike[str] | None = None,
    **flags: object,
) -> Report:
    """Will this model fit? It returns the report that `vramscope fit` gives, also when the answer is no.

    Any other flag is a keyword with `_` for `-`: `lora=16`, `checkpointing=True`, `no_suggestions=True`.
    The work runs in a process of its own, so it does not matter what this one has imported or allocated.
    That process stays until this one ends, so only the first call waits for imports.

    Raises `ValueError` for bad input, and `RuntimeError` if the interpreter cannot do the job.
    """
    given = {"gpu": gpu, "mode": mode, "batch": batch, "length": length, "max": max, **flags}
    given |= {"python": python or sys.executable, "json": "-"}
    words = [_flag(name, value) for name, value in given.items() if value is not None and value is not False]
    # The words of a command cannot hold a NUL, which separates them here.
    command = [os.fsencode(word) for word in ("vramscope", "fit", *words, "--", model)]
    if any(b"\0" in word for word in command):
        raise ValueError("an argument holds a NUL character")
    output, printed, status = _answerer.ask(command, is_fresh=bool(flags.get("verbose")))
    log, _, error = ("\n" + printed.decode(errors="replace")).partition("\nerror: ")
    if flags.get("verbose"):
        print(log.strip(), file=sys.stderr)
    if output:
        return Report(json.loads(output))
    message = (error or log).partition("\n\n")[0].strip()
    raise (ValueError if status == _BAD_INPUT else RuntimeError)(message)


def _flag(name: str, value: object) -> str:
    flag = "--" + name.replace("_", "-")
    if value is True:
        return flag
    if isinstance(value, Iterable) and not isinstance(value, str):
        value = ",".join(map(str, value))
    return f"{flag}={value}"
