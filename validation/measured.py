"""Compares the virtual GPU with our own readings of real cards, in `readings/`."""

import json
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

from . import FOLDER, console, table
from .runs import Runner

STACK = "transformers-5.17"
OPERATORS_ID = "measured-operators"
MARKER = "<!-- scripts/validate writes the measured {} {} here. -->"

#: The largest errors that hold: of an allocated peak, of one with convolutions, and of the mean time.
OF_A_PEAK, WITH_CONVOLUTIONS, OF_THE_TIMES = 0.01, 0.05, 0.15
#: The share of the operators whose memory must be within this much.
CLOSE_SHARE, CLOSE = 0.75, 8 << 20


@dataclass(frozen=True)
class Reading:
    """What `workloads/models.py` printed for `name`."""

    name: str
    gpu: str
    has_convolutions: bool
    #: Whether it had no part in choosing any rule or constant.
    is_left_out: bool
    allocated: int
    reserved: int
    outside: int
    seconds: float

    @property
    def id(self) -> str:
        return f"measured-{self.gpu}-{self.name}"


@dataclass(frozen=True)
class Errors:
    reading: Reading
    allocated: float
    reserved: float
    #: Of the memory outside the allocator.
    outside: float
    seconds: float
    is_in_range: bool
    #: Whether the report says that its range may not hold.
    is_flagged: bool

    @property
    def holds(self) -> bool:
        return abs(self.allocated) <= (WITH_CONVOLUTIONS if self.reading.has_convolutions else OF_A_PEAK)


def load() -> list[Reading]:
    return [Reading(**fields) for fields in json.loads((FOLDER / "readings/models.json").read_text())]


def _calls() -> dict[str, dict[str, Any]]:
    calls: dict[str, dict[str, Any]] = json.loads((FOLDER / "readings/operators.json").read_text())
    return calls


def ids() -> list[str]:
    return [reading.id for reading in load()] + [OPERATORS_ID] * bool(_calls())


def compare(runner: Runner, reading: Reading) -> Errors:
    printed, timing = runner.timed(STACK, reading.gpu, [str(FOLDER / "workloads/models.py"), reading.name])
    timer = timing["timers"][-1]
    ours = json.loads(printed.splitlines()[-1])[reading.name]
    names = "allocated", "reserved", "outside", "seconds"
    return Errors(
        reading,
        is_in_range=timer["low"] <= reading.seconds * ours["steps"] <= timer["high"],
        is_flagged="doubts" in timing or "at_least" in timing,
        **{name: ours[name] / getattr(reading, name) - 1 for name in names},
    )


def check_models(runner: Runner, readings: Sequence[Reading], page: Path | None) -> bool:
    """The mean of the times is checked, and the table is written, only if every case was run."""
    results = []
    with ThreadPoolExecutor(2) as pool:
        for each in pool.map(partial(compare, runner), readings):
            line = f"allocated {each.allocated:+.3%}, reserved {each.reserved:+.1%}, time {each.seconds:+.1%}"
            console.case(each.reading.id, line, is_expected=each.holds, details=None)
            results.append(each)
    peaks_hold = all(each.holds for each in results)
    if len(readings) < len(load()):
        return peaks_hold

    error = mean(abs(each.seconds) for each in results if each.reading.is_left_out)
    text, times_hold = _table_of_models(results), error <= OF_THE_TIMES
    console.case("measured", f"the mean error left out is {error:.1%}", is_expected=times_hold, details=text)
    _write(page, "models", text)
    return peaks_hold and times_hold


def _table_of_models(results: Sequence[Errors]) -> str:
    rows = defaultdict(list)
    for each in sorted(results, key=lambda it: (not it.reading.is_left_out, it.reading.has_convolutions)):
        answers = ["yes" if it else "no" for it in (each.reading.is_left_out, each.reading.has_convolutions)]
        rows[" | ".join([f"`{each.reading.gpu}`", *answers])].append(each)
    lines = [
        "| Card | Left out | Convolutions | Cases | Allocated: exact | Worst | Reserved: exact | Worst "
        "| Context: worst | Time: mean error | Worst | In the range | Outside it, with no warning |",
        "|---|---|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for name, some in rows.items():
        allocated, reserved, outside, times = (
            [getattr(it, key) for it in some] for key in ("allocated", "reserved", "outside", "seconds")
        )
        cells = [
            name,
            len(some),
            *(f"{errors.count(0)} | {max(errors, key=abs):+.2%}" for errors in (allocated, reserved)),
            f"{max(outside, key=abs):+.0%}",
            f"{mean(map(abs, times)):.1%} | {max(times, key=abs):+.0%}",
            sum(it.is_in_range for it in some),
            sum(not (it.is_in_range or it.is_flagged) for it in some),
        ]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def operators(runner: Runner, groups: Sequence[str] = ()) -> dict[str, tuple[int, float]]:
    """For each call in these groups, or in all, the error of its bytes and the relative error of its time."""
    real = _calls()
    program = [str(FOLDER / "workloads/operators.py"), *(groups or dict.fromkeys(map(_group, real)))]
    return {
        name: (ours["requested"] - real[name]["requested"], ours["seconds"] / real[name]["seconds"] - 1)
        for line in runner.output(STACK, ["--gpu", "h100"], program).splitlines()
        for name, ours in json.loads(line).items()
    }


def check_operators(runner: Runner, page: Path | None) -> bool:
    errors, groups = operators(runner), defaultdict(list)
    for name, pair in errors.items():
        groups[_group(name).replace("_", " ").capitalize()].append(pair)
    lines = [
        "| Operators | Calls | Memory: exact | Within 8 MiB | Time: median error |",
        "|---|--:|--:|--:|--:|",
    ]
    for name, pairs in groups.items():
        sizes, times = ([abs(each) for each in column] for column in zip(*pairs, strict=True))
        close = sum(size <= CLOSE for size in sizes)
        lines.append(f"| {name} | {len(sizes)} | {sizes.count(0)} | {close} | {median(times):.0%} |")
    share = mean(abs(size) <= CLOSE for size, _ in errors.values())
    text, holds = "\n".join(lines), share >= CLOSE_SHARE
    console.case(OPERATORS_ID, f"{share:.0%} take the memory that they did", is_expected=holds, details=text)
    _write(page, "operators", text)
    return holds


def _group(name: str) -> str:
    return name.partition(":")[0]


def _write(page: Path | None, subject: str, text: str) -> None:
    if page:
        table.write(page, text, MARKER.format(subject, "from"), MARKER.format(subject, "up to"))
