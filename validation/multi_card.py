"""Compares estimated steps with those published for clusters, pipelines, adapters and compiled models.

One constant was fitted to them: the clock that Hopper and Blackwell keep through matrix products. So each
source is also scored with the value that the other sources give.
"""

import json
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from . import FOLDER, UsageError, console, table
from .runs import Runner

START = "<!-- scripts/validate writes the clusters from here. -->"
END = "<!-- scripts/validate writes the clusters up to here. -->"
STACK = "training"

#: The largest mean errors that hold, of all the cases and of any one group, and the least share in the range.
OF_ALL, OF_A_GROUP, IN_RANGE = 0.10, 0.15, 0.75

Case = dict[str, Any]


@dataclass(frozen=True)
class Result:
    case: Case
    timing: dict[str, Any]

    def scale(self, clock: float) -> float:
        """The factor on the estimate at that share of the fitted clock. Waits grow with the work."""
        if not any(name in self.case["arguments"] for name in ("h100", "b200")):
            return 1
        products = sum(each["seconds"] for each in self.timing["kinds"] if each["kind"] == "matmul")
        idle = self.timing.get("stages", [{"idle_seconds": 0}])[0]["idle_seconds"]
        return float(1 + products * (1 / clock - 1) / (self.timing["seconds"] - idle))

    def error(self, clock: float = 1) -> float:
        return float(self.timing["seconds"] * self.scale(clock) / self.case["seconds"] - 1)

    def is_in_range(self, clock: float = 1) -> bool:
        return bool(self.timing["low"] <= self.case["seconds"] / self.scale(clock) <= self.timing["high"])


def load() -> list[Case]:
    cases: list[Case] = json.loads((FOLDER / "clusters/cases.json").read_text())
    return cases


def _run(runner: Runner, case: Case) -> dict[str, Any]:
    python = str(runner.interpreter(STACK))
    verb, *words = (word.replace("{python}", python) for word in shlex.split(case["arguments"]))
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "report.json")
        command = [
            str(runner.vramscope),
            verb,
            "--json",
            str(file),
            *["--python", python] * (verb == "fit"),
            *words,
        ]
        done = subprocess.run(
            command, cwd=FOLDER / "clusters", capture_output=True, text=True, errors="replace"
        )
        if not file.exists():
            raise UsageError(f"{shlex.join(command)} failed:\n{done.stderr}")
        run: dict[str, Any] = json.loads(file.read_text())["runs"][0]
    return run


def check(runner: Runner, cases: Sequence[Case], page: Path | None) -> bool:
    """The limits are on means, so they are held, and the table is written, only if every case was run."""
    results, verdicts_hold = [], True
    for case in cases:
        run = _run(runner, case)
        is_expected = run["verdict"] in (("oom", "tight") if case.get("oom") else ("fits", "tight"))
        line, verdicts_hold = run["verdict"], verdicts_hold and is_expected
        if is_expected and not case.get("oom"):
            results.append(result := Result(case, run["estimated_timing"]))
            line = f"{result.timing['seconds']:.3f} s for {case['seconds']:.3f}, {result.error():+.1%}"
        console.case(case["id"], line, is_expected=is_expected, details=None)
    if len(cases) < len(load()) or not verdicts_hold:
        return verdicts_hold

    groups = [[it for it in results if it.case["group"] == each.case["group"]] for each in results]
    in_range = mean(each.is_in_range() for each in results)
    holds = _error(results) <= OF_ALL and max(map(_error, groups)) <= OF_A_GROUP and in_range >= IN_RANGE
    text = _table(results)
    console.case("clusters", f"the mean error is {_error(results):.1%}", is_expected=holds, details=text)
    if page:
        table.write(page, text, START, END)
    return holds


def _error(results: Sequence[Result], clock: float = 1) -> float:
    return mean(abs(each.error(clock)) for each in results)


def _table(results: Sequence[Result]) -> str:
    sources = dict.fromkeys(each.case["source_group"] for each in results)
    rows = {name: [each for each in results if each.case["source_group"] == name] for name in sources}
    fitted = {}
    for name in sources:
        others = [each for each in results if each.case["source_group"] != name]
        fitted[name] = min((_error(others, step / 80), step / 80) for step in range(50, 101))[1]
    lines = [
        "| Source | Cases | Mean error | Left out of the fit: mean error | Worst | In the range |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for name, some in [*rows.items(), ("**All**", results)]:
        errors = [each.error(fitted[each.case["source_group"]]) for each in some]
        in_range = sum(each.is_in_range(fitted[each.case["source_group"]]) for each in some)
        left_out = f"{mean(map(abs, errors)):.1%} | {max(errors, key=abs):+.0%} | {in_range}"
        lines.append(f"| {name} | {len(some)} | {_error(some):.1%} | {left_out} |")
    return "\n".join(lines)
