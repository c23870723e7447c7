"""Serves `vramscope fit`: imports once, builds the model once, and forks for each cell."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import environment, outcome
from . import forking, packages, source
from .channel import Channel

if TYPE_CHECKING:
    from .feed import Feed
    from .plan import Plan

_SECONDS_BETWEEN_NEWS = 0.2


@dataclass
class Subject:
    plan: Plan
    model: Any
    feed: Feed

    def for_job(self, job: dict[str, Any]) -> Subject:
        """The same model for another job. It is built again only if it would differ."""
        from . import model, plan

        chosen = plan.Plan(self.plan.source, {**job, "task": self.plan.task})
        built = self.model if chosen.options == self.plan.options else model.build_on_meta(chosen)
        return Subject(chosen, built, type(self.feed)(chosen, built))


def _import_for(job: dict[str, Any]) -> None:
    """Import once what every child would. bitsandbytes starts CUDA, so only the compiler that it needs is."""
    for package in packages(job):
        importlib.import_module("torch._inductor.compile_fx" if package == "bitsandbytes" else package)


def _set_up(job: dict[str, Any]) -> Subject:
    environment.require(*packages(job))
    found = source.find(job["model"])
    with forking.importing():
        from . import feed, model, placement, plan, work

        chosen = plan.Plan(found, job)
        built = model.build_on_meta(chosen)
        _import_for(job)
    subject = Subject(chosen, built, feed.Feed(chosen, built))
    placement.prepare(chosen, built)
    work.note_assumptions(chosen, subject.feed)
    return subject


def _counting_tokens(tell: Callable[[int], None]) -> Callable[..., None]:
    tokens, due = itertools.count(1), 0.0

    def count(*_: object) -> None:
        nonlocal due
        done = next(tokens)
        if time.monotonic() > due:
            tell(done)
            due = time.monotonic() + _SECONDS_BETWEEN_NEWS

    return count


def _work(subject: Subject, cell: dict[str, Any], channel: Channel) -> None:
    import torch

    from .. import labels
    from . import placement, work

    if cell["job"] != subject.plan.job:
        subject = subject.for_job(cell["job"])
        placement.prepare(subject.plan, subject.model)
    plan, model = subject.plan, subject.model
    if plan.job["memory_fraction"] and not cell["boundless"]:
        for index in range(torch.cuda.device_count()):
            torch.cuda.set_per_process_memory_fraction(float(plan.job["memory_fraction"]), index)
    if plan.mode == "generate" and not plan.job["compile"]:
        model.register_forward_hook(
            _counting_tokens(lambda done: channel.send("tokens", id=cell["id"], done=done))
        )
    torch.manual_seed(0)
    try:
        placement.settle_in(plan, model, "cuda")
    finally:
        labels.note_moved(model)
    work.settle(plan, work.prepare(plan, model, subject.feed.batch(cell["batch"], cell["length"], "cuda")))


def _run_cell(subject: Subject, cell: dict[str, Any], channel: Channel) -> int:
    try:
        _work(subject, cell, channel)
    except Exception as error:
        outcome.finish(error)
        return 1
    outcome.finish(None)
    return 0


def main(afresh: str | None = None) -> None:
    channel = Channel()
    if afresh is not None:
        cell = json.loads(afresh)
        os._exit(_run_cell(_set_up(cell["job"]), cell, channel))

    job = channel.receive()
    with channel.setting_up(job["model"]):
        subject = _set_up(job)
        from .model import describe

        channel.send("ready", **describe(subject.plan, subject.model, subject.feed))

    cores = len(os.sched_getaffinity(0))
    while waiting := channel.receive():
        running: dict[int, int] = {}
        while waiting or running:
            if waiting and len(running) < cores:
                cell = waiting.pop(0)
                # If this fails, the child will fail in the same way, and say why.
                with forking.importing(), contextlib.suppress(Exception):
                    _import_for(cell["job"])
                child = forking.fork(
                    channel, partial(_run_cell, subject, cell, channel), cell, cell["environment"]
                )
                running[child] = cell["id"]
                continue
            child, status = os.wait()
            if child in running:
                channel.send("done", id=running.pop(child), exit_code=forking.exit_code(status))
    os._exit(0)
