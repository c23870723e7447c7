"""Times commands against each other. A benchmark reports ratios taken in one run, never bare times."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
VRAMSCOPE = Path(sys.executable).with_name("vramscope")
IMPORTS = [sys.executable, "-c", "import torch; from transformers import LlamaForCausalLM"]
GIB = 1 << 30
#: An exit status that is an answer.
DOES_NOT_FIT = 3

Command = Sequence[str | Path]


@dataclass
class Cost:
    seconds: float
    #: The CPU time of the command and its children, which other work on the machine disturbs less.
    cpu_seconds: float
    #: The most RAM that the command and its children held together; shared pages count once.
    memory: int


def _memory(process: int) -> int:
    try:
        rollup = Path(f"/proc/{process}/smaps_rollup").read_text()
        children = " ".join(file.read_text() for file in Path(f"/proc/{process}/task").glob("*/children"))
    except OSError:
        return 0
    own = sum(int(line.split()[1]) << 10 for line in rollup.splitlines() if line.startswith("Pss:"))
    return own + sum(_memory(int(child)) for child in children.split())


def _peak_memory(command: Command) -> int:
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, _memory(process.pid))
            time.sleep(0.005)
    return peak


def _cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _seconds(command: Command) -> tuple[float, float]:
    """The time on the clock, and the CPU time."""
    started, cpu_before = time.perf_counter(), _cpu_seconds()
    done = subprocess.run(command, stdout=subprocess.DEVNULL)
    if done.returncode != DOES_NOT_FIT:
        done.check_returncode()
    return time.perf_counter() - started, _cpu_seconds() - cpu_before


def compare(commands: Mapping[str, Command], rounds: int = 5) -> dict[str, Cost]:
    """Median times, taken in turns. Memory is watched in a first run of its own, which warms the caches."""
    memory = {name: _peak_memory(command) for name, command in commands.items()}
    turns = [{name: _seconds(command) for name, command in commands.items()} for _ in range(rounds)]
    costs = {}
    for name in commands:
        seconds, cpu_seconds = zip(*(turn[name] for turn in turns), strict=True)
        costs[name] = Cost(statistics.median(seconds), statistics.median(cpu_seconds), memory[name])
    return costs


def judge(what: str, figure: float, unit: str, at_most: float) -> bool:
    holds = figure <= at_most
    print(f"{'ok  ' if holds else 'MISS'}  {what}: {figure:.2f}{unit}, of at most {at_most:g}{unit}")
    return holds
