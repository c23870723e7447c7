"""`scripts/validate`: a few published cases, the table in the docs, and the comparison on a real card."""

import dataclasses
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, VRAMSCOPE, Outcome

sys.path.insert(0, str(ROOT))

from validation import card, cases, comparison, outside, stacks, table
from validation.cases import KnownMiss, Result
from validation.comparison import Agreement
from validation.runs import Run

CASES = cases.load()
BY_ID = {case.id: case for case in CASES}
SWIGLU = BY_ID["liger-swiglu-full-1024"]
#: A case with round figures, for the rules.
ROUND = dataclasses.replace(SWIGLU, published={"allocated": 1000, "reserved": 2000}, tolerance=0.01)
MISSED = dataclasses.replace(ROUND, known_miss=KnownMiss(error=0.1, reason="A workspace is missing."))


@pytest.fixture
def oldest():
    """An interpreter with torch 2.6, which most of the figures belong to."""
    python = ROOT / ".venv-oldest/bin/python"
    if not python.exists():
        pytest.skip("the published cases need torch 2.6. Run `scripts/setup oldest`")
    return python


class Clone:
    """A copy of what `scripts/validate` uses. Its `scripts/setup` links the installed vramscope."""

    def __init__(self, scratch):
        self.root, self.cache = scratch / "my clone", scratch / "cache"
        self.page = self.root / "docs/accuracy.md"
        shutil.copytree(ROOT / "validation", self.root / "validation")
        # Those take minutes, and need libraries of their own.
        for name in ("clusters/cases", "serving/caches", "serving/speeds", "readings/models"):
            (self.root / f"validation/{name}.json").write_text("[]")
        (self.root / "validation/readings/operators.json").write_text("{}")
        for name in ("scripts/validate", "docs/accuracy.md"):
            (self.root / name).parent.mkdir()
            shutil.copy(ROOT / name, self.root / name)
        link = ["ln", "-sfn", str(Path(VRAMSCOPE).parent.parent), str(self.root / ".venv")]
        self.script(self.root / "scripts/setup", shlex.join(link))

    @staticmethod
    def script(path, line):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{line}\n")
        path.chmod(0o755)

    def use_as_stack(self, python, stack):
        environment = self.cache / "vramscope/stacks" / stack
        self.script(environment / "bin/python", f'exec {shlex.quote(str(python))} "$@"')
        shutil.copy(ROOT / f"validation/stacks/{stack}.txt", environment / "requirements.txt")

    def use_workload(self, source, **fields):
        """Leaves one case, `mine`, which runs this source."""
        (self.root / "validation/workloads/mine.py").write_text(source)
        case = dataclasses.asdict(dataclasses.replace(SWIGLU, id="mine", command="mine.py", **fields))
        del case["known_miss"]
        (self.root / "validation/cases.json").write_text(json.dumps([case]))
        (self.root / "validation/outside_allocator.json").write_text("[]")
        (self.root / "validation/steps.json").write_text("[]")

    def validate(self, *arguments, machine=()):
        """`machine` is the flags of a virtual GPU that takes the place of a real one."""
        outer = [VRAMSCOPE, "run", *machine, "--allow-writes", "--"] if machine else []
        done = subprocess.run(
            [*outer, sys.executable, self.root / "scripts/validate", *arguments],
            cwd=self.root.parent,
            env={**os.environ, "XDG_CACHE_HOME": str(self.cache)},
            capture_output=True,
            text=True,
            timeout=600,
        )
        return Outcome(done.returncode, done.stdout, done.stderr, None)


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path)


def test_published_cases_hold_and_give_the_figures_in_the_docs(clone, oldest):
    # Only torch is imported by these, and the last is a job of 8 ranks.
    ids = ["liger-cross_entropy-full-4096", SWIGLU.id, "titan-llama3-8b-fsdp2-8-eager"]
    table.update(clone.page, CASES, {case_id: {} for case_id in ids})
    assert clone.page.read_text().count("No figure") == len(ids)
    clone.use_as_stack(oldest, SWIGLU.stack)

    outcome = clone.validate("--virtual", *ids)
    assert outcome.status == 0, outcome.stdout + outcome.stderr
    assert all(f"ok    {case_id}: holds" in outcome.stdout for case_id in ids)
    assert clone.page.read_text() == table.PAGE.read_text()


@pytest.mark.slow
def test_the_estimates_are_near_the_readings_and_give_the_figures_in_the_docs(clone, oldest):
    table.write(clone.page, "", outside.START, outside.END)
    clone.use_as_stack(oldest, "transformers-4.49")
    clone.use_as_stack(sys.executable, "transformers-5.13")
    outcome = clone.validate("outside")
    assert outcome.status == 0, outcome.stdout + outcome.stderr
    assert clone.page.read_text() == table.PAGE.read_text()


def test_a_real_card_runs_each_case_both_ways(clone, oldest):
    machine = ["--gpu", "rtx-3090", "--capacity", "20GiB"]
    outcome = clone.validate("swiglu", "fsdp2", "--python", oldest, machine=machine)
    assert outcome.status == 0, outcome.stdout + outcome.stderr
    (file,) = (clone.root / "results").iterdir()
    saved = json.loads(file.read_text())
    assert (saved["virtual_gpu"], saved["card"]["capacity"]) == ("rtx-3090", 20 << 30)
    assert [case["result"] for case in saved["cases"]] == ["agrees", "needs more cards", "needs more cards"]
    real, virtual = saved["cases"][0]["real"], saved["cases"][0]["virtual"]
    assert real["peaks"] == virtual["peaks"]
    assert real["peaks"]["allocated"] == SWIGLU.published["allocated"]
    assert real["versions"]["torch"].startswith("2.6")
    assert clone.page.read_text() == table.PAGE.read_text()
    assert not (clone.root / ".venv").exists()
    assert not (clone.cache / "vramscope/stacks").exists()


@pytest.mark.slow
def test_a_case_that_does_not_fit_the_real_card_is_reported_as_such(clone, oldest, tmp_path):
    output = tmp_path / "out/comparison.json"
    machine = ["--gpu", "t4", "--capacity", "4GiB"]
    outcome = clone.validate("geglu", "--python", oldest, "--output", output, machine=machine)
    assert "ok    liger-geglu-full-4096: does not fit" in outcome.stdout, outcome.stderr
    (case,) = json.loads(output.read_text())["cases"]
    assert (case["result"], case["real"]["verdict"], case["virtual"]["verdict"]) == (
        "does not fit",
        "oom",
        "oom",
    )


TWO_RANKS = """
import os, torch
from common import print_peaks
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
shard = torch.empty((64 << 20) // torch.distributed.get_world_size(), dtype=torch.uint8, device="cuda")
if torch.distributed.get_rank() == 0:
    print_peaks()
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_a_machine_with_enough_cards_runs_every_rank(clone, tmp_path):
    clone.use_workload(TWO_RANKS, ranks=2)
    output = tmp_path / "comparison.json"
    machine = ["--gpu", "l4", "--count", "2"]
    outcome = clone.validate("--python", sys.executable, "--output", output, machine=machine)
    (case,) = json.loads(output.read_text())["cases"]
    assert (case["result"], case["real"]["peaks"]["allocated"]) == ("agrees", 32 << 20), outcome.stdout


@pytest.mark.parametrize(
    ("source", "words"),
    [("import a_missing_library", "a_missing_library"), ("print('done')", "printed no peaks")],
    ids=["error", "silence"],
)
def test_a_workload_that_gives_no_figure_fails_and_says_why(clone, source, words):
    clone.use_workload(source)
    clone.use_as_stack(sys.executable, SWIGLU.stack)
    outcome = clone.validate("--virtual")
    assert outcome.status == 1
    assert "FAIL  mine: failed to run" in outcome.stdout
    assert words in outcome.stdout
    assert "**No figure.**" in clone.page.read_text()


def test_bad_usage_is_refused_before_anything_is_built(clone):
    clone.validate("swiglu", "lama9").assert_error(2, "`lama9`", "llama31-8b-prefill")
    clone.validate("--python", "no-such-python").assert_error(2, "no-such-python is not a program")
    clone.page.write_text("# Accuracy\n")
    clone.validate().assert_error(2, table.START)
    (clone.root / "validation/cases.json").write_text('[{"id": "alone"}]')
    clone.validate().assert_error(2, "cases.json is malformed", "title")
    assert not (clone.root / ".venv").exists()


def test_an_interpreter_without_torch_is_refused(clone, tmp_path):
    python = tmp_path / "bin/python"
    clone.script(python, f'exec {shlex.quote(sys.executable)} -S "$@"')
    python.with_name("vramscope").symlink_to(VRAMSCOPE)
    clone.validate("--python", python).assert_error(2, "No module named 'torch'", "--python")


def test_a_stack_is_built_once_and_again_when_its_requirements_change(tmp_path, monkeypatch):
    if not (stacks.TOOLS / "uv").exists():
        pytest.skip("uv is not in .venv. Run `scripts/setup`")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(stacks, "FOLDER", tmp_path)
    requirements = tmp_path / "stacks/empty.txt"
    requirements.parent.mkdir()
    requirements.write_text("# Nothing.\n")
    python = stacks.interpreter("empty")
    prefix = subprocess.check_output([python, "-c", "import sys; print(sys.prefix)"], text=True)
    assert prefix.strip() == str(tmp_path / "cache/vramscope/stacks/empty")

    mark = python.with_name("mark")
    mark.touch()
    stacks.interpreter("empty")
    assert mark.exists()
    requirements.write_text("# Still nothing.\n")
    assert stacks.interpreter("empty").exists()
    assert not mark.exists()


def test_every_case_has_its_own_id_a_workload_a_stack_and_a_source():
    assert len(BY_ID) == len(CASES)
    for case in CASES:
        assert Path(case.program[0]).is_file()
        assert (ROOT / f"validation/stacks/{case.stack}.txt").is_file()
        assert case.source.startswith("https://")
        assert case.published
        assert case.published.keys() <= {"allocated", "reserved"}


def test_the_table_in_the_docs_agrees_with_the_cases():
    figures = table.read(table.PAGE)
    assert table.split(table.PAGE)[1].strip() == table.render(CASES, figures), "Run scripts/validate."
    assert [case.id for case in CASES if not case.judge(figures[case.id]).is_expected] == []


def test_writing_one_case_changes_only_its_row(clone):
    before = clone.page.read_text().splitlines()
    table.update(
        clone.page, CASES, {SWIGLU.id: {"allocated": 2 * SWIGLU.published["allocated"], "reserved": 1}}
    )
    after = clone.page.read_text().splitlines()
    (changed,) = [new for old, new in zip(before, after, strict=True) if old != new]
    assert changed == (
        f"| [SwiGLU layer][{SWIGLU.id}] | allocated | 1,357,119,488 | 2,714,238,976 | +100.000% | 0.01% "
        "| **Miss.** |"
    )


def test_a_known_miss_stands_in_the_table_with_its_reason():
    first, second = table.render([MISSED], {MISSED.id: {"allocated": 950, "reserved": 2000}}).splitlines()[
        2:4
    ]
    assert first.endswith("| allocated | 1,000 | 950 | -5.000% | 1% | **Miss.** A workspace is missing. |")
    assert second == "|  | reserved | 2,000 | 2,000 | exact |  |  |"


@pytest.mark.parametrize(
    ("case", "allocated", "reserved", "result", "is_expected"),
    [
        (ROUND, 1005, 1990, Result.HOLDS, True),
        (ROUND, 1000, 1950, Result.MISS, False),
        (MISSED, 910, 2000, Result.KNOWN_MISS, True),
        (MISSED, 890, 2000, Result.WORSE, False),
        (MISSED, 1110, 2000, Result.WORSE, False),
        (MISSED, 995, 2000, Result.FIXED, False),
    ],
)
def test_a_miss_is_expected_only_as_it_was_recorded(case, allocated, reserved, result, is_expected):
    assert case.judge({"allocated": allocated, "reserved": reserved}) is result
    assert result.is_expected == is_expected


FITS = Run("fits", {"allocated": 1000, "reserved": 2000})
RESERVES_MORE = Run("fits", {"allocated": 1000, "reserved": 2100})
RUNS_OUT, CRASHES = Run("oom", error="CUDA out of memory."), Run("unknown", error="ImportError")


@pytest.mark.parametrize(
    ("case", "real", "virtual", "result", "is_expected"),
    [
        (ROUND, FITS, FITS, Agreement.AGREES, True),
        (ROUND, RESERVES_MORE, FITS, Agreement.DIFFERS, False),
        (MISSED, RESERVES_MORE, FITS, Agreement.KNOWN_MISS, True),
        (ROUND, RUNS_OUT, RUNS_OUT, Agreement.DOES_NOT_FIT, True),
        (MISSED, RUNS_OUT, FITS, Agreement.WRONG_VERDICT, False),
        (ROUND, FITS, RUNS_OUT, Agreement.WRONG_VERDICT, False),
        (ROUND, CRASHES, RUNS_OUT, Agreement.FAILED, False),
    ],
)
def test_the_virtual_run_is_judged_by_the_real_one(case, real, virtual, result, is_expected):
    assert comparison.judge(case, real, virtual) is result
    assert result.is_expected == is_expected


@pytest.mark.parametrize(
    ("name", "capability", "multiprocessors", "gpu"),
    [("NVIDIA H200", "9.0", 132, "h200"), ("Unlisted", "7.5", 30, "t4"), ("Unlisted", "10.1", 148, "b200")],
)
def test_a_real_card_gets_the_most_similar_listed_one(name, capability, multiprocessors, gpu):
    real = card.Card(name, capability, multiprocessors, capacity=8 << 30, count=1)
    assert card.most_similar(real, Path(VRAMSCOPE)) == gpu
