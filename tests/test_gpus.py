"""The listed cards, card files, and `gpus --measure`, whose real card is here a virtual one."""

import csv
import json
import sys

import pytest
import torch
import vramscope
from conftest import TINY_LLAMA, VRAMSCOPE
from vramscope._agent import environment

MIB = 1 << 20
A30 = {"schema": 1, "name": "NVIDIA A30", "capability": "8.0", "multiprocessors": 56, "capacity": "24 GiB"}
PROPERTIES = """
    import json, torch
    it = torch.cuda.get_device_properties(0)
    # CUB, which sorts, refuses a card that none of torch's code was built for.
    torch.rand(1 << 20, device="cuda").sort()
    capability = f"{it.major}.{it.minor}"
    print(json.dumps([it.name, capability, it.multi_processor_count, it.total_memory, it.L2_cache_size]))
"""


def listed(cli):
    return {card["id"]: card for card in json.loads(cli("gpus", "--json", "-").stdout)["gpus"]}


def card_file(cli, file="card.json", **changes):
    return cli.write(file, json.dumps(A30 | changes))


def measure(cli, file, *flags, gpu="h100"):
    command = (VRAMSCOPE, "gpus", "--measure", file)
    return cli("run", "--gpu", gpu, "--allow-writes", "--json", cli.report, *flags, "--", *command)


def test_a_listed_card_is_what_torch_sees_and_an_unconfirmed_one_says_so(cli):
    card, outcome = listed(cli)["rtx-5080"], cli.run(PROPERTIES, gpu="5080")
    assert outcome.printed == [
        card[key] for key in ("name", "capability", "multiprocessors", "capacity", "l2")
    ]
    assert (outcome.run["verdict"], card["l2"]) == ("fits", 64 * MIB)
    assert "RTX 5080 are unconfirmed" in outcome.stderr


@pytest.mark.parametrize(
    ("target", "capability", "runs"),
    [
        ("sm_86", (8, 9), True),
        ("sm_86", (8, 0), False),
        ("sm_75", (7, 0), False),
        ("sm_90", (10, 0), False),
        ("sm_100", (10, 3), True),
        ("sm_100a", (10, 3), False),
        ("sm_100f", (10, 3), True),
        ("compute_90", (12, 0), True),
        ("compute_90a", (12, 0), False),
        ("compute_120", (7, 0), False),
    ],
)
def test_kernels_run_within_their_generation_and_ptx_on_any_later_card(target, capability, runs):
    assert environment.runs_on(target, capability) == runs


#: A card that the installed torch has no kernels for.
WITHOUT_KERNELS = "v100" if "sm_100" in torch._C._cuda_getArchFlags() else "b200"
needs_a_gap = pytest.mark.skipif(
    {"sm_70", "sm_100"} <= set(torch._C._cuda_getArchFlags().split()), reason="this torch covers every card"
)


@needs_a_gap
def test_a_torch_with_no_kernels_for_the_card_is_in_the_headline(cli):
    headline = cli.run("import torch; torch.ones(1, device='cuda')", gpu=WITHOUT_KERNELS).headline
    assert all(words in headline for words in ("no kernels", WITHOUT_KERNELS.upper(), "pip install"))


@needs_a_gap
def test_fit_takes_files_in_a_list_and_flags_only_the_card_without_kernels(cli):
    name = '=1+1 <script>alert("é")</script>'
    card_file(cli, name=name, context="400 MiB")
    outputs = ("--csv", "out.csv", "--html", "out.html")
    outcome = cli.fit(TINY_LLAMA, *outputs, gpu=f"l4,card.json,{WITHOUT_KERNELS}")
    runs = outcome.report["runs"]
    assert runs[1]["gpu"] == {"id": "card.json", "name": name, "capacity": 24 << 30, "count": 1}
    assert runs[1]["devices"][0]["context"] == 400 * MIB
    assert [any(each.get("decisive") for each in run["caveats"]) for run in runs] == [False, False, True]
    assert "no kernels" in " ".join(outcome.stdout.split("\n\n")[0].split())
    assert list(csv.DictReader((cli.folder / "out.csv").read_text().splitlines()))[1]["gpu"] == "'" + name
    assert "<script>alert" not in (cli.folder / "out.html").read_text()


def test_a_card_file_reaches_a_child_in_another_folder(cli):
    card = json.dumps(A30 | {"capability": 12.1, "l2": "24 MiB"}, indent=2)
    (cli.folder / "my card, mine").write_text(card, encoding="utf-16", newline="\r\n")
    script = cli.write("properties.py", PROPERTIES)
    outcome = cli.shell(f"cd / && python '{script}'", gpu="my card, mine")
    assert outcome.printed == ["NVIDIA A30", "12.1", 56, 24 << 30, 24 * MIB]


@pytest.mark.slow
def test_the_python_api_takes_a_card_file(cli):
    config = cli.write("config.json", json.dumps(TINY_LLAMA))
    assert "one NVIDIA A30 (24.00 GiB)" in str(vramscope.fit(config, card_file(cli)))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is no card file"),
        ('{"schema": 1, "runs": []}', "is no card file"),
        (json.dumps(A30 | {"schema": 2}), "newer vramscope"),
        (json.dumps(A30 | {"capacity": 24}), "with its unit"),
        (json.dumps(A30 | {"name": "\x1b[2J"}), "one line"),
        (json.dumps(A30 | {"\x1b[2J": 1}), r"unknown field `\u{1b}[2J`"),
    ],
)
def test_a_bad_card_file_is_refused_with_the_cause(cli, text, words):
    cli.write("card.json", text)
    cli("run", "--gpu", "card.json", "--", "true").assert_error(2, "card.json", words)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("fit m --gpu absent.json", "absent.json cannot be read"),
        ("fit m --gpu /dev/zero", "larger than 64.0 KiB"),
        ("fit m --gpu card.json --json card.json", "is an input"),
        ("run --gpu card.json --html ./card.json -- true", "is an input"),
        ("fit m --gpu h200-nvl", "no such card. Did you mean h200?"),
        ("fit m --gpu a1000", "no such card. `vramscope gpus`"),
        ("gpus --measure notes.txt", "exists, and is no card file"),
        ("gpus --measure no/such/card.json", "folder does not exist"),
        ("gpus --measure new.json --python absent", "no program absent"),
    ],
)
def test_a_mistake_is_refused_and_costs_no_file(cli, arguments, words):
    files = {path: path.read_text() for path in (card_file(cli), cli.write("notes.txt", "mine"))}
    cli(*arguments.split()).assert_error(2, words)
    assert {path: path.read_text() for path in cli.folder.iterdir()} == files


def test_a_measured_file_describes_the_card(cli):
    card = listed(cli)["h100"]
    card_file(cli, name=card["name"])
    outcome = measure(cli, "card.json")
    assert (outcome.status, "--gpu card.json" in outcome.stdout) == (0, True), outcome.stderr
    measured = json.loads((cli.folder / "card.json").read_text())
    same = ["schema", "name", "capability", "multiprocessors", "capacity", "context", "l2", "nvlink"]
    same += [key for key in ("memory_clock_mhz", "memory_bus_bits") if measured[key]]
    assert {key: measured[key] for key in same} == {key: card[key] for key in same}
    assert "on the virtual GPU" in measured["source"]
    assert (
        cli("run", "--gpu", "card.json", "--json", cli.report, "true").report["gpu"]["name"] == card["name"]
    )


@pytest.mark.slow
def test_what_another_process_holds_is_no_part_of_the_context(cli):
    source = f"""
        import subprocess, torch
        held = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
        subprocess.run([{VRAMSCOPE!r}, "gpus", "--measure", "-"], check=True)
    """
    outcome = cli.run(source, gpu="t4")
    assert json.loads(outcome.stdout)["context"] == listed(cli)["t4"]["context"]
    assert "Something else holds 1.13 GiB" in outcome.stderr


@pytest.mark.slow
def test_the_file_of_another_card_is_not_replaced(cli):
    path = card_file(cli)
    assert "describes the NVIDIA A30" in measure(cli, path).stderr
    assert json.loads(path.read_text()) == A30


def test_measuring_needs_a_card(cli):
    outcome = cli("gpus", "--measure", "card.json", env={"CUDA_VISIBLE_DEVICES": ""})
    outcome.assert_error(1, "sees no NVIDIA card")
    assert list(cli.folder.iterdir()) == []


def test_measuring_needs_torch(cli):
    bare = cli.write("python", f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    bare.chmod(0o755)
    cli("gpus", "--measure", "card.json", "--python", bare).assert_error(
        1, "cannot import torch", "pip install"
    )
