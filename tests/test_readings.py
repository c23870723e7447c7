"""The virtual GPU against our own readings of an H100. `scripts/validate measured` runs them all."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median

import pytest
from conftest import ROOT, VRAMSCOPE

sys.path.insert(0, str(ROOT))

from validation import measured
from validation.runs import Runner

RUNNER = Runner(Path(VRAMSCOPE), Path(sys.executable))
READINGS = {each.name: each for each in measured.load() if each.gpu == "h100"}


@pytest.fixture(scope="module")
def errors():
    groups = ["attention", "more_convolutions", "normalization", "products", "recurrent", "traffic"]
    return measured.operators(RUNNER, groups)


def having(errors, *words):
    found = [pair for name, pair in errors.items() if all(word in name for word in words)]
    assert found, words
    return found


def test_operators_take_the_memory_that_they_took_on_the_card(errors):
    assert {size for size, _ in having(errors, "attention: cudnn")} == {0}
    for words in [
        ("more_convolutions", "taps=1 stride=1 groups=1"),
        ("more_convolutions", "16 ", "groups=1"),
    ]:
        assert median(abs(size) for size, _ in having(errors, *words)) <= 1 << 20, words
    assert median(abs(size) for size, _ in having(errors, "recurrent", "layers=3")) <= 32 << 20


def test_operators_take_about_the_time_that_they_took_on_the_card(errors):
    kinds = [
        ("normalization: batch", "first"),
        ("normalization: batch", "last"),
        ("normalization: group",),
        ("normalization: layer",),
        ("normalization: sum of rows",),
        ("traffic: transpose",),
        ("attention: efficient fp32",),
        ("attention:", "mask"),
        ("products: fp32", "n=16 "),
        ("products: bf16", "n=30522"),
    ]
    found = {words: median(abs(time) for _, time in having(errors, *words)) for words in kinds}
    assert max(found.values()) <= 0.25, found


def test_dropout_costs_time_after_a_call_that_had_none(cli):
    outcome = cli.run("""
        import torch
        q = torch.empty(8, 12, 4096, 64, device="cuda", dtype=torch.float32)
        def time(dropout):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            torch.nn.functional.scaled_dot_product_attention(q, q, q, dropout_p=dropout)
            end.record()
            return start.elapsed_time(end)
        print([time(each) for each in (0.0, 0.0, 0.1)])
    """)
    _, plain, with_dropout = outcome.printed
    assert 1.1 < with_dropout / plain < 1.5


@pytest.mark.parametrize("name", ["perceptron-train-small", "bert-train-short"])
def test_a_training_step_that_waits_for_the_host_is_in_its_range(name):
    assert measured.compare(RUNNER, READINGS[name]).is_in_range


def test_the_card_file_that_an_h100_gave_describes_the_listed_card(cli):
    read = json.loads((ROOT / "validation/cards/h100-measured.json").read_text())
    (listed,) = (
        each for each in json.loads(cli("gpus", "--json", "-").stdout)["gpus"] if each["id"] == "h100"
    )
    same = ("name", "capability", "multiprocessors", "l2", "memory_clock_mhz", "memory_bus_bits", "nvlink")
    assert [read[field] for field in same] == [listed[field] for field in same]
    assert 0 <= read["capacity"] - listed["capacity"] <= 100 << 20


def test_nvidia_smi_prints_nothing_that_a_script_could_count(cli):
    compiler = shutil.which("cc") or pytest.skip("there is no C compiler")
    source = """
        #include <dlfcn.h>
        int main(void) {
            int (*table)(void) = dlsym(dlopen("libnvidia-ml.so.1", RTLD_NOW), "nvmlInternalGetExportTable");
            return table();
        }
    """
    for name in ("nvidia-smi", "profiler"):
        subprocess.run([compiler, cli.write("main.c", source), "-ldl", "-o", cli.folder / name], check=True)
    outcome = cli.shell("./nvidia-smi; echo $?; ./profiler; echo $?")
    assert outcome.stdout.split() == ["9", "3"]
    assert outcome.stderr.count("nvidia-smi cannot read a virtual GPU") == 1
