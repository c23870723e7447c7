"""How a run ended is decided by its processes, whatever the command's status says."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import VRAMSCOPE

slow = pytest.mark.slow

START = """
import atexit, os, sys, threading, traceback, torch
held = torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
def too_much(): return torch.empty(40 << 30, dtype=torch.uint8, device="cuda")
def bug(): raise FileNotFoundError("data/train.bin")
def caught(work, then):
    try: work()
    except Exception: then()
"""

TRAINING = """
import torch
model = torch.nn.Sequential(*[torch.nn.Linear(8192, 8192, bias=False, device="cuda") for _ in range(16)])
optimizer = torch.optim.AdamW(model.parameters())
def backward(width=8192): model(torch.ones(64, width, device="cuda")).sum().backward()
"""


def behind_tee(cli, source, *flags):
    cli.write("train.py", source)
    return cli.shell("python train.py 2>&1 | tee train.log", *flags)


def test_an_error_behind_tee_is_no_verdict_and_meets_no_budget(cli):
    outcome = behind_tee(cli, START + "bug()", "--budget", "1GiB")
    assert (outcome.status, outcome.run["verdict"], outcome.run["exit_code"]) == (1, "unknown", 0)
    assert outcome.run["error"] == "FileNotFoundError: data/train.bin"
    assert "could not be checked" in outcome.headline


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("os.kill(os.getpid(), 9)", "was killed"),
        ("os.kill(os.getpid(), 15)", "SIGTERM"),
        ("sys.exit(7)", "status 7"),
        ("sys.exit('no data')", "no data"),
        ("caught(bug, lambda: sys.exit(1))", "FileNotFoundError"),
        ("threading.Thread(target=bug).start()", "FileNotFoundError"),
    ],
)
@slow
def test_any_other_bad_end_behind_tee_is_named(cli, ending, error):
    outcome = behind_tee(cli, START + ending)
    assert (outcome.status, outcome.run["verdict"]) == (1, "unknown")
    assert error in outcome.run["error"]


RUNNING_OUT = {
    "printed": "caught(too_much, traceback.print_exc)",
    "in a future that nobody reads": (
        "from concurrent.futures import ThreadPoolExecutor\nThreadPoolExecutor().submit(too_much)"
    ),
    "at exit": "atexit.register(too_much)",
    "in a unit test": (
        "import unittest\nclass Case(unittest.TestCase):\n"
        "    def test_a(self): too_much()\n    def test_b(self): held + 1\nunittest.main()"
    ),
    "again and again": "while torch.cuda.max_memory_allocated() < 1 << 30: caught(too_much, print)",
}


@pytest.mark.parametrize(
    "ending", ["too_much()", *(pytest.param(code, id=name, marks=slow) for name, code in RUNNING_OUT.items())]
)
def test_running_out_behind_tee_does_not_fit(cli, ending):
    outcome = behind_tee(cli, START + ending)
    assert (outcome.status, outcome.run["verdict"]) == (3, "oom")
    assert outcome.run["needed_at_least"] > 40 << 30


@slow
@pytest.mark.parametrize("handling", ["raise", "print('skipped')"])
def test_a_search_counts_no_run_that_ran_out(cli, handling):
    source = f"""
        import sys, torch
        held = torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
        try: torch.empty(int(sys.argv[1]) << 30, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError: {handling}
    """
    cli.write("train.py", source)
    report = cli.shell("python train.py {B} | tee train.log", "--max", "B").report
    (maximum,) = report["maxima"]
    assert (maximum["largest"], maximum["bound"]) == (14, "memory")


def test_an_error_in_a_librarys_thread_leaves_a_caveat_and_the_verdict(cli):
    failing = "thread = threading.Thread(target=os.makedirs, args=['/']); thread.start(); thread.join()\n"
    outcome = cli.run(START + failing + "torch.empty(1, device='cuda')")
    (caveat,) = outcome.caveats("incomplete")
    assert (outcome.run["verdict"], "FileExistsError" in caveat["message"]) == ("fits", True)


@slow
def test_the_end_of_a_compile_worker_decides_nothing(cli):
    source = """
from torch._inductor.async_compile import AsyncCompile
pool = AsyncCompile.process_pool()
pool.submit(int).result()
pool.process.kill()
os._exit(0)
"""
    outcome = cli.run(START + source, env={"RANK": "0", "TORCHINDUCTOR_COMPILE_THREADS": "2"})
    assert (outcome.run["verdict"], outcome.caveats("incomplete")) == ("fits", [])


def test_a_budget_is_not_met_by_a_program_that_never_uses_the_gpu(cli):
    assert cli.run("pass", "--budget", "1GiB").status == 1


@pytest.mark.parametrize(
    "loop",
    [
        pytest.param("for epoch in range(10, 10): backward(); optimizer.step()", id="resumed at its end"),
        pytest.param(
            "for batch in range(8):\n    backward()\n    if batch % 16 == 15: optimizer.step()",
            id="fewer batches than it accumulates",
            marks=slow,
        ),
        pytest.param(
            "for batch in range(5):\n    try: backward(100); optimizer.step()\n    except RuntimeError: pass",
            id="every batch is bad",
            marks=slow,
        ),
    ],
)
def test_training_that_never_takes_a_step_says_so_in_the_headline(cli, loop):
    headline = cli.run(TRAINING + loop, gpu="t4").headline
    assert "as far as it ran" in headline
    assert "never took a step" in headline


@slow
def test_training_that_skips_every_batch_for_memory_does_not_fit(cli):
    loop = """
for batch in range(5):
    try: backward(); optimizer.step()
    except torch.OutOfMemoryError: torch.zeros(1, device="cuda")
"""
    assert cli.run(TRAINING + loop, gpu="t4").run["verdict"] == "oom"


@slow
def test_a_model_that_never_runs_says_so_in_the_headline(cli):
    source = """
        import glob, torch
        model = torch.nn.Linear(8192, 8192).cuda()
        for batch in torch.utils.data.DataLoader(glob.glob("images/*.jpg")): model(batch)
    """
    outcome = cli.run(source)
    assert (outcome.run["verdict"], "only the weights are counted" in outcome.headline) == ("tight", True)


@slow
def test_a_program_that_replaces_itself_has_ended_well_and_left_the_card(cli):
    ending = """
held = torch.empty(10 << 30, dtype=torch.uint8, device="cuda")
if len(sys.argv) == 1: os.execv(sys.executable, [sys.executable, "train.py", "again"])
"""
    outcome = cli.run(START + ending, gpu="t4")
    assert (outcome.run["verdict"], outcome.run["caveats"]) == ("fits", [])


@slow
def test_a_job_in_the_background_is_waited_for(cli):
    cli.write("train.py", START + "too_much()")
    assert cli.shell("nohup python train.py > train.log 2>&1 &").run["verdict"] == "oom"


@slow
def test_a_script_that_goes_on_after_a_failed_stage_says_so(cli):
    cli.write("first.py", "import no_such_package")
    cli.write("second.py", START)
    assert "no_such_package" in cli.shell("python first.py; python second.py").headline


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_vramscope(cli, sent):
    sleeper = "import os, time; os.setsid(); print(os.getpid(), flush=True); time.sleep(100)"
    command = [
        VRAMSCOPE,
        "run",
        "--gpu",
        "t4",
        "--",
        "sh",
        "-c",
        '"$0" -c "$1"; echo done',
        sys.executable,
        sleeper,
    ]
    env = {**os.environ, "TMPDIR": str(cli.folder.parent)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=cli.folder, env=env) as running:
        process = Path("/proc", running.stdout.readline().decode().strip(), "status")
        assert process.exists()
        running.send_signal(sent)
    for _ in range(300):
        time.sleep(0.1 * process.exists())
    assert not process.exists()
