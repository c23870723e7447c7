"""Notebooks under `run`, and the commands as functions, as a notebook calls them."""

import importlib.util
import json
import sys

import pytest
import vramscope
from conftest import TINY_LLAMA

ALLOCATE = "\n\nkept = torch.empty(size << 20, dtype=torch.uint8, device='cuda')"


def notebook(cli, *cells, name="work/train.ipynb"):
    content = [{"cell_type": "markdown", "source": ["# Title"]}]
    content += [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    return cli.write(name, json.dumps({"nbformat": 4, "cells": content}))


def run(cli, *command):
    return cli("run", "--gpu", "t4", "--json", cli.report, "--", *command)


def test_a_notebook_runs_in_its_folder_and_its_lines_are_named_by_cell(cli):
    cli.write("work/beside.py", "size = 64")
    notebook(cli, "import asyncio, torch\nfrom beside import size\nawait asyncio.sleep(0)", ALLOCATE)
    outcome = run(cli, "work/train.ipynb")
    site = outcome.device["top_sites"][0]
    assert (outcome.status, site["file"], site["line"]) == (0, "work/train.ipynb:cell 3", 3), outcome.stderr


def test_a_cell_that_runs_out_is_named(cli):
    outcome = run(cli, sys.executable, notebook(cli, "import torch\nsize = 20_000", ALLOCATE))
    assert (outcome.status, outcome.run["ooms"][0]["file"]) == (3, "work/train.ipynb:cell 3")


def test_magics_run_where_ipython_is_installed(cli):
    outcome = run(
        cli, notebook(cli, "import torch\n%env SIZE=8\nfound = !echo $SIZE", "size = int(found[0])", ALLOCATE)
    )
    if importlib.util.find_spec("IPython"):
        assert (outcome.device["peak_allocated"], outcome.device["top_sites"][0]["line"]) == (8 << 20, 3)
    else:
        assert (outcome.status, "pip install ipython" in outcome.stderr) == (1, True)


def test_the_value_that_a_cell_shows_is_kept_as_in_jupyter(cli):
    make = "torch.empty(64 << 20, dtype=torch.uint8, device='cuda')"
    outcome = run(cli, notebook(cli, "import torch", f"{make};", make, make))
    assert outcome.device["peak_allocated"] == 128 << 20


def test_a_file_that_is_no_notebook_is_refused(cli):
    run(cli, "absent.ipynb").assert_error(2, "no notebook absent.ipynb")
    outcome = run(cli, cli.write("broken.ipynb", "{"))
    assert (outcome.status, "Traceback" in outcome.stderr, "as a notebook" in outcome.stderr) == (
        1,
        False,
        True,
    )


def test_run_returns_the_report_and_relays_what_the_program_prints(cli, capsys):
    script = cli.write("train.py", f"import torch\nsize = 20_000\nprint('<b>started')\n{ALLOCATE}")
    report = vramscope.run(["python", script], gpu="t4")
    printed = capsys.readouterr().out
    assert (report.runs[0].verdict, "<b>started" in printed, "Does not fit" in printed) == (
        "oom",
        True,
        False,
    )
    assert "Does not fit" in report._repr_html_()
    with pytest.raises(ValueError, match="no program absent"):
        vramscope.run("absent --flag", gpu="t4")


def test_plan_takes_a_model_or_a_command(cli):
    model = cli.write("config.json", json.dumps(TINY_LLAMA))
    found = vramscope.plan(model, "l4", tokens="1M", length=512, global_batch=1, count=1, price={"l4": 0.5})
    assert found.plans[0].dollars.likely > 0
    with pytest.raises(ValueError, match=r"no \{TP\}"):
        vramscope.plan(gpu="l4", command=[sys.executable, "train.py"], vary={"TP": [1, 2]})


def test_serve_passes_its_flags_on():
    with pytest.raises(ValueError, match="do not divide into 2 stages"):
        vramscope.serve("model", "l4", count=3, engine_flags="-pp 2")
