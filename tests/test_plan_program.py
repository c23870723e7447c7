"""`plan --vary`, over the user's own program."""

import sys

import pytest

PROGRAM = """
import sys, torch
batch, dtype = int(sys.argv[1]), getattr(torch, sys.argv[2])
if dtype == torch.float64:
    torch.nn.Linear(-1, 1)
model = torch.nn.Linear(4096, 4096, device="cuda", dtype=dtype)
optimizer = torch.optim.AdamW(model.parameters())
while True:
    model(torch.empty(batch, 1024, 4096, device="cuda", dtype=dtype)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def vary(cli, *variables, words=("{BATCH}", "{DTYPE}")):
    flags = [f"--vary={each}" for each in variables]
    command = [sys.executable, cli.write("train.py", PROGRAM), *words]
    return cli("plan", "--gpu", "l4", *flags, "--json", cli.report, "--", *command)


def test_those_that_fit_are_ranked_by_the_time_for_the_same_work(cli):
    found = vary(cli, "BATCH=1,8,4096,8192", "DTYPE=float32,bfloat16")
    ranked = [(each["values"]["DTYPE"], each["values"]["BATCH"]) for each in found.report["plans"]]
    assert (found.status, ranked[:2], len(ranked)) == (0, [("bfloat16", "8"), ("bfloat16", "1")], 4)
    assert found.report["plans"][1]["work"] == pytest.approx(1 / 8)
    search = found.report["search"]
    assert ([each["verdict"] for each in search["rejected"]], search["skipped"]) == (["oom", "oom"], 2)
    assert "train.py' 8 bfloat16" in found.stdout


def test_a_layout_that_the_program_refuses_is_reported(cli):
    found = vary(cli, "BATCH=1", "DTYPE=float64,float32")
    (refused,) = found.report["search"]["rejected"]
    assert (found.status, refused["values"]["DTYPE"], "negative dimension" in refused["error"]) == (
        0,
        "float64",
        True,
    )
    assert "refused: RuntimeError" in found.stdout


def test_if_all_fail_it_gives_the_first_error(cli):
    found = vary(cli, "BATCH=1,2", "DTYPE=float64")
    assert (found.status, found.report["plans"]) == (1, [])
    assert found.stdout.startswith("Every run failed. With BATCH=1 DTYPE=float64: RuntimeError")


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (["TP=1,2"], "no {TP}"),
        (["BATCH=1", "BATCH=2"], "twice"),
        (["BATCH"], "TP=1,2,4"),
        (["BATCH="], "BATCH"),
    ],
)
def test_variables_that_make_no_sense_are_refused(cli, variables, words):
    vary(cli, *variables).assert_error(2, words)
