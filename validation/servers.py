"""Compares `serve` with real vLLM servers: the KV caches that they logged, and their benchmarks.

The constants of a server's speed were fitted to these benchmarks, by `crates/cost/examples/serving`. It reads
the engines that this records, and leaves the factor by which each estimate moves without its source.
"""

import json
import os
import re
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any

from . import FOLDER, ROOT, UsageError, console, table
from .runs import Runner

HOME = FOLDER / "serving"
START = "<!-- scripts/validate writes the servers from here. -->"
END = "<!-- scripts/validate writes the servers up to here. -->"
#: The largest mean error that holds for each figure.
LIMITS = {"per_token": 0.12, "tokens_per_s": 0.12, "first_token": 0.25}

Case = dict[str, Any]


def _read(name: str) -> Any:
    return json.loads((HOME / name).read_text())


def load() -> list[Case]:
    return [*_read("caches.json"), *_read("speeds.json")]


def _serve(runner: Runner, case: Case) -> Case:
    """The case, with the report's `serving` and the engine that the log describes."""
    if "users" in case:
        sizes = ("gpu", "count", "prompt_tokens", "new_tokens", "users", "requests")
        flags = [f"--{name.replace('_', '-')}={case[name]}" for name in sizes]
        model, stack, engine_flags = HOME / "configs" / case["config"], "vllm-0.36.0", case["engine_flags"]
    else:
        model, stack = ROOT / case["config"], f"vllm-{case['vllm']}"
        flags, engine_flags = [*case["flags"].split(), "--users=1"], case["engine_flags"].split()
    options = ["--python", str(runner.interpreter(stack)), "--offline", "--verbose", "--json", "-"]
    command = [str(runner.vramscope), "serve", str(model), *flags, *options, "--", *engine_flags]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    started = re.search(r'reply: (\{"type": "Started".*)', done.stderr)
    if done.returncode or not started:
        raise UsageError(f"{case['id']} did not start:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return case | {
        "serving": json.loads(done.stdout)["runs"][0]["serving"],
        "started": json.loads(started[1]),
    }


def _errors(case: Case, factors: dict[str, float] | None = None) -> dict[str, float]:
    (load,) = case["serving"]["speed"]["loads"]
    ours = {name: load[name] if name == "tokens_per_s" else load[name]["seconds"] for name in LIMITS}
    ours |= {name: ours[name] * factor for name, factor in (factors or {}).items()}
    return {name: ours[name] / case[name] - 1 for name in LIMITS if case[name]}


def check(runner: Runner, cases: Sequence[Case], page: Path | None) -> bool:
    """The limits are on means, so they are held, and the table is written, only if all were run."""
    holds, timed = True, []
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        for case in pool.map(lambda case: _serve(runner, case), cases):
            if "users" in case:
                timed.append(case)
                line = ", ".join(f"{name} {error:+.1%}" for name, error in _errors(case).items())
                console.case(case["id"], line, is_expected=True, details=None)
            else:
                tokens = case["serving"]["kv_cache_tokens"]
                error = tokens / case["kv_cache_tokens"] - 1
                holds &= (is_expected := abs(error) <= case["tolerance"])
                console.case(
                    case["id"], f"{tokens:,} tokens, {error:+.2%}", is_expected=is_expected, details=None
                )
    if len(timed) < len(_read("speeds.json")):
        return holds

    errors = list(map(_errors, timed))
    are_near, text = all(_mean(errors, name) <= limit for name, limit in LIMITS.items()), _table(timed)
    line = ", ".join(f"{name} {_mean(errors, name):.1%}" for name in LIMITS)
    console.case("servers", f"the mean errors are {line}", is_expected=are_near, details=text)
    if page:
        table.write(page, text, START, END)
        record(timed)
    return holds and are_near


def record(timed: Sequence[Case]) -> None:
    def line(case: Case) -> str:
        engine = {"started": case["started"], "kv_cache_tokens": case["serving"]["kv_cache_tokens"]}
        return f"{json.dumps(case['id'])}: {json.dumps(engine)}"

    (HOME / "engines.json").write_text("{\n" + ",\n".join(map(line, timed)) + "\n}\n")


def _mean(errors: Sequence[dict[str, float]], name: str) -> float:
    return mean(abs(each[name]) for each in errors if name in each)


def _cells(errors: Sequence[dict[str, float]], *names: str) -> list[str]:
    return [f"{_mean(errors, name):.0%}" if any(name in each for each in errors) else "" for name in names]


def _row(title: str, cases: Sequence[Case]) -> str:
    factors = _read("left_out.json")
    ours = _cells([_errors(case, factors[case["id"]]) for case in cases], *LIMITS)
    theirs = [
        {name: time / case[name] - 1 for name, time in case["aiconfigurator"].items() if case[name]}
        for case in cases
        if case.get("aiconfigurator")
    ]
    cells = [title, len(cases), *ours, len(theirs), *_cells(theirs, "per_token", "first_token")]
    return f"| {' | '.join(map(str, cells))} |"


def _table(timed: Sequence[Case]) -> str:
    sources = dict.fromkeys(case["source_group"] for case in timed)
    lines = [
        "| Source | Cases | Each token | Throughput | First token "
        "| aiconfigurator: cases | Each token | First token |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
        *(_row(name, [case for case in timed if case["source_group"] == name]) for name in sources),
        _row("Those that aiconfigurator answers", [case for case in timed if case.get("aiconfigurator")]),
        _row("**All**", timed),
    ]
    return "\n".join(lines)
