"""Runs a worker in one of its roles."""

from __future__ import annotations

import importlib
import traceback

from .._agent import endings, failures
from .._protocol.worker import Crashed, Role
from .channel import Channel


def main(role: Role, *requests: str) -> None:
    """Given `requests`, this process takes the place of a forked child, and does only that child's work."""
    channel = Channel(requests)
    try:
        module = importlib.import_module(f".roles.{role}", __package__)
        status = module.serve_as_child(channel) if requests else module.serve(channel)
    except Exception as error:
        traceback.print_exc()
        channel.send(Crashed(failures.summary(error)))
        status = 1
    endings.exit_now(status)
