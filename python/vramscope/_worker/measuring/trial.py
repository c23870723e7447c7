"""One cell of a benchmark, eager or as a graph, in a process of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import resource
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch

from ..._agent import failures
from ..._protocol.journal import FailedAllocation, Failure
from ..._protocol.worker import Method, Settled, Time, Timed, Trial, TrialFailed
from .. import weights
from ..channel import Channel
from ..subject import Subject
from . import clocks, graphs


@dataclass
class Setup:
    """What is measured, and how."""

    subject: Subject
    method: Method
    device: str
    threads: int


def run(setup: Setup, trial: Trial, channel: Channel) -> int:
    failed: list[FailedAllocation] = []
    try:
        _configure(setup, failed)
        _measure(setup, trial, channel)
    except Exception as error:
        traceback.print_exc()
        # When a capture fails, ending it fails too. The first error is the one that says why.
        *_, first = failures.chain(error)
        out_of_memory = failures.is_out_of_memory(error, on_host_too=True)
        failure = dataclasses.replace(failures.describe(first, Failure), out_of_memory=out_of_memory)
        channel.send(TrialFailed(failure, failed))
        return 1
    return 0


def _configure(setup: Setup, failed: list[FailedAllocation]) -> None:
    # If the RAM runs out, the kernel is to end this process and not the sweep or another program.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    torch.set_num_threads(setup.threads)
    torch.manual_seed(setup.method.seed)
    if setup.device != "cpu":
        torch.cuda.set_device(setup.device)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = setup.method.tf32
        if fraction := setup.subject.job.memory_fraction:
            torch.cuda.set_per_process_memory_fraction(fraction)
        failures.observe_out_of_memory(failed.append)


def _measure(setup: Setup, trial: Trial, channel: Channel) -> None:
    subject, on_cuda = setup.subject, setup.device != "cpu"
    subject.place(setup.device)
    loaded = torch.cuda.memory_allocated() if on_cuda else sum(map(weights.size, subject.modules()))

    inputs = subject.inputs(trial.batch, trial.length, setup.device)
    once = subject.prepare(inputs)
    other_attention = None
    if trial.graph:
        captured = graphs.capture(once, inputs, subject.job.compile)
        once, other_attention = captured.graph.replay, captured.other_attention

    # Memory is read after just the work that `fit` does, so that the two can be compared.
    subject.reach_peaks(once)
    channel.send(
        Settled(
            tokens=inputs["input_ids"].shape[1] if "input_ids" in inputs else trial.length,
            loaded=loaded,
            peak_allocated=torch.cuda.max_memory_allocated() if on_cuda else None,
            peak_reserved=torch.cuda.max_memory_reserved() if on_cuda else None,
            cache_freed=on_cuda and torch.cuda.memory_stats().get("num_alloc_retries", 0) > 0,
            peak_resident=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10,
            other_attention=other_attention,
        )
    )

    clock = clocks.CudaClock() if on_cuda else clocks.HostClock()
    counts_tokens = subject.describe().new_tokens is not None
    while calls := channel.expect(Time).calls:
        channel.send(Timed([clocks.sample(clock, once, counts_tokens) for _ in range(calls)]))
