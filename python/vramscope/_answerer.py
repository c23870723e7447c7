"""Keeps a `vramscope` process between questions. `crates/cli/src/questions.rs` is the other side."""

from __future__ import annotations

import atexit
import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

PROGRAM = Path(__file__).with_name("_native") / "vramscope"


class _Answerer:
    """It ends when its input closes, and so never outlives this process."""

    def __init__(self) -> None:
        self._surroundings = _surroundings()
        self._printed = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        # In a session of its own, Ctrl-C at a prompt does not reach it.
        self._process = subprocess.Popen(
            [PROGRAM, "--answer"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._printed,
            start_new_session=True,
        )
        assert self._process.stdin
        assert self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout

    def is_usable(self) -> bool:
        return self._process.poll() is None and self._surroundings == _surroundings()

    def ask(self, command: list[bytes]) -> tuple[bytes, bytes, int | None]:
        words, lines = b"\0".join(command), []
        self._printed.truncate(0)
        try:
            self._input.write(b"%d\n%b" % (len(words), words))
            self._input.flush()
            while (line := self._output.readline()) not in (b"", b"\0\n"):
                lines.append(line)
        except BaseException:
            # Asked like this, it ends its workers and clears up after them.
            self._process.terminate()
            self.close()
            raise
        self._printed.seek(0)
        return b"".join(lines), self._printed.read(), None if line else self._process.wait()

    def let_go(self) -> None:
        for file in (self._input, self._output, self._printed):
            with contextlib.suppress(BrokenPipeError):
                file.close()

    def close(self) -> None:
        self.let_go()
        self._process.wait()


#: Those that no thread is using.
_idle: list[_Answerer] = []


def ask(command: list[bytes], is_fresh: bool) -> tuple[bytes, bytes, int | None]:
    """The command's output, what it printed as errors, and its exit status if it has ended."""
    while (answerer := _take()) and (is_fresh or not answerer.is_usable()):
        answerer.close()
    answerer = answerer or _Answerer()
    answer = answerer.ask(command)
    if answerer.is_usable() and not _idle:
        _idle.append(answerer)
    else:
        answerer.close()
    return answer


def _take() -> _Answerer | None:
    with contextlib.suppress(IndexError):
        return _idle.pop()
    return None


def _surroundings() -> object:
    folder = os.stat(".")
    return dict(os.environ), folder.st_dev, folder.st_ino


@atexit.register
def _close() -> None:
    while answerer := _take():
        answerer.close()


def _leave_to_parent() -> None:
    while answerer := _take():
        answerer.let_go()


os.register_at_fork(after_in_child=_leave_to_parent)
