"""Serves `vramscope fit`: imports once, builds the model once, and forks for each cell."""

from __future__ import annotations

import json
import os
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import environment, outcome
from . import forking, source
from .channel import Channel

if TYPE_CHECKING:
    from .plan import Plan


def _set_up(job: dict[str, Any]) -> tuple[Plan, Any]:
    environment.require("torch", "transformers")
    found = source.find(job["model"])
    with forking.importing():
        from . import model, plan, work

        chosen = plan.Plan(found, job)
        built = model.build_on_meta(chosen)
    work.note_assumptions(chosen)
    return chosen, built


def _run_cell(plan: Plan, built: Any, cell: dict[str, Any]) -> int:
    import torch

    from . import model, work

    try:
        if plan.job["memory_fraction"] and not cell["boundless"]:
            torch.cuda.set_per_process_memory_fraction(float(plan.job["memory_fraction"]))
        torch.manual_seed(0)
        model.place(built, "cuda")
        tokens = work.random_tokens(plan, cell["batch"], cell["length"], "cuda")
        work.settle(plan, work.prepare(plan, built, work.inputs_from(plan, tokens)))
    except Exception as error:
        outcome.finish(error)
        return 1
    outcome.finish(None)
    return 0


def main(afresh: str | None = None) -> None:
    channel = Channel()
    if afresh is not None:
        job, cell = json.loads(afresh)
        os._exit(_run_cell(*_set_up(job), cell))

    job = channel.receive()
    with channel.setting_up(job["model"]):
        plan, built = _set_up(job)
        from .model import describe

        channel.send("ready", **describe(plan, built))

    cores = len(os.sched_getaffinity(0))
    while waiting := channel.receive():
        running: dict[int, int] = {}
        while waiting or running:
            if waiting and len(running) < cores:
                cell = waiting.pop(0)
                child = forking.fork(
                    channel, partial(_run_cell, plan, built, cell), [job, cell], cell["environment"]
                )
                running[child] = cell["id"]
                continue
            child, status = os.wait()
            if child in running:
                channel.send("done", id=running.pop(child), exit_code=forking.exit_code(status))
    os._exit(0)
