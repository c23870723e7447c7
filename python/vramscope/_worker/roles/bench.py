"""Serves `bench`: loads the model once on the host, and forks for each trial."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import TYPE_CHECKING

from ..._agent import environment
from ..._protocol.worker import Done, Hardware, Load, Ready, RealCard, Request, Time, Trial
from .. import Refusal, forking
from ..channel import Channel
from . import subjects

if TYPE_CHECKING:
    from ..measuring.trial import Setup

_NO_BFLOAT16 = 10


def serve(channel: Channel) -> int:
    load = channel.expect(Load)
    with channel.setting_up(load.job.model):
        setup = _set_up(load)
        channel.send(Ready(setup.subject.describe()))
    while request := channel.receive():
        # `Time` was meant for a trial that has died.
        if not isinstance(request, Time):
            work = partial(_answer, setup, request, channel)
            child = forking.start_cell(channel, work, [load, request], {}, setup.device != "cpu")
            channel.send(Done(id=0, exit_code=forking.wait(child)[1]))
    return 0


def serve_as_child(channel: Channel) -> int:
    return _answer(_set_up(channel.expect(Load)), channel.receive(), channel)


def _set_up(load: Load) -> Setup:
    job, method = load.job, load.method
    found = subjects.find(job, load.packages)
    with forking.importing():
        import torch

        threads = method.threads or torch.get_num_threads()
        # OpenMP's threads do not survive a fork, so the parent must never start them.
        torch.set_num_threads(1)
        device = _choose_device(method.device)
        if job.memory_fraction and device == "cpu":
            raise Refusal("--memory-fraction limits a CUDA device, and this runs on the CPU. Drop it.")
        if job.mode == "train" and device != "cpu":
            job = dataclasses.replace(job, lacks_bfloat16=_lacks_bfloat16(device))
        from ..measuring import trial

        return trial.Setup(subjects.kind_of(found).load(found, job, method), method, device, threads)


def _choose_device(wanted: str) -> str:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if wanted == "cpu" or (wanted == "auto" and not count):
        return "cpu"
    index = int(wanted.partition(":")[2] or 0)
    if index >= count:
        raise Refusal(f"there is no device {wanted}: torch sees {count} CUDA devices. Try --device auto.")
    return f"cuda:{index}"


def _lacks_bfloat16(device: str) -> bool:
    """Ask in a child, since asking starts CUDA. If that child fails, so will the next, which says why."""
    import torch

    child = forking.start(lambda: _NO_BFLOAT16 if torch.cuda.get_device_capability(device) < (8, 0) else 0)
    return forking.wait(child)[1] == _NO_BFLOAT16


def _answer(setup: Setup, request: Request | None, channel: Channel) -> int:
    """Run a trial, or describe the hardware. Either starts CUDA, so this runs in a child."""
    from ..measuring import trial

    if isinstance(request, Trial):
        return trial.run(setup, request, channel)
    card = None if setup.device == "cpu" else _describe_card(setup.device)
    channel.send(Hardware(card, setup.threads, environment.versions(), environment.allocator_settings()))
    return 0


def _describe_card(device: str) -> RealCard:
    import torch

    found = torch.cuda.get_device_properties(device)
    return RealCard(
        index=torch.device(device).index,
        name=found.name,
        uuid=str(found.uuid),
        capability=(found.major, found.minor),
        capacity=found.total_memory,
        count=torch.cuda.device_count(),
    )
