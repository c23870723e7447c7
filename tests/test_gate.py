"""A check on every pull request: `diff --budget`, `run --keep`, `gate` and the action."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import vramscope
import yaml
from conftest import ROOT

MIB = 1 << 20
TRAIN = "import torch, sizes; kept = torch.empty(sizes.MIB << 20, dtype=torch.uint8, device='cuda')"


def saved(cli, name, peak, verdict="fits"):
    device = {"index": 0, "peak_allocated": peak * MIB, "peak_reserved": peak * MIB}
    vramscope.Report({"schema": 1, "runs": [{"verdict": verdict, "devices": [device]}]}).save(
        cli.folder / name
    )
    return name


@pytest.mark.parametrize(
    ("after", "verdict", "budget", "status", "words"),
    [
        (110, "fits", "10%", 0, "within the budget of 10%"),
        (111, "fits", "10%", 3, "growth is over the budget of 10%"),
        (111, "tight", "11MiB", 0, "within"),
        (112, "fits", "11MiB", 3, "over the budget of 11.0 MiB"),
        (50, "fits", "0%", 0, "within"),
        (50, "oom", "10%", 3, "runs out of memory"),
        (50, "unknown", "10%", 1, "could not be checked"),
    ],
)
def test_diff_fails_on_growth_beyond_its_budget(cli, after, verdict, budget, status, words):
    outcome = cli(
        "diff", saved(cli, "old.json", 100), saved(cli, "new.json", after, verdict), "--budget", budget
    )
    assert (outcome.status, words in " ".join(outcome.stdout.split())) == (status, True), outcome.stdout


@pytest.mark.parametrize("budget", ["-5%", "ten", "%"])
def test_a_budget_is_a_share_or_a_size(cli, budget):
    cli("diff", "a.json", "b.json", f"--budget={budget}").assert_error(2, "such as 10%")


def test_only_what_is_kept_outlasts_the_guard_and_nothing_is_deleted(cli, guard):
    for name in ("report.xml", "reports/old.txt", "reports/gone.txt", "model.pt"):
        cli.write(name, "before")
    script = """
        echo new >report.xml; echo new >reports/old.txt; rm reports/gone.txt
        echo new >model.pt; echo new >other.txt
        mkdir -p reports/deep out; echo new >reports/deep/a.txt; ln -s /etc/passwd reports/link
        echo new >draft; mv draft out/moved.json
    """
    kept = ["report.xml", cli.folder / "reports", "out/moved.json", "never.txt"]
    outcome = cli.shell(script, "--guard", guard, *(f"--keep={path}" for path in kept))
    files = {
        str(path.relative_to(cli.folder)): path.read_text()
        for path in cli.folder.rglob("*")
        if path.is_file()
    }
    changed = dict.fromkeys(
        ["report.xml", "reports/old.txt", "reports/deep/a.txt", "out/moved.json"], "new\n"
    )
    assert files == {**changed, "reports/gone.txt": "before", "model.pt": "before"}
    (missing,) = (each["message"] for each in outcome.run["caveats"] if "kept" in each["message"])
    assert "never.txt" in missing


@pytest.fixture
def project(cli, monkeypatch):
    """An absolute path leads to its code, as in an editable install. That reads a file which git ignores."""
    monkeypatch.setenv("PYTHONPATH", str(cli.folder / "src"))
    cli.write("train.py", TRAIN)
    cli.write("src/sizes.py", "MIB = 100 * int(open('data/scale').read())")
    cli.write("data/scale", "1")
    cli.write(".gitignore", "data")
    for words in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm base"):
        subprocess.run(["git", *words.split()], cwd=cli.folder, check=True)
    return cli


def gate(cli, base="HEAD", program="train.py"):
    return cli(
        "gate", base, "--gpu", "t4", "--budget", "10%", "--json", cli.report, "--", sys.executable, program
    )


def test_the_action_compares_the_base_with_the_change_in_the_summary(project, tmp_path):
    project.write("src/sizes.py", "MIB = 150")
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    (step,), summary = action["runs"]["steps"], tmp_path / "summary"
    given = {"command": "python 'train.py'", "gpu": "t4", "base": "HEAD"}
    inputs = {name: given.get(name, each.get("default")) for name, each in action["inputs"].items()}
    environment = {name: inputs[value.split(".")[1].rstrip(" }")] for name, value in step["env"].items()}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment |= {"GITHUB_STEP_SUMMARY": str(summary), "PATH": path}
    outcome = project("-eo", "pipefail", "-c", step["run"], program="bash", env=environment)
    assert outcome.status == 3, outcome.stderr
    assert all(words in summary.read_text() for words in ("grew by 50.0 MiB", "train.py:1", "budget of 5%"))
    assert subprocess.check_output(["git", "status", "--short"], cwd=project.folder) == b" M src/sizes.py\n"


def test_a_program_that_the_base_lacks_is_judged_alone(project):
    project.write("new.py", TRAIN)
    subprocess.run(["git", "add", "new.py"], cwd=project.folder, check=True)
    outcome = gate(project, program="new.py")
    assert (outcome.status, outcome.device["peak_allocated"]) == (0, 100 * MIB)
    assert "nothing to compare" in outcome.caveats("environment")[0]["message"]


def test_a_launch_script_that_the_base_lacks_is_judged_alone(project):
    project.write("new.sh", f"#!/bin/sh\nexec '{sys.executable}' train.py").chmod(0o755)
    subprocess.run(["git", "add", "new.sh"], cwd=project.folder, check=True)
    outcome = project("gate", "HEAD", "--gpu", "t4", "--json", project.report, "--", "./new.sh")
    assert (outcome.status, outcome.device["peak_allocated"]) == (0, 100 * MIB)


def test_a_new_file_that_the_base_can_do_without_does_not_skip_the_budget(project):
    project.write("src/sizes.py", "MIB = 200")
    project.write("settings.yaml", "")
    subprocess.run(["git", "add", "settings.yaml"], cwd=project.folder, check=True)
    command = [sys.executable, "train.py", "settings.yaml"]
    assert project("gate", "HEAD", "--gpu", "t4", "--budget", "5%", "--", *command).status == 3


def test_a_base_that_would_run_the_new_code_fails_the_gate(project):
    outcome = gate(project, program=project.folder / "train.py")
    assert (outcome.status, "working tree's file" in outcome.caveats("environment")[0]["message"]) == (
        1,
        True,
    )


def test_a_file_that_another_program_writes_meanwhile_is_left_alone(cli, guard):
    log = cli.write("logs/real.log", "")
    with subprocess.Popen(
        ["sh", "-c", "while :; do echo line; sleep 0.02; done"], stdout=log.open("a")
    ) as writer:
        before = log.stat().st_ino
        cli.shell(
            "sleep 0.2; echo dry >logs/real.log; echo new >logs/new.log", "--guard", guard, "--keep", "logs"
        )
        writer.kill()
    assert (log.stat().st_ino, "dry" in log.read_text()) == (before, False)
    assert (cli.folder / "logs/new.log").read_text() == "new\n"


def test_gate_needs_a_commit(project):
    gate(project, "no-such-branch").assert_error(2, "no commit no-such-branch", "fetch")


def test_gate_needs_a_repository(cli):
    gate(cli).assert_error(2, "needs a git repository")


def test_track_with_no_gpu_says_that_nothing_was_measured():
    with vramscope.track() as tracked:
        pass
    with pytest.warns(RuntimeWarning, match="nothing was measured.*vramscope run --gpu"):
        assert tracked.peak_allocated == 0
    assert "nothing was measured" in str(tracked.report)
