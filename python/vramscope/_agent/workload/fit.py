"""Serves `vramscope fit`: imports once, and forks for each cell, so that each has a fresh allocator."""

from __future__ import annotations

import gc
import json
import os
import sys
from typing import TYPE_CHECKING, Any, NoReturn

from .. import environment
from . import source
from .channel import Channel

if TYPE_CHECKING:
    from .plan import Plan


def _set_up(job: dict[str, Any]) -> tuple[Plan, Any]:
    environment.require("torch", "transformers")
    found = source.find(job["model"])
    # Imports make millions of objects and no garbage.
    gc.disable()
    from . import model, plan, work

    chosen = plan.Plan(found, job)
    built = model.build_on_meta(chosen)
    work.note_assumptions(chosen)
    gc.freeze()
    gc.enable()
    return chosen, built


def _work(plan: Plan, built: Any, cell: dict[str, Any]) -> None:
    import torch

    from . import model, work

    if plan.job["memory_fraction"] and not cell["boundless"]:
        torch.cuda.set_per_process_memory_fraction(float(plan.job["memory_fraction"]))
    torch.manual_seed(0)
    model.allocate(built)
    tokens = work.random_tokens(plan, cell["batch"], cell["length"], "cuda")
    once = work.prepare(plan, built, work.inputs_from(plan, tokens))
    for _ in range(work.TRAINING_STEPS if plan.mode == "train" else 1):
        once()


def _run_cell(plan: Plan, built: Any, cell: dict[str, Any]) -> NoReturn:
    from .. import outcome

    failure = None
    try:
        _work(plan, built, cell)
    except BaseException as error:
        failure = error
    outcome.finish(failure)
    os._exit(0 if failure is None else 1)


def _fork_cell(plan: Plan, built: Any, cell: dict[str, Any]) -> int:
    if child := os.fork():
        return child
    os.environ.update(cell["environment"])
    if sys.modules["torch"]._C._cuda_isInBadFork():
        # The model's code used CUDA as it was imported, which no fork survives.
        os.execv(sys.executable, [sys.executable, *sys.argv[:2], json.dumps([plan.job, cell])])
    _run_cell(plan, built, cell)


def main(lone_cell: str | None = None) -> None:
    if lone_cell is not None:
        job, cell = json.loads(lone_cell)
        _run_cell(*_set_up(job), cell)

    channel = Channel()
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
                running[_fork_cell(plan, built, cell)] = cell["id"]
                continue
            child, status = os.wait()
            if child in running:
                code = os.waitstatus_to_exitcode(status)
                channel.send("done", id=running.pop(child), exit_code=code if code >= 0 else 128 - code)
    os._exit(0)
