"""The commands `fit`, `plan`, `serve` and `run`, as functions.

Each returns its command's report, also when the answer is no. A flag is a keyword with `_` for `-`. The work
runs in other processes, so it does not matter what this one has imported or allocated. Bad input raises
`ValueError`, and an interpreter that cannot do the job raises `RuntimeError`.
"""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NoReturn

from . import _answerer
from ._protocol import variables
from ._report import Report

_BAD_INPUT = 2
_Path = str | os.PathLike[str]
_Cards = _Path | Iterable[_Path] | None
#: The words of a command, or one string that is split as a shell would split it.
_Words = _Path | Iterable[object]


def fit(
    model: _Path,
    gpu: _Cards = None,
    *,
    mode: Literal["forward", "forward-grad", "generate", "train"] | None = None,
    batch: int | Iterable[int] | None = None,
    length: int | str | Iterable[int | str] | None = None,
    max: Literal["batch", "length", "size", "frames", "audio-seconds"] | None = None,  # noqa: A002
    python: _Path | None = None,
    **flags: object,
) -> Report:
    """Will this model fit? Other flags are such as `lora=16`, `checkpointing=True` or `no_suggestions=True`.

    The process that answers stays until this one ends, so only the first call waits for imports.
    """
    given = {"gpu": gpu, "mode": mode, "batch": batch, "length": length, "max": max, **flags}
    return _ask("fit", given | {"python": python or sys.executable}, [_as_argument(model)])


def plan(
    model: _Path | None = None,
    gpu: _Cards = None,
    *,
    command: _Words | None = None,
    vary: Mapping[str, Iterable[object]] | None = None,
    python: _Path | None = None,
    **flags: object,
) -> Report:
    """The cheapest ways to train a model, given `tokens`, `length` and `global_batch`.

    With a `command` and `vary={"TP": [1, 2, 4]}` in place of a model: the fastest values for each `{TP}`.
    """
    words = [_flag("vary", f"{name}={_text(values)}") for name, values in (vary or {}).items()]
    words += [] if model is None else [_as_argument(model)]
    words += [] if command is None else ["--", *_command(command)]
    return _ask("plan", {"gpu": gpu, **flags, "python": python or sys.executable}, words)


def serve(
    model: _Path,
    gpu: _Cards = None,
    *,
    engine_flags: _Words = (),
    python: _Path | None = None,
    **flags: object,
) -> Report:
    """How many users does this card hold, and how fast? `engine_flags` are those of `vllm serve`."""
    given = {"gpu": gpu, **flags, "python": python or sys.executable}
    return _ask("serve", given, [_as_argument(model), "--", *_split(engine_flags)])


def run(
    command: _Words, gpu: _Path | None = None, *, keep: _Path | Iterable[_Path] = (), **flags: object
) -> Report:
    """What does this program or notebook take? On a virtual `gpu`, or else on the real one.

    What the program prints goes to `sys.stdout`, and a first word of `python` is this interpreter.
    """
    kept = [_flag("keep", path) for path in ([keep] if isinstance(keep, str | os.PathLike) else keep)]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "report.json")
        line = _line("run", {"gpu": gpu, **flags, "quiet": True}, file, [*kept, "--", *_command(command)])
        environment = {**os.environ, variables.OWN_PYTHON: sys.executable}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(line, executable=_answerer.PROGRAM, env=environment, **pipes) as process:  # type: ignore[call-overload]
            printed = _relay(process)
        if not file.exists():
            _fail(printed, process.returncode)
        return Report(json.loads(file.read_bytes()))


def _relay(process: subprocess.Popen[bytes]) -> str:
    """Show what it prints, since a notebook sees only `sys.stdout`. Returns the end of that."""
    assert process.stdout
    tail = ""
    try:
        while line := process.stdout.readline().decode(errors="replace"):
            sys.stdout.write(line)
            tail = tail[-4000:] + line
    except BaseException:
        process.terminate()
        raise
    return tail


def _ask(verb: str, flags: Mapping[str, object], rest: list[str]) -> Report:
    is_verbose = bool(flags.get("verbose"))
    output, printed, status = _answerer.ask(_line(verb, flags, "-", rest), is_fresh=is_verbose)
    text = printed.decode(errors="replace")
    if is_verbose:
        print(f"\n{text}".partition("\nerror: ")[0].strip(), file=sys.stderr)
    if not output:
        _fail(text, status)
    return Report(json.loads(output))


def _fail(printed: str, status: int | None) -> NoReturn:
    message = f"\n{printed}".rpartition("\nerror: ")[2].strip().partition("\n\n")[0]
    raise (ValueError if status == _BAD_INPUT else RuntimeError)(message)


def _line(verb: str, flags: Mapping[str, object], output: _Path, rest: list[str]) -> list[bytes]:
    if flags.get("json"):
        raise ValueError("the report is returned. Save it with its `save` method, in place of `json`")
    flags = {**flags, "json": output}
    words = [_flag(name, value) for name, value in flags.items() if value is not None and value is not False]
    line = [os.fsencode(word) for word in ("vramscope", verb, *words, *rest)]
    if any(b"\0" in word for word in line):
        raise ValueError("an argument holds a NUL character")
    return line


def _as_argument(model: _Path) -> str:
    """A name that starts with a dash would be taken for a flag."""
    name = os.fspath(model)
    return f"./{name}" if name.startswith("-") else name


def _command(command: _Words) -> list[str]:
    words = _split(command)
    return [sys.executable, *words[1:]] if words[:1] == ["python"] else words


def _split(words: _Words) -> list[str]:
    if isinstance(words, os.PathLike):
        return [os.fspath(words)]
    return shlex.split(words) if isinstance(words, str) else list(map(str, words))


def _flag(name: str, value: object) -> str:
    flag = "--" + name.replace("_", "-")
    return flag if value is True else f"{flag}={_text(value)}"


def _text(value: object) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{name}={each}" for name, each in value.items())
    return (
        ",".join(map(str, value))
        if isinstance(value, Iterable) and not isinstance(value, str)
        else str(value)
    )
