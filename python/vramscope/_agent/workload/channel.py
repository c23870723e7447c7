"""Lines of JSON to and from the runner."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import environment
from . import Refusal


class Channel:
    def __init__(self) -> None:
        self._replies = os.fdopen(os.dup(1), "w")
        # Whatever a library prints must not pass for a reply.
        os.dup2(2, 1)

    def hand_over(self) -> None:
        """Leave the channel where a new interpreter will look for it."""
        os.dup2(self._replies.fileno(), 1)

    def receive(self) -> Any:
        """The next request, or None once the runner has no more."""
        line = sys.stdin.readline()
        return json.loads(line) if line else None

    def send(self, reply: str, **fields: Any) -> None:
        print(json.dumps({"reply": reply, **fields}), file=self._replies, flush=True)

    @contextmanager
    def setting_up(self, name: str) -> Iterator[None]:
        """Turn a failure to set the model up into a plain message, and end the process."""
        try:
            yield
        except Refusal as refusal:
            self.send("refused", message=str(refusal))
        except ImportError as error:
            package = (error.name or "").partition(".")[0]
            problem = environment.import_problem(package, error) if package else " ".join(str(error).split())
            self.send("unusable", message=problem)
        except Exception as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:600].rstrip(".")
            self.send("refused", message=f"cannot build {name}: {reason}. Check its config and the flags.")
        else:
            return
        os._exit(1)
