"""`run` with no `--gpu`. A dry run around it supplies the card that it takes for real."""

import sys
import textwrap

import pytest
import vramscope
from conftest import VRAMSCOPE

slow = pytest.mark.slow
GIB = 1 << 30
HIDDEN = ["env", "VRAMSCOPE_HIDE_PIDS=1"]

START = """
import ctypes, subprocess, sys, time, torch
cuda = ctypes.CDLL(None)
def hold(gib): return torch.empty(gib << 30, dtype=torch.uint8, device="cuda")
def take_directly(gib):
    pointer = ctypes.c_void_p()
    assert cuda.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(gib << 30)) == 0
    return pointer
def start_neighbour(gib):
    code = f"import torch; x = torch.empty({gib} << 28, device='cuda'); print(flush=True); open(0).read()"
    neighbour = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    neighbour.stdout.readline()
    return neighbour
def print_context():
    free, total = torch.cuda.mem_get_info()
    print(total - free - torch.cuda.memory_reserved())
"""


def measure(cli, source, through=()):
    program = [sys.executable, cli.write("train.py", START + textwrap.dedent(source))]
    inner = [VRAMSCOPE, "run", "--json", cli.report, "--", *program]
    return cli("run", "--gpu", "t4", "--allow-writes", "--", *through, *inner)


def outside(device):
    return device["context"], device.get("context_measured", False), device.get("outside_allocator")


def said(outcome):
    return " ".join(outcome.stderr.split())


@pytest.mark.parametrize("through", [pytest.param([], marks=slow), HIDDEN], ids=["listed", "hidden"])
def test_the_programs_own_memory_is_measured_and_never_blamed_on_others(cli, through):
    outcome = measure(cli, "held = hold(1)\nprint_context()\ntake_directly(10)\nhold(6)", through)
    assert outside(outcome.device) == (outcome.printed, True, 10 * GIB)
    (oom,) = outcome.run["ooms"]
    assert (oom["cause"], oom["process"]) == ("outside_allocator", 11 * GIB + outcome.printed)
    assert "This process itself held" in said(outcome)


@slow
@pytest.mark.parametrize("through", [[], HIDDEN], ids=["listed", "hidden"])
def test_a_neighbour_is_blamed_for_what_it_holds(cli, through):
    outcome = measure(cli, "neighbour = start_neighbour(10)\nheld = hold(1)\nhold(6)", through)
    (oom,) = outcome.run["ooms"]
    assert (oom["cause"], oom["process"]) == ("other_processes", GIB + outcome.device["context"])


def test_what_a_program_outside_the_run_holds_is_not_spare():
    """A run within a dry run cannot have such a neighbour, so its report is written here."""
    mib = 1 << 20
    device = {
        "capacity": 81_079 * mib,
        "context": 518 * mib,
        "context_measured": True,
        "peak_reserved": 5 * GIB,
    }
    oom = {"cause": "other_processes", "capacity": 81_079 * mib, "process": 5638 * mib, "free": 3 * GIB}
    report = vramscope.Report({"schema": 1, "runs": [{"verdict": "oom", "devices": [device], "ooms": [oom]}]})
    assert "other programs 70.67 GiB when it ran out spare 3.00 GiB" in " ".join(str(report).split())


@slow
def test_where_no_process_is_listed_nothing_is_guessed(cli, odd_cards):
    outcome = measure(cli, "held = hold(1)\ntake_directly(10)\nhold(6)", odd_cards("u"))
    assert outside(outcome.device)[1:] == (False, None)
    assert "context is an estimate" in outcome.caveats("unmeasured")[0]["message"]
    assert outcome.run["ooms"][0]["cause"] == "outside_allocator"
    assert "do not show whether by other processes" in said(outcome)


@slow
def test_what_comes_before_the_first_tensor_is_not_called_the_context(cli):
    outcome = measure(cli, "take_directly(3)\nheld = hold(1)\nprint_context()")
    context, is_measured, beyond = outside(outcome.device)
    assert (context + beyond, is_measured) == (outcome.printed, False)


@slow
def test_memory_that_is_given_back_before_the_end_is_seen(cli):
    source = """
        hold(12)
        torch.cuda.empty_cache()
        pointer = take_directly(5)
        for _ in range(50):
            time.sleep(0.1)
            hold(1)
        cuda.cudaFree(pointer)
    """
    device = measure(cli, source).device
    assert device["outside_allocator"] == 5 * GIB
    assert 17 * GIB + device["context"] - device["never_together"] == device["capacity"]


@slow
def test_a_mig_instance_is_measured_and_its_running_out_is_recognised(cli, odd_cards):
    outcome = measure(cli, "held = hold(1)\nprint_context()\nhold(14)", odd_cards("m"))
    assert (outside(outcome.device), outcome.run["verdict"]) == ((outcome.printed, True, 0), "oom")
