"""Serves `vramscope bench`: loads the model once on the host, and forks for each trial."""

from __future__ import annotations

import json
import os
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import environment
from . import Refusal, forking, packages, source
from .channel import Channel

if TYPE_CHECKING:
    from .trial import Subject


def _choose_device(wanted: str) -> str:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if wanted == "cpu" or (wanted == "auto" and not count):
        return "cpu"
    index = int(wanted.partition(":")[2] or 0)
    if index >= count:
        raise Refusal(f"there is no device {wanted}: torch sees {count} CUDA devices. Try --device auto.")
    return f"cuda:{index}"


def _set_up(job: dict[str, Any], method: dict[str, Any]) -> Subject:
    environment.require(*packages(job))
    found = source.find(job["model"])
    with forking.importing():
        import torch

        threads = method["threads"] or torch.get_num_threads()
        # OpenMP's threads do not survive a fork, so the parent must never start them.
        torch.set_num_threads(1)
        device = _choose_device(method["device"])
        if job["memory_fraction"] and device == "cpu":
            raise Refusal("--memory-fraction limits a CUDA device, and this runs on the CPU. Drop it.")
        from . import feed, model, placement, plan, text, trial, work

        chosen = plan.Plan(found, job)
        tokenizer = text.load_tokenizer(chosen, method["text"]) if method["text"] is not None else None
        built = model.build_without_weights(chosen) if method["random_weights"] else model.load(chosen)
    fed = feed.Feed(chosen, built)
    placement.prepare(chosen, built)
    work.note_assumptions(chosen, fed, random_text=tokenizer is None)
    return trial.Subject(chosen, built, fed, method, device, threads, tokenizer)


def _describe_device(subject: Subject, channel: Channel) -> int:
    """Send the runner crate's `Hardware`. This starts CUDA, so it runs in a child."""
    import torch

    card = None
    if subject.device != "cpu":
        found = torch.cuda.get_device_properties(subject.device)
        card = {
            "index": torch.device(subject.device).index,
            "name": found.name,
            "uuid": f"GPU-{found.uuid}",
            "capability": [found.major, found.minor],
            "capacity": found.total_memory,
            "count": torch.cuda.device_count(),
        }
    settings = environment.allocator_settings()
    channel.send(
        "hardware", card=card, threads=subject.threads, versions=environment.versions(), settings=settings
    )
    return 0


def _serve(subject: Subject, cell: dict[str, Any] | None, channel: Channel) -> int:
    from . import trial

    return trial.run(subject, cell, channel) if cell else _describe_device(subject, channel)


def main(afresh: str | None = None) -> None:
    channel = Channel()
    if afresh is not None:
        job, method, cell = json.loads(afresh)
        os._exit(_serve(_set_up(job, method), cell, channel))

    job, method = channel.receive()
    with channel.setting_up(job["model"]):
        subject = _set_up(job, method)
        from .model import describe

        channel.send("ready", **describe(subject.plan, subject.model, subject.feed))

    # An empty cell asks for the hardware. A number was meant for a trial that has died.
    while (cell := channel.receive()) is not None:
        if isinstance(cell, dict):
            child = forking.fork(channel, partial(_serve, subject, cell, channel), [job, method, cell])
            channel.send("done", exit_code=forking.exit_code(os.waitpid(child, 0)[1]))
    sys.stderr.flush()
    os._exit(0)
