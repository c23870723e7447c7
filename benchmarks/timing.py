"""Times commands against each other. A benchmark reports ratios taken in one run, never bare times."""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
VRAMSCOPE = Path(sys.executable).with_name("vramscope")
GIB = 1 << 30
#: An exit status that is an answer.
DOES_NOT_FIT = 3

Command = Sequence[str | Path]


@dataclass
class Cost:
    seconds: float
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


def _seconds(command: Command) -> float:
    started = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.DEVNULL)
    if done.returncode != DOES_NOT_FIT:
        done.check_returncode()
    return time.perf_counter() - started


def compare(commands: Mapping[str, Command], rounds: int = 5) -> dict[str, Cost]:
    """Median times, taken in turns. Memory is watched in a first run of its own, which warms the caches."""
    memory = {name: _peak_memory(command) for name, command in commands.items()}
    turns = [{name: _seconds(command) for name, command in commands.items()} for _ in range(rounds)]
    return {name: Cost(statistics.median(turn[name] for turn in turns), memory[name]) for name in commands}


def judge(what: str, figure: float, unit: str, at_most: float) -> bool:
    holds = figure <= at_most
    print(f"{'ok  ' if holds else 'MISS'}  {what}: {figure:.2f}{unit}, of at most {at_most:g}{unit}")
    return holds
