"""The worker's end of its pipes: requests come in on standard input, and replies go out."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from .._agent import endings, environment, failures
from .._protocol import codec
from .._protocol.worker import Crashed, Refused, Reply, Request, Unusable
from . import Refusal

_Expected = TypeVar("_Expected", bound=Request)
#: How much of a library's error is shown.
_MAX_REASON = 600


class Channel:
    def __init__(self, first_requests: Iterable[str]) -> None:
        self._first_requests = iter(first_requests)
        self._replies = os.fdopen(os.dup(1), "wb")
        # Whatever a library prints must not pass for a reply.
        os.dup2(2, 1)

    def hand_over(self) -> None:
        """Leave the channel where a new interpreter will look for it."""
        os.dup2(self._replies.fileno(), 1)

    def receive(self) -> Request | None:
        """The next request, or None once there are no more."""
        line = next(self._first_requests, None) or sys.stdin.buffer.readline()
        return codec.decode(line, Request) if line else None

    def expect(self, kind: type[_Expected]) -> _Expected:
        request = self.receive()
        if not isinstance(request, kind):
            raise TypeError(f"expected the request {kind.__name__}, and got {request}")
        return request

    def send(self, reply: Reply) -> None:
        self._replies.write(codec.encode(reply) + b"\n")
        self._replies.flush()

    def reporting_crashes(self, work: Callable[[], int]) -> int:
        """The exit status of `work`. An error that gets this far is a fault of vramscope's."""
        try:
            return work()
        except Exception as error:
            traceback.print_exc()
            self.send(Crashed(failures.summary(error)))
            return 1

    @contextmanager
    def setting_up(self, name: str) -> Iterator[None]:
        """Turn a failure that the user can mend into a plain message, and end the process."""
        try:
            yield
        except Refusal as refusal:
            self.send(Refused(str(refusal)))
        except Exception as error:
            if failures.is_internal(error):
                raise
            traceback.print_exc()
            self.send(_explain(error, name))
        else:
            return
        endings.exit_now(1)


def _explain(error: Exception, name: str) -> Reply:
    if isinstance(error, ImportError):
        package = (error.name or "").partition(".")[0]
        return Unusable(
            environment.import_problem(package, error) if package else " ".join(str(error).split())
        )
    reason = " ".join(f"{type(error).__name__}: {error}".split())[:_MAX_REASON].rstrip(".")
    return Refused(
        f"cannot build {name}: {reason}. Check its config and the flags; --verbose keeps the traceback."
    )
