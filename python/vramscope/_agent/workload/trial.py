"""One cell of a benchmark, eager or as a graph, in a process of its own."""

from __future__ import annotations

import contextlib
import resource
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .. import failures
from . import clocks, graphs, model, placement, text, work
from .channel import Channel
from .feed import Feed
from .plan import Plan


@dataclass
class Subject:
    """What is measured."""

    plan: Plan
    model: Any
    feed: Feed
    #: The runner crate's `Method`.
    method: dict[str, Any]
    device: str
    threads: int
    tokenizer: Any


def run(subject: Subject, cell: dict[str, Any], channel: Channel) -> int:
    ooms: list[dict[str, Any]] = []
    try:
        _configure(subject, ooms)
        _measure(subject, cell, channel)
    except Exception as error:
        # When a capture fails, ending it fails too. The first error is the one that says why.
        *_, first = failures.chain(error)
        out_of_memory = failures.is_out_of_memory(error) or "can't allocate memory" in str(error)
        channel.send("failed", message=failures.summary(first), out_of_memory=out_of_memory, ooms=ooms)
        return 1
    return 0


def _configure(subject: Subject, ooms: list[dict[str, Any]]) -> None:
    # If the RAM runs out, the kernel is to end this process and not the sweep or a bystander.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    torch.set_num_threads(subject.threads)
    torch.manual_seed(subject.method["seed"])
    if subject.device != "cpu":
        torch.cuda.set_device(subject.device)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = subject.method["tf32"]
        if fraction := subject.plan.job["memory_fraction"]:
            torch.cuda.set_per_process_memory_fraction(float(fraction))
        failures.observe_out_of_memory(ooms.append)


def _measure(subject: Subject, cell: dict[str, Any], channel: Channel) -> None:
    plan, device, on_cuda = subject.plan, subject.device, subject.device != "cpu"
    placement.settle_in(plan, subject.model, device, fill=True)
    loaded = torch.cuda.memory_allocated() if on_cuda else model.size(subject.model)

    batch, length = cell["batch"], cell["length"]
    words = subject.tokenizer and text.tokens(subject.tokenizer, subject.method["text"], batch, length)
    inputs = subject.feed.batch(batch, length, device, words)
    if cell["graph"]:
        # Nothing is padded, and transformers would read the mask back to see that, which a graph cannot.
        inputs.pop("attention_mask", None)
    once = work.prepare(plan, subject.model, inputs)
    if cell["graph"]:
        once = graphs.capture(once)

    # Memory is read after just the work that `fit` does, so that the two can be compared.
    work.settle(plan, once)
    channel.send(
        "settled",
        fed=inputs["input_ids"].shape[1] if length else None,
        loaded=loaded,
        peak_allocated=torch.cuda.max_memory_allocated() if on_cuda else None,
        peak_reserved=torch.cuda.max_memory_reserved() if on_cuda else None,
        cache_freed=on_cuda and torch.cuda.memory_stats().get("num_alloc_retries", 0) > 0,
        peak_resident=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10,
    )

    clock = clocks.CudaClock() if on_cuda else clocks.HostClock()
    while count := channel.receive():
        channel.send(
            "timed", samples=[clocks.sample(clock, once, plan.mode == "generate") for _ in range(count)]
        )
