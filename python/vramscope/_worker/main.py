"""Runs a worker in one of its roles."""

from __future__ import annotations

import importlib

from .._agent import endings
from .._protocol.worker import Role
from .channel import Channel


def main(role: Role, *requests: str) -> None:
    """Given `requests`, this process takes the place of a forked child, and does only that child's work."""
    channel = Channel(requests)

    def serve() -> int:
        module = importlib.import_module(f".roles.{role}", __package__)
        return int(module.serve_as_child(channel) if requests else module.serve(channel))

    endings.exit_now(channel.reporting_crashes(serve))
