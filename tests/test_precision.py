"""The precision that `fit` trains in when no flag gives one: autocast for QLoRA, master weights for FSDP."""

import json

import pytest
import torch
import vramscope
from conftest import TINY_LLAMA, VRAMSCOPE
from formats import AWQ, FP8, GPTQ, NF4, TINY_MOE, example
from plans import assumed, plan_for, worded
from vramscope._worker import Refusal
from vramscope._worker.quantized.quantization import Quantization
from vramscope._worker.transformer.model import build_on_meta

slow = pytest.mark.slow

LLAMA_70B = {
    **example("llama-3.1-8b"),
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
QLORA = {"mode": "train", "lora": 8, "quantize": "nf4"}
FSDP = {"mode": "train", "strategy": "fsdp"}
SHARDED = ("--mode", "train", "--count", 4, "--strategy", "fsdp")


def heading(outcome):
    """The paragraph that says what ran, on one line."""
    return " ".join(outcome.stdout.split("\n\n")[1].split())


@pytest.mark.parametrize(
    ("stated", "flags", "amp", "dtype"),
    [
        ("bfloat16", QLORA, "bf16", "bfloat16"),
        ("bfloat16", QLORA | {"quantize": "int8"}, "bf16", "bfloat16"),
        ("float16", QLORA, "fp16", "float16"),
        ("float32", QLORA, "bf16", "bfloat16"),
        (None, FSDP, "bf16", "bfloat16"),
        ("float16", FSDP, "fp16", "float16"),
        ("bfloat16", FSDP | {"lora": 8}, "bf16", "bfloat16"),
        ("bfloat16", QLORA | {"lacks_bfloat16": True}, "fp16", "float16"),
        ("bfloat16", FSDP | {"lacks_bfloat16": True}, "fp16", "float16"),
        ("bfloat16", QLORA | {"lacks_bfloat16": True, "dtype": "bfloat16"}, "bf16", "bfloat16"),
        ("float16", FSDP | {"dtype": "bfloat16"}, "bf16", "bfloat16"),
        ("bfloat16", FSDP | {"dtype": "float32"}, None, "float32"),
        ("bfloat16", QLORA | {"amp": "fp16"}, "fp16", "float16"),
        ("bfloat16", QLORA | {"amp": "off"}, None, "bfloat16"),
        ("bfloat16", FSDP | {"amp": "off"}, None, "bfloat16"),
        ("bfloat16", QLORA | {"mode": "forward"}, None, "bfloat16"),
        ("bfloat16", FSDP | {"mode": "forward"}, None, "bfloat16"),
        ("bfloat16", {"mode": "train", "lora": 8}, None, "bfloat16"),
        ("bfloat16", {"mode": "train", "amp": "bf16"}, "bf16", "float32"),
    ],
)
def test_the_precision_follows_the_flags_the_card_and_the_config(stated, flags, amp, dtype):
    plan = plan_for({**TINY_LLAMA, "torch_dtype": stated}, **flags)
    assert (plan.amp, plan.dtype) == (amp, getattr(torch, dtype))
    assert assumed(plan).get("--amp") == (None if "amp" in flags else amp)


@pytest.mark.parametrize("settings", [AWQ, GPTQ, FP8, NF4], ids=lambda each: each["quant_method"])
def test_a_quantized_checkpoint_trains_under_autocast(settings):
    assert plan_for({**TINY_LLAMA, "quantization_config": settings}, mode="train", lora=8).amp == "bf16"


def test_a_checkpoints_four_bit_products_follow_the_autocast():
    config = {**TINY_LLAMA, "quantization_config": NF4 | {"bnb_4bit_compute_dtype": "float32"}}
    for amp, dtype in ((None, "bfloat16"), ("off", "float32")):
        plan = plan_for(config, mode="train", lora=8, amp=amp)
        assert Quantization(plan, build_on_meta(plan)).format.settings["bnb_4bit_compute_dtype"] == dtype
        assert ("4-bit products" in assumed(plan)) == (amp is None)


@pytest.mark.parametrize(("kind", "is_flagged"), [("nf4", True), ("nf4-experts", False), ("fp8", False)])
def test_experts_that_autocast_does_not_reach_are_flagged(kind, is_flagged):
    plan = plan_for(TINY_MOE, **QLORA | {"quantize": kind})
    Quantization(plan, build_on_meta(plan))
    assert any("compute in float32" in caveat for caveat in worded(plan.facts)) == is_flagged


def test_packed_weights_that_fsdp_would_cast_are_refused():
    config = {**TINY_LLAMA, "quantization_config": NF4 | {"bnb_4bit_quant_storage": "bfloat16"}}
    plan = plan_for(config, **FSDP, lora=8, amp="fp16")
    with pytest.raises(Refusal, match="Use --dtype bfloat16"):
        Quantization(plan, build_on_meta(plan))


def test_a_qlora_step_takes_about_as_long_as_loras(cli):
    """Published QLoRA steps take 0.9 to 1.15 of LoRA's."""
    config = {**example("llama-3.1-8b"), "num_hidden_layers": 4}
    flags = ("--mode", "train", "--batch", 4, "--length", "2k", "--lora", 16)
    lora, qlora = (cli.fit(config, *flags, *more, gpu="h100") for more in ((), ("--quantize", "nf4")))
    assert "bf16 mixed precision" in heading(qlora)
    assert "--amp" in [each["name"] for each in qlora.report["assumed"]]
    plain, quantized = (each.run["estimated_timing"]["seconds"] for each in (lora, qlora))
    assert 0.9 <= quantized / plain <= 1.15


@slow
def test_qlora_with_no_autocast_says_that_it_computes_in_float32(cli):
    outcome = cli.fit(TINY_LLAMA, "--mode", "train", "--lora", 8, "--quantize", "nf4", "--amp", "off")
    assert (outcome.run["verdict"], outcome.report["workload"]["amp"]) == ("fits", None)
    assert "float32 activations" in heading(outcome)


@slow
@pytest.mark.parametrize(
    ("settings", "flags"),
    [(None, "--quantize int8"), (NF4, ""), (AWQ, ""), (None, "--quantize nf4 --count 2 --strategy fsdp")],
    ids=["int8", "nf4", "awq", "fsdp"],
)
def test_a_card_in_a_list_gets_the_precision_that_it_gets_alone(cli, settings, flags):
    config = TINY_LLAMA | ({"quantization_config": settings} if settings else {})
    work = (config, "--mode", "train", "--lora", 8, *flags.split())
    alone, both = cli.fit(*work, gpu="t4"), cli.fit(*work, gpu="t4,l4")
    assert "float16, sdpa attention, adamw, fp16 mixed precision" in heading(alone)
    assert "bf16 mixed precision" in heading(both)
    old, new = both.report["runs"]
    assert (old["verdict"], new["verdict"]) == ("fits", "fits"), both.stdout
    assert old["devices"] == alone.run["devices"]
    assert ["ran in float16" in str(run["caveats"]) for run in (old, new)] == [True, False]


@slow
def test_bench_asks_the_card_for_its_precision(cli):
    config = cli.write("config.json", json.dumps(TINY_LLAMA))
    work = "--mode train --lora 8 --quantize nf4 --batch 1 --length 8"
    method = "--random-weights --no-save --iterations 1 --warmup 0"
    bench = [VRAMSCOPE, "bench", config, *work.split(), *method.split(), "--json", cli.report]
    outcome = cli("run", "--gpu", "t4", "--allow-writes", "--", *bench)
    assert (outcome.run["verdict"], outcome.report["workload"]["amp"]) == ("fits", "fp16"), outcome.stdout


@slow
def test_llama_70b_does_not_train_on_16_cards(cli):
    flags = "--mode train --length 4k --checkpointing --count 16 --strategy fsdp --no-suggestions"
    outcome = cli.fit(LLAMA_70B, *flags.split(), gpu="h100")
    assert outcome.run["verdict"] == "oom"
    assert "float32 master weights" in heading(outcome)
    split, shard = outcome.run["boundless"]["at_peak"], 4 * outcome.report["model"]["parameters"] / 16
    assert (split["parameters"], split["gradients"]) == pytest.approx((shard, shard), rel=0.001)
    assert split["optimizer"] >= 2 * shard


@pytest.mark.parametrize(
    ("flags", "width", "words"),
    [
        ("", 4, "bf16 mixed precision, float32 master weights"),
        pytest.param("--dtype float16", 4, "fp16 mixed precision, float32 master weights", marks=slow),
        pytest.param("--amp off", 2, "no master weights", marks=slow),
    ],
)
def test_fsdp_shards_the_weights_that_its_heading_names(cli, flags, width, words):
    # With these settings no block is larger than its tensor, and the optimizer has no temporaries.
    exactly = ("--alloc-conf", "expandable_segments:True", "--optimizer", "adamw-fused")
    outcome = cli.fit(TINY_LLAMA, *SHARDED, *exactly, *flags.split())
    assert words in heading(outcome)
    shard = width * outcome.report["model"]["parameters"] / 4
    assert outcome.device["at_peak"]["optimizer"] == pytest.approx(2 * shard, rel=0.01)


@slow
def test_under_fsdp_adapters_are_float32_and_frozen_weights_are_not(cli):
    config = cli.write("config.json", json.dumps(TINY_LLAMA))
    report = vramscope.fit(config, "h100", mode="train", lora=64, count=4, strategy="fsdp")
    device = report.runs[0].devices[0]
    adapters = 2 * 64 * (2 * (512 + 512) + 2 * (512 + 128) + 3 * (512 + 2048))
    assert report.workload.master_weights
    assert device.load_allocated == pytest.approx((2 * report.model.parameters + 4 * adapters) / 4, rel=0.05)
    assert device.at_peak.optimizer == pytest.approx(2 * 4 * adapters / 4, rel=0.01)


@slow
def test_a_suggestion_to_shard_counts_the_master_weights(cli):
    config = {**example("llama-3.1-8b"), "num_hidden_layers": 8, "vocab_size": 8000}
    work = (config, "--mode", "train", "--length", 8, "--optimizer", "sgd", "--capacity", "7GiB")
    suggestions = cli.fit(*work).run["suggestions"]
    (sharding,) = [each for each in suggestions if "fsdp" in each["flags"]]
    assert "float32 master weights" in sharding["price"]
    again = cli.fit(*work, *sharding["flags"])
    assert "float32 master weights" in heading(again)
    assert again.device["peak_allocated"] == sharding["peak_allocated"]
