"""Serves `fit`: imports once, builds the model once, and forks for each cell."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ..._agent import network, outcome, probe
from ..._agent.adapters import torch as adapter
from ..._agent.timing import clock
from ..._protocol import variables
from ..._protocol.job import Job
from ..._protocol.worker import Build, Cell, Done, Idle, Irregular, Ready, RunCells, Tokens
from .. import Misprediction, forking
from ..channel import Channel
from ..imported import Imported
from . import subjects

if TYPE_CHECKING:
    from ..source import Source
    from ..subject import Subject

_SECONDS_BETWEEN_PROGRESS = 0.2


def serve(channel: Channel) -> int:
    """Each model is built in a fork, so that nothing of it is left for the next."""
    imported: Imported | None = None
    while isinstance(build := channel.receive(), Build):
        if imported and imported.has_changed():
            break
        os.environ.update(build.environment)
        with channel.setting_up(build.job.model):
            found = subjects.find(build.job, build.packages)
            if _may_use_cuda(found, build.job) and imported:
                break
            _import_for(found, build.job, build.packages)
        work = partial(_serve_model, found, build.job, channel)
        if _may_use_cuda(found, build.job) or sys.modules["torch"].cuda.is_initialized():
            return work()
        child, imported = forking.start(partial(channel.reporting_crashes, work)), Imported()
        if status := forking.wait(child)[1]:
            return status
        channel.send(Idle())
    return 0


def _serve_model(found: Source, job: Job, channel: Channel) -> int:
    with channel.setting_up(job.model):
        subject = _build(found, job)
        # A fact may hold for one size and not another, so each cell records its own.
        channel.send(Ready(dataclasses.replace(subject.describe(), facts=[])))
    running: dict[int, Cell] = {}
    while isinstance(request := channel.receive(), RunCells):
        for cell in request.cells:
            running[_start(subject, cell, channel)] = cell
        child, status = forking.wait()
        # A library may have left a child of its own.
        while child not in running:
            child, status = forking.wait()
        channel.send(Done(running.pop(child).id, status))
    for child in running:
        os.kill(child, signal.SIGKILL)
        forking.wait(child)
    return 0


def serve_as_child(channel: Channel) -> int:
    (cell,) = channel.expect(RunCells).cells
    found = subjects.find(cell.job, cell.packages)
    _import_for(found, cell.job, cell.packages)
    return _run_cell(_build(found, cell.job), cell, channel)


def _may_use_cuda(found: Source, job: Job) -> bool:
    """Whether its imports may start CUDA, which does not survive a fork."""
    return job.trust_remote_code or "torchao" in str(found.config)


def _import_for(found: Source, job: Job, packages: list[str]) -> None:
    if not _may_use_cuda(found, job):
        # transformers imports it if it can.
        sys.modules.setdefault("torchao", None)  # type: ignore[arg-type]
    for patch in adapter.GROUPS:
        patch.install()
    with forking.importing():
        _import(job, [*subjects.kind_of(found).shared_modules, *packages])


def _build(found: Source, job: Job) -> Subject:
    with forking.importing():
        return subjects.kind_of(found).build(found, job)


def _import(job: Job, packages: list[str]) -> None:
    """Import once what every child would, but for bitsandbytes, which starts CUDA."""
    # PyTorch's optimizers import Dynamo when the first is made.
    later = ["torch._dynamo"] if job.mode == "train" else []
    if job.trainer:
        later.append("trl.trainer.sft_trainer" if job.trainer == "trl" else "transformers.trainer")
    for name in [*packages, *later]:
        if name != "bitsandbytes":
            importlib.import_module(name)


def _start(subject: Subject, cell: Cell, channel: Channel) -> int:
    # If this fails, the child will fail in the same way, and say why.
    with forking.importing(), contextlib.suppress(Exception):
        _import(cell.job, cell.packages)
    work = partial(_run_cell, subject, cell, channel)
    return forking.start_cell(channel, work, [RunCells([cell])], cell.environment)


def _run_cell(subject: Subject, cell: Cell, channel: Channel) -> int:
    try:
        if variables.is_unlimited():
            network.give_up_allowed_hosts()
        _work(subject if cell.job == subject.job else subject.for_job(cell.job), cell, channel)
    except Misprediction as mistake:
        channel.send(Irregular(cell.id, mistake.token))
        return 1
    except Exception as error:
        traceback.print_exc()
        outcome.finish(error)
        return 1
    outcome.finish(None)
    return 0


def _work(subject: Subject, cell: Cell, channel: Channel) -> None:
    import torch

    if cell.job.memory_fraction and not variables.is_unlimited():
        for index in range(torch.cuda.device_count()):
            torch.cuda.set_per_process_memory_fraction(cell.job.memory_fraction, index)
    torch.manual_seed(0)
    # Cells run side by side, and OpenMP's threads spin while they wait for a core.
    torch.set_num_threads(1)
    probe.report(*subject.describe().facts)
    try:
        _place(subject)
        if cell.recipe:
            from ..transformer import trainer

            (model,) = subject.modules()
            trainer.train(cell.job, cell.recipe, model, subject.inputs(cell.batch, cell.length, "cpu"))
            return
        with subject.skipping_tokens(cell.mistakes, on_token=_progress(cell, channel)):
            subject.reach_peaks(subject.prepare(subject.inputs(cell.batch, cell.length, "cuda")))
    finally:
        # Placing it may have added some.
        probe.report(*subject.plan.facts)


def _place(subject: Subject) -> None:
    from ..._agent import labels, phases

    # The job has said whether it wants gradients.
    phases.expect_graph()
    try:
        subject.place("cuda")
    finally:
        for module in subject.modules():
            labels.note_moved(module)


def _progress(cell: Cell, channel: Channel) -> Callable[[int], None]:
    due = 0.0

    def report(token: int) -> None:
        nonlocal due
        if token == 0:
            clock.first_token()
        if time.monotonic() > due:
            channel.send(Tokens(cell.id, done=token + 1))
            due = time.monotonic() + _SECONDS_BETWEEN_PROGRESS

    return report
