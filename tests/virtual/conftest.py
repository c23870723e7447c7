"""These tests run on the virtual GPU, inside `vramscope run --gpu h100 --count 2`."""

import importlib
import json
import os
import runpy
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from vramscope import _core


@pytest.fixture
def failed_rules(monkeypatch):
    """The operators whose rule for the clock has raised an error during the test."""
    torch.cuda.init()
    clock, failed = importlib.import_module("_vramscope._agent.timing.clock"), set()
    describe = clock.describe

    def note(name, *args, **kwargs):
        if "rule for it raised" in name:
            failed.add(name)
        return describe(name, *args, **kwargs)

    monkeypatch.setattr(clock, "describe", note)
    return failed


@pytest.fixture
def journal():
    """Returns the caveats for what was recorded since it was last called, as vramscope judges it."""
    torch.cuda.init()
    (path,) = Path(os.environ["VRAMSCOPE_RECORD"]).glob(f"*-{os.getpid()}.journal")

    def caveats(lines):
        entries = list(map(json.loads, lines))
        places = {entry["id"]: entry["origin"]["user"] for entry in entries if entry["type"] == "Origin"}
        found = [entry for entry in entries if entry["type"] == "Found"]
        facts = [(entry["fact"], entry["line"] or places.get(entry["origin"])) for entry in found]
        run = {
            "devices": [{"capacity": torch.cuda.get_device_properties(0).total_memory}],
            "ooms": [{} for entry in entries if entry["type"] == "Oom"],
        }
        return json.loads(_core.judge(json.dumps(run), json.dumps(facts), False, False, False))["caveats"]

    with path.open() as lines:
        lines.read()
        yield lambda: caveats(lines)


@pytest.fixture
def flagged(journal):
    """Returns the kinds of those caveats."""
    return lambda: {caveat["kind"] for caveat in journal()}


@dataclass
class Program:
    lines: list
    variables: dict
    #: The line, the message and the weight of each `unknown_value` caveat.
    caveats: list

    def marked(self, *words):
        """The lines that end in one of these comments."""
        return {number for number, line in enumerate(self.lines, 1) if line.partition("  # ")[2] in words}

    def named(self, words="", decisive=(True, False)):
        return {line for line, message, weight in self.caveats if words in message and weight in decisive}


@pytest.fixture
def program(journal, tmp_path):
    """Runs source as a file of its own, in which `unknown(*shape)` gives floats that no kernel computed."""

    def run(source):
        path = tmp_path / "program.py"
        path.write_text(textwrap.dedent(source).lstrip("\n"))
        given = {"torch": torch, "unknown": lambda *shape: torch.empty(shape, device="cuda")}
        variables = runpy.run_path(str(path), given)
        caveats = [
            (caveat["line"], caveat["message"], caveat.get("decisive", False))
            for caveat in journal()
            if (caveat["kind"], caveat["file"]) == ("unknown_value", str(path))
        ]
        return Program(path.read_text().splitlines(), variables, caveats)

    return run
