"""`plan` for a model, and the layouts of `fit` that it searches."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest
import yaml
from conftest import TINY_LLAMA
from test_interrupts import interrupt

#: It has 0.4B parameters, whose training state takes 6 GiB.
MODEL = {**TINY_LLAMA, "hidden_size": 2048, "intermediate_size": 28_672, "num_attention_heads": 16}
#: Its steps wait for the host.
SMALL_MODEL = {**TINY_LLAMA, "num_hidden_layers": 16, "vocab_size": 1024}
GOAL = ("--tokens", "100M", "--length", "2k", "--global-batch", 4)
SHARDED = ("--mode", "train", "--strategy", "fsdp", "--count", 4, "--length", "2k", "--no-suggestions")


def plan(cli, *flags, model=MODEL):
    return cli("plan", cli.write("config.json", json.dumps(model)), *GOAL, "--json", cli.report, *flags)


def text(outcome):
    return " ".join(outcome.stdout.split())


def test_the_plans_are_ranked_by_cost_and_the_best_repeats_under_fit(cli):
    files = ("--accelerate-config", "accelerate.yaml", "--trainer-config", "trainer.yaml")
    found = plan(cli, "--gpu", "l4,h100", "--price", "l4=0.1,h100=9", "--count", "1,2", *files)
    plans, steps = found.report["plans"], -(-100_000_000 // (2048 * 4))
    assert (found.status, {run["verdict"] for run in found.report["runs"]}) == (0, {"fits"})
    assert (plans[0]["gpu"], {each["gpu"] for each in plans}) == ("l4", {"l4", "h100"})
    costs = [each["dollars"]["likely"] for each in plans]
    best = plans[0]
    assert (costs, best["total"]["seconds"]) == (
        sorted(costs),
        pytest.approx(best["step"]["seconds"] * steps),
    )
    assert costs[0] == pytest.approx(best["total"]["seconds"] / 3600 * 0.1 * best["count"])
    assert "times the work of one l4, at 90" in text(found)

    launcher, arguments = (yaml.safe_load((cli.folder / name).read_text()) for name in files[1::2])
    each_card = arguments["per_device_train_batch_size"] * arguments["gradient_accumulation_steps"]
    assert (launcher["num_processes"] * each_card, arguments["max_steps"]) == (4, steps)

    again = cli("fit", "config.json", *best["flags"], "--json", cli.report)
    assert again.run["estimated_timing"]["seconds"] == best["step"]["seconds"]
    assert again.device["peak_allocated"] == found.report["runs"][0]["devices"][0]["peak_allocated"]


@pytest.mark.parametrize(
    "question",
    [
        ("--gpu", "a100-40gb", "--capacity", "10GiB", "--count", "1,2", "--global-batch", 2),
        pytest.param(
            ("--gpu", "l40s,h100", "--price", "l40s=1,h100=3", "--count", "1,2,4"), marks=pytest.mark.slow
        ),
        pytest.param(("--gpu", "h100", "--count", "1,2,4", "--within", "5m"), marks=pytest.mark.slow),
    ],
)
def test_the_search_picks_what_trying_everything_picks(cli, question):
    searched, everything = plan(cli, *question).report, plan(cli, *question, "--try-all").report
    assert searched["plans"][0]["flags"] == everything["plans"][0]["flags"]
    assert (searched["search"]["skipped"] > 0, everything["search"]["skipped"]) == (True, 0)


def test_a_deadline_that_nothing_meets_gives_the_fastest(cli):
    found = plan(
        cli, "--gpu", "h100", "--count", "1,2", "--within", "10s", "--trainer-config", "trainer.yaml"
    )
    assert (found.status, found.report["plans"], found.report["search"]["nearest"]["count"]) == (3, [], 2)
    assert text(found).startswith("Nothing ends within 10.0 s. The nearest is 2 \N{MULTIPLICATION SIGN} h100")
    assert not (cli.folder / "trainer.yaml").exists()


def test_an_unsure_time_puts_a_near_deadline_in_doubt(cli):
    def within(seconds):
        return plan(cli, "--gpu", "h100", "--count", 1, "--within", f"{seconds:.0f}s", model=SMALL_MODEL)

    far = within(1e6)
    near = within(2 * far.report["plans"][0]["total"]["seconds"])
    assert ["may miss the deadline" in text(each) for each in (far, near)] == [False, True]


def test_if_nothing_fits_it_says_what_the_nearest_needs(cli):
    found = plan(cli, "--gpu", "l4", "--capacity", "2GiB", "--count", "1,2")
    assert (found.status, found.report["plans"]) == (3, [])
    assert found.report["search"]["rejected"][0]["needed_at_least"] > 3 << 30
    assert text(found).startswith("Nothing fits. The nearest is 2 \N{MULTIPLICATION SIGN} l4 with")


def test_an_interrupted_search_gives_the_best_so_far(cli):
    model = cli.write("config.json", json.dumps(MODEL))
    found = interrupt(
        cli, "plan", model, *map(str, GOAL), "--gpu", "h100", "--try-all", after="for a guess of"
    )
    assert (found.status, found.report["interrupted"], bool(found.report["plans"])) == (1, True, True)
    assert "Interrupted. This is what was known by then." in found.stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--gpu", "h100", "--count", 3, "--lora", 8), "cannot share a batch of 4"),
        (("--gpu", "h100,l4", "--price", "h100=3"), "l4"),
        (("--gpu", "h100", "--trainer-config", "config.json"), "config.json"),
        (("--gpu", "h100", "--vary", "A=1,2"), "--vary"),
    ],
)
def test_a_question_that_makes_no_sense_is_refused(cli, flags, words):
    plan(cli, *flags).assert_error(2, words)


@pytest.mark.parametrize("trainer", [(), ("--trainer", "transformers")])
def test_each_dimension_of_the_mesh_divides_what_it_should(cli, trainer):
    def sizes(*mesh):
        device = cli.fit(MODEL, *SHARDED, *trainer, *mesh, "--batch", 8).device
        return device["at_peak"]["optimizer"], device["at_peak"]["activations"]

    state, activations = sizes()
    assert sizes("--replicas", 2)[0] == pytest.approx(2 * state, rel=0.01)
    for mesh in ("--tensor-parallel", "--context-parallel")[: 1 + bool(trainer)]:
        own_state, own_activations = sizes(mesh, 2)
        assert own_state == pytest.approx(state, rel=0.1)
        assert 0.4 < own_activations / activations < 0.75


def test_tensor_parallelism_needs_no_shards_beside_it(cli):
    outcome = cli.fit(MODEL, *SHARDED, "--count", 2, "--tensor-parallel", 2)
    assert outcome.run["verdict"] == "fits"
    assert outcome.device["at_peak"]["optimizer"] == pytest.approx(8 * 404e6 / 2, rel=0.05)


@pytest.mark.parametrize(
    ("flags", "words"),
    [(("--tensor-parallel", 3), "--count"), (("--replicas", 2, "--strategy", "ddp"), "Drop --strategy")],
)
def test_a_mesh_that_cannot_be_is_refused(cli, flags, words):
    cli.fit(MODEL, *SHARDED, *flags).assert_error(2, words)


@pytest.mark.slow
@pytest.mark.parametrize(
    "question",
    [("--count", 8, "--capacity", "12GiB"), ("--count", 1, "--lora", 16, "--quantize", "nf4")],
    ids=["fsdp", "qlora"],
)
def test_trls_script_does_what_its_plan_said(cli, hub, question):
    trl = Path((importlib.util.find_spec("trl") or pytest.skip("TRL is not installed")).origin).parent
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    small = snapshot_download(hub("HuggingFaceTB/SmolLM2-135M-Instruct"), allow_patterns=["*.json", "*.txt"])
    AutoTokenizer.from_pretrained(small).save_pretrained(cli.folder / "model")
    cli.write("model/config.json", json.dumps({**MODEL, "num_hidden_layers": 8, "vocab_size": 49_152}))
    cli.write("data/train.jsonl", (json.dumps({"text": "word " * 1000}) + "\n") * 500)
    planned = cli(
        *(
            "plan",
            "model",
            "--tokens",
            "1M",
            "--length",
            "2k",
            "--global-batch",
            32,
            "--gpu",
            "h100",
            *question,
        ),
        *("--trainer", "trl", "--accelerate-config", "accelerate.yaml", "--trainer-config", "sft.yaml"),
        *("--json", cli.report),
    ).report["runs"][0]
    ran = cli(
        *("run", "--gpu", "h100", *(("--world-size", 8, *question[2:]) if question[1] == 8 else ())),
        *("--no-weights", "--offline", "--steps", 3, "--json", cli.report, "--"),
        *(Path(sys.executable).with_name("accelerate"), "launch", "--config_file", "accelerate.yaml"),
        *(trl / "scripts/sft.py", "--config", "sft.yaml", "--dataset_name", "data", "--output_dir", "out"),
        env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "HF_HUB_DISABLE_TELEMETRY": "1"},
    )
    assert ran.device["peak_allocated"] == pytest.approx(planned["devices"][0]["peak_allocated"], rel=0.03)
    seconds = planned["estimated_timing"]["seconds"]
    assert ran.run["estimated_timing"]["seconds"] == pytest.approx(seconds, rel=0.05)
