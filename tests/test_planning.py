"""The largest size that fits, lists of cards, suggestions, and `fit` from Python."""

import csv
import os
import subprocess
import sys

import pytest
import vramscope
from conftest import TINY_LLAMA, VRAMSCOPE

FINISHED = ("fits", "tight")
TRAINING = ("--capacity", "2GiB", "--mode", "train")


@pytest.mark.parametrize("axis", ["batch", pytest.param("length", marks=pytest.mark.slow)])
def test_the_largest_fits_and_the_next_does_not(cli, axis):
    found = cli.fit(TINY_LLAMA, *TRAINING, "--max", axis)
    largest, (maximum,) = found.report[f"max_{axis}"], found.report["maxima"]
    assert (found.status, maximum["bound"]) == (0, "memory")
    assert f"is {largest}." in found.stdout

    both = cli.fit(TINY_LLAMA, *TRAINING, f"--{axis}", f"{largest},{largest + 1}").report["runs"]
    assert both == found.report["runs"]
    assert (both[0]["verdict"] in FINISHED, both[1]["verdict"]) == (True, "oom")

    smaller = (2 << 30) - maximum["margin"]
    careful = cli.fit(TINY_LLAMA, *TRAINING, "--capacity", smaller, f"--{axis}", maximum["careful"])
    assert careful.run["verdict"] in FINISHED
    assert largest / 3 < maximum["careful"] < largest


@pytest.mark.slow
def test_a_table_of_positions_ends_the_search_on_every_card(cli):
    found = cli.fit({"model_type": "gpt2", "n_layer": 1}, "--max", "length", gpu="t4,h100").report
    answers = [(each["gpu"]["id"], each["largest"], each["bound"]) for each in found["maxima"]]
    assert answers == [("t4", 1024, "model"), ("h100", 1024, "model")]


PROGRAM = """
import sys
print("hello")
open("checkpoint", "w").close()
if not sys.argv[1].startswith("--rows="):
    sys.exit("usage: --rows=N")
import torch
rows = int(sys.argv[1].removeprefix("--rows="))
kept = torch.ones(rows, 25 << 20, device="cuda")
"""


def search(cli, name, *arguments):
    cli.write("train.py", PROGRAM)
    card = ("--capacity", "4GiB", "--json", cli.report)
    return cli("run", *card, "--max", name, "--", sys.executable, "train.py", *arguments)


def test_the_largest_batch_of_the_users_own_program(cli):
    found = search(cli, "BATCH", "--rows={BATCH}")
    # 100 MiB a row, beside a context of 508 MiB, and again with a margin of 512 MiB.
    assert (found.report["max_batch"], found.report["maxima"][0]["careful"]) == (35, 30)
    assert [(run["batch"], run["verdict"]) for run in found.report["runs"]] == [(35, "tight"), (36, "oom")]
    assert (found.status, found.stdout, (cli.folder / "checkpoint").exists()) == (0, "", False)


def test_a_search_that_cannot_start_says_why(cli):
    search(cli, "BATCH", "--rows=8").assert_error(2, "{BATCH}")
    broken = search(cli, "BATCH", "--size={BATCH}")
    assert (broken.status, "max_batch" in broken.report) == (1, False)
    assert "usage: --rows=N" in broken.run["error"]


@pytest.mark.slow
def test_each_card_of_a_list_gets_its_own_run(cli):
    work = (TINY_LLAMA, "--batch", 256, "--length", "4k")
    table = cli.fit(*work, "--csv", "-", gpu="t4,h100,v100")
    rows = [(row["gpu"], row["verdict"]) for row in csv.DictReader(table.stdout.splitlines())]
    assert rows == [("Tesla T4", "oom"), ("NVIDIA H100 80GB HBM3", "fits"), ("Tesla V100-SXM2-16GB", "oom")]
    assert (table.status, "Fits on 1 of 3 cards" in table.stderr) == (0, True)
    assert table.report["runs"][1]["devices"] == cli.fit(*work, gpu="h100").run["devices"]


WIDE = {**TINY_LLAMA, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4}


@pytest.mark.parametrize(
    ("flags", "first", "appended"),
    [
        ("--mode train --capacity 5GiB --batch 16", "--checkpointing", 1),
        pytest.param("--mode train --capacity 5GiB --batch 16", "--checkpointing", 4, marks=pytest.mark.slow),
        pytest.param("--mode train --capacity 2GiB --length 64", "--optimizer", 4, marks=pytest.mark.slow),
        pytest.param(
            "--capacity 1200MiB --length 64 --batch 2 --dtype fp32", "--dtype", 4, marks=pytest.mark.slow
        ),
    ],
)
def test_every_suggestion_fits_when_appended(cli, flags, first, appended):
    failed = cli.fit(WIDE, *flags.split())
    suggestions = failed.run["suggestions"]
    assert (failed.status, suggestions[0]["flags"][0]) == (3, first), failed.stdout
    assert 1 < len(suggestions) <= 4
    for suggestion in suggestions:
        assert " ".join(suggestion["flags"]) in failed.stdout
        if "fsdp" in suggestion["flags"]:
            assert any("Rank 0 ran alone" in caveat["message"] for caveat in failed.caveats("estimated"))
    for suggestion in suggestions[-appended:]:
        again = cli.fit(WIDE, *flags.split(), *suggestion["flags"])
        assert again.run["verdict"] in FINISHED
        assert (
            max(device["peak_allocated"] for device in again.run["devices"]) == suggestion["peak_allocated"]
        )


def test_a_suggestion_whose_run_fails_is_reported(cli, installation):
    source = """
        from .causal import Causal

        class Picky(Causal):
            def feed(self, plan, model):
                if plan.job.dtype == "bfloat16":
                    raise RuntimeError("this model needs float32")
                return super().feed(plan, model)

        FAMILY = Picky()
    """
    installation.add_family("picky", source)
    # Its weights are in a table, which quantization leaves as it is.
    config = {**TINY_LLAMA, "vocab_size": 1 << 18, "tie_word_embeddings": True}
    flags = ("--task", "picky", "--dtype", "fp32", "--length", 1, "--capacity", "900MiB")
    outcome = cli.fit(config, *flags, program=installation.program)
    (caveat,) = [each["message"] for each in outcome.caveats("environment") if "bfloat16" in each["message"]]
    assert caveat.startswith("With --dtype bfloat16 the run failed")
    assert "this model needs float32" in caveat
    assert "None of the usual changes" not in outcome.stdout


@pytest.mark.slow
def test_the_answer_does_not_depend_on_the_cores_and_no_cell_runs_twice(cli):
    work = (WIDE, "--mode", "train", "--capacity", "5GiB", "--batch", "16,32", "--verbose")
    alone = cli.fit(*work, launcher=["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))])
    together = cli.fit(*work)
    assert "up to 1 cells" in alone.stderr
    assert together.report == alone.report
    # Each cell, each again with no limit, and each candidate.
    assert alone.stderr.count('"type": "Done"') == 4 + alone.stderr.count(" s  with --")


@pytest.mark.slow
def test_fragmentation_is_answered_with_an_allocator_setting(cli):
    largest = cli.fit(TINY_LLAMA, *TRAINING, "--max", "batch").report["max_batch"]
    flags = (TINY_LLAMA, *TRAINING, "--batch", largest + 1)
    first = cli.fit(*flags).run["suggestions"][0]
    assert first["flags"] == ["--alloc-conf", "expandable_segments:True"]
    assert cli.fit(*flags, *first["flags"]).device["peak_reserved"] == first["peak_reserved"]


@pytest.mark.slow
def test_fit_from_python_gives_the_same_report_beside_an_imported_torch(cli):
    import torch

    torch.cuda.is_available()
    shown = cli.fit(
        TINY_LLAMA, "--mode", "train", "--capacity", "600MiB", "--checkpointing", "--no-suggestions"
    )
    config = cli.folder / "config.json"
    report = vramscope.fit(
        config, "a100-80gb", mode="train", capacity=600 << 20, checkpointing=True, no_suggestions=True
    )
    assert report.to_dict() == shown.report
    assert (report.runs[0].verdict, report["runs"][0]["suggestions"]) == ("oom", [])
    assert str(report) == shown.stdout.rstrip()
    with pytest.raises(ValueError, match="Did you mean h100"):
        vramscope.fit(config, gpu="h101")


def test_bash_completes_flags_and_cards():
    script = """
        source <("$0" completions bash)
        COMP_WORDS=(vramscope fit "$@") COMP_CWORD=$(($# + 1))
        _vramscope vramscope "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}"
    """

    def complete(*words):
        return subprocess.check_output(["bash", "-c", script, VRAMSCOPE, *words], text=True).split()

    assert complete("--gpu", "h1") == ["h100", "h100-pcie", "h100-nvl"]
    assert complete("--check") == ["--checkpointing"]
