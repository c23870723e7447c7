"""Compares the virtual clock with published step times."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

from . import FOLDER, console, table
from .runs import Runner

START = "<!-- scripts/validate writes the times from here. -->"
END = "<!-- scripts/validate writes the times up to here. -->"

#: The largest mean errors that hold: of all the cases, and of any one group.
OF_ALL, OF_A_GROUP = 0.15, 0.25
#: The share of the published times that must lie in their range.
IN_RANGE = 0.8


@dataclass(frozen=True)
class Step:
    id: str
    group: str
    #: The arguments of `workloads/steps.py`.
    command: str
    stack: str
    gpu: str
    seconds: float
    measured_on: str
    source: str


@dataclass(frozen=True)
class Result:
    step: Step
    #: As the report's `timers` has them.
    seconds: float
    low: float
    high: float
    roofline_seconds: float

    @property
    def error(self) -> float:
        return self.seconds / self.step.seconds - 1

    @property
    def is_in_range(self) -> bool:
        return self.low <= self.step.seconds <= self.high


def load() -> list[Step]:
    return [Step(**fields) for fields in json.loads((FOLDER / "steps.json").read_text())]


def estimate(runner: Runner, step: Step) -> Result:
    _, timing = runner.timed(
        step.stack, step.gpu, [str(FOLDER / "workloads/steps.py"), *step.command.split()]
    )
    return Result(step, **timing["timers"][-1])


def check(runner: Runner, steps: Sequence[Step], page: Path | None) -> bool:
    """The limits are on means, so they are held, and the table is written, only if every case was run."""
    results, groups = [], defaultdict(list)
    for step in steps:
        result = estimate(runner, step)
        times = [f"{1000 * each:.1f}" for each in (result.seconds, result.low, result.high, step.seconds)]
        line = "{} ms ({} to {}) for {}".format(*times)
        console.case(step.id, f"{line}, {result.error:+.1%}", is_expected=True, details=None)
        results.append(result)
        groups[step.group].append(result)
    if len(steps) < len(load()):
        return True

    in_range = mean(result.is_in_range for result in results)
    holds = (
        _error(results) <= OF_ALL and max(map(_error, groups.values())) <= OF_A_GROUP and in_range >= IN_RANGE
    )
    text = _table(results)
    console.case("time", f"the mean error is {_error(results):.1%}", is_expected=holds, details=text)
    if page:
        table.write(page, text, START, END)
    return holds


def _error(results: Sequence[Result]) -> float:
    return mean(abs(result.error) for result in results)


def _table(results: Sequence[Result]) -> str:
    rows = defaultdict(list)
    for result in results:
        rows[f"{result.step.group.capitalize()} | `{result.step.gpu}`"].append(result)
    lines = [
        "| Work | Card | Cases | Mean error | Worst | In the range | A roofline's mean error |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for name, some in [*rows.items(), ("**All** | ", results)]:
        worst = max((result.error for result in some), key=abs)
        roofline = mean(abs(result.roofline_seconds / result.step.seconds - 1) for result in some)
        in_range = sum(result.is_in_range for result in some)
        lines.append(
            f"| {name} | {len(some)} | {_error(some):.1%} | {worst:+.0%} | {in_range} | {roofline:.0%} |"
        )
    return "\n".join(lines)
