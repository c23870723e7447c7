"""`fit` and `bench` on checkpoints that are quantized already, and on those that `--quantize` makes."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest
from conftest import EXAMPLES, TINY_LLAMA
from formats import AWQ, COMPRESSED, FP8, NF4, TINY_MOE, TORCHAO, example

GIB, MIB = 1 << 30, 1 << 20
#: Where `scripts/test slow` installs requirements/formats.txt.
FORMATS_FOLDER = Path(sys.prefix, "formats")
slow = pytest.mark.slow


def weights(outcome):
    return sum(device["load_allocated"] for device in outcome.run["devices"])


def messages(outcome):
    return " ".join(caveat["message"] for caveat in outcome.run["caveats"])


def stored(settings, config=TINY_LLAMA):
    return {**config, "quantization_config": settings}


@pytest.fixture
def with_formats():
    if not FORMATS_FOLDER.is_dir():
        pytest.skip("compressed-tensors and torchao are not installed")
    return {"PYTHONPATH": str(FORMATS_FOLDER)}


@pytest.mark.parametrize(
    ("name", "flags", "gib"),
    [
        ("gpt-oss-20b", "--gpu rtx4090", 12.82),
        ("llama-3-8b-bnb-4bit", "--gpu t4", 5.31),
        pytest.param("deepseek-v3", "--gpu h200 --count 8", 641, marks=slow),
    ],
)
def test_a_checkpoint_fits_at_its_published_size(cli, name, flags, gib):
    outcome = cli.fit(EXAMPLES / f"{name}.json", *flags.split())
    assert outcome.run["verdict"] == "fits", outcome.stdout
    assert weights(outcome) / GIB == pytest.approx(gib, rel=0.03)
    assert not outcome.caveats("unknown_value")
    if name == "gpt-oss-20b":
        # Without the package, transformers would unpack it to 39 GiB, which this card does not have.
        decisive = [each["message"] for each in outcome.run["caveats"] if each.get("decisive")]
        assert ["pip install kernels" in each for each in decisive] == [True] * (
            not importlib.util.find_spec("kernels")
        )


@pytest.mark.parametrize(
    ("name", "prompt", "later", "gib", "published_mib"),
    [
        ("qwen3-32b-awq", 6144, 0, 18.0, 20_795),
        pytest.param("qwen3-30b-a3b", 1, 2046, 56.87, 58_462, marks=slow),
    ],
)
def test_generation_takes_what_qwen_publishes(cli, name, prompt, later, gib, published_mib):
    """Qwen's benchmark generates 2,048 tokens. Here two are.

    A long prompt sets the peak. After a short one, the `later` tokens would add their cache to it.
    """
    config = example(name)
    outcome = cli.fit(config, "--mode", "generate", "--length", prompt, "--new-tokens", 2, gpu="h100")
    per_token = 2 * 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    peak = outcome.device["peak_allocated"] + later * per_token
    assert weights(outcome) / GIB == pytest.approx(gib, rel=0.003)
    assert peak / MIB == pytest.approx(published_mib, rel=0.02)
    if "awq" in name:
        assert outcome.device["at_peak"]["kv_cache"] == prompt * per_token
        assert outcome.report["model"]["quantization"] == "4-bit AWQ"
        assert "scratch space is not counted" in messages(outcome)
        assert "gptqmodel" in messages(outcome)


def test_a_card_without_fp8_gets_unpacked_weights(cli):
    outcome = cli.fit(stored(FP8, TINY_MOE), gpu="l4,a10g")
    by_card = {run["gpu"]["id"]: run for run in outcome.report["runs"]}
    kept, unpacked = (by_card[card]["devices"][0]["load_allocated"] for card in ("l4", "a10g"))
    whole, ends = 2 * outcome.report["model"]["parameters"], 2 * 2 * 8000 * 512
    assert (unpacked, kept) == pytest.approx((whole, (whole + ends) / 2), rel=0.04)
    assert ["unpacks" in str(by_card[card]["caveats"]) for card in ("l4", "a10g")] == [False, True]


@slow
@pytest.mark.parametrize("flags", ["--gpu v100-16gb", "--gpu l4 --mode train --lora 8"])
def test_mxfp4_is_unpacked_for_an_old_card_and_for_training(cli, flags):
    outcome = cli.fit(EXAMPLES / "gpt-oss-20b.json", *flags.split(), "--no-suggestions")
    assert outcome.run["verdict"] == "oom"
    assert outcome.run["boundless"]["load_allocated"] == pytest.approx(2 * 20.9e9, rel=0.01)


def test_a_format_that_is_not_known_gets_no_verdict(cli):
    outcome = cli.fit(stored({"quant_method": "exl2"}), gpu="t4,h100")
    assert (outcome.status, [run["verdict"] for run in outcome.report["runs"]]) == (1, ["unknown"] * 2)
    assert outcome.stdout.startswith("No verdict: the checkpoint is quantized with exl2")


RUN_SAVED = """
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("saved", device_map=0)
ids = torch.ones(1, 512, dtype=torch.int64).cuda()
with torch.no_grad():
    model(input_ids=ids, attention_mask=torch.ones_like(ids))
"""
SAVE = """
import torch, transformers
kind, config = transformers.AutoModelForCausalLM, transformers.AutoConfig.from_pretrained(".")
settings = config.__dict__.pop("quantization_config")
model = kind.from_config(config)
if settings["quant_method"] == "compressed-tensors":
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    apply_quantization_config(model, QuantizationConfig(**{**settings, "quantization_status": "frozen"}))
    ModelCompressor.from_pretrained_model(model, quantization_format=settings["format"]).compress_model(model)
    model.config.quantization_config = settings
else:
    model.save_pretrained("whole")
    settings = transformers.quantizers.AutoQuantizationConfig.from_dict(settings)
    model = kind.from_pretrained("whole", quantization_config=settings, device_map="cpu")
model.save_pretrained("saved")
"""


@slow
@pytest.mark.parametrize(
    "settings",
    [{**NF4, "bnb_4bit_use_double_quant": True}, COMPRESSED["int4"], COMPRESSED["NVFP4"], TORCHAO["int8"]],
    ids=["nf4", "int4", "nvfp4", "torchao"],
)
def test_sparse_files_take_what_a_checkpoint_that_the_library_saved_takes(cli, with_formats, settings):
    cli.write("config.json", json.dumps(stored(settings)))
    saving = cli("-c", SAVE, program=sys.executable, env=with_formats)
    assert saving.status == 0, saving.stderr
    fitted, plain = cli.fit("saved", env=with_formats), cli.run(RUN_SAVED, gpu="a100-80gb", env=with_formats)
    assert fitted.run["verdict"] == plain.run["verdict"] == "fits", (fitted.stdout, plain.stderr)
    for figure in ("load_allocated", "peak_allocated"):
        assert fitted.device[figure] == pytest.approx(plain.device[figure], rel=0.03), figure
    assert "files hold" not in messages(fitted)


@slow
@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ({"model_type": "whisper", "dtype": "float16"}, "--mode generate --new-tokens 2"),
        ({**TINY_LLAMA, "num_hidden_layers": 8}, "--count 2"),
        (TINY_LLAMA, "--mode train --lora 8"),
    ],
    ids=["encoder first", "two cards", "adapters"],
)
def test_compressed_tensors_run_unpacked(cli, with_formats, config, flags):
    outcome = cli.fit(stored(COMPRESSED["int4"], config), *flags.split(), env=with_formats)
    assert outcome.run["verdict"] == "fits", outcome.stdout
    whole = 2 * outcome.report["model"]["parameters"]
    assert sum(device["peak_allocated"] for device in outcome.run["devices"]) > whole
    assert (weights(outcome) < 0.8 * whole) == ("--lora" not in flags)


@slow
def test_without_its_package_a_format_that_would_be_unpacked_says_so_if_that_decides(cli):
    config = stored(COMPRESSED["int4"], example("llama-3.1-8b"))
    runs = cli.fit(config, gpu="t4,l40s").report["runs"]
    assert [run["verdict"] for run in runs] == ["tight", "fits"]
    decisive = [[each["message"][:4] for each in run["caveats"] if each.get("decisive")] for run in runs]
    assert decisive == [["vLLM"], []]
    assert "pip install compressed-tensors" in str(runs[1]["caveats"])


@slow
def test_searches_suggestions_and_adapters_work_over_a_stand_in(cli):
    config, small = stored(AWQ, TINY_MOE), ("--capacity", "800MiB")
    found = cli.fit(config, "--max", "batch", "--mode", "train", "--lora", 8, *small).report
    assert [run["verdict"] != "oom" for run in found["runs"]] == [True, False]
    assert found["runs"][0]["devices"][0]["at_peak"]["optimizer"] > 0
    suggestions = cli.fit(config, "--batch", 64, *small).run["suggestions"]
    assert [each["flags"][0] for each in suggestions] == ["--batch", "--count"]


@slow
def test_bitsandbytes_takes_experts_only_when_asked(cli):
    outcome = cli.fit(EXAMPLES / "qwen3-30b-a3b.json", "--quantize", "nf4", gpu="rtx4090")
    assert outcome.run["verdict"] == "oom"
    assert "leaves them whole" in messages(outcome)
    assert outcome.run["suggestions"][0]["flags"] == ["--quantize", "nf4-experts"]


@slow
@pytest.mark.parametrize(("kind", "bits"), [("nf4-experts", 4.5), ("fp8", 8)])
def test_the_kinds_that_take_experts(cli, kind, bits):
    outcome = cli.fit(EXAMPLES / "qwen3-30b-a3b.json", "--quantize", kind, gpu="l40s")
    ends = 2 * 151_936 * 2048
    expected = 2 * ends + (outcome.report["model"]["parameters"] - ends) * bits / 8
    assert weights(outcome) == pytest.approx(expected, rel=0.01)


BENCH = ("--random-weights", "--no-save", "--iterations", 1, "--warmup", 0, "--batch", 1, "--length", 8)


@slow
@pytest.mark.parametrize("settings", [NF4, FP8], ids=["nf4", "fp8"])
def test_bench_runs_a_format_that_the_device_can(cli, settings):
    config = cli.write("config.json", json.dumps(stored(settings)))
    outcome = cli("bench", config, *BENCH, "--json", cli.report)
    assert outcome.run["timing"]["eager"]["median"] > 0, outcome.stdout


@slow
def test_bench_never_times_a_stand_in(cli):
    config = cli.write("config.json", json.dumps(stored(AWQ)))
    outcome = cli("bench", config, *BENCH, "--json", cli.report)
    assert (outcome.run["verdict"], "timing" in outcome.run) == ("unknown", False)
    assert "pip install gptqmodel" in outcome.run["error"]


@slow
def test_bench_quantizes_real_weights(cli, hub):
    outcome = cli(
        "bench",
        hub("distilbert/distilgpt2", weights=True),
        *BENCH[1:],
        "--quantize",
        "nf4",
        "--json",
        cli.report,
    )
    assert outcome.run["timing"]["eager"]["median"] > 0, outcome.stdout
    assert outcome.run["host"]["weights"] < 0.6 * 4 * outcome.report["model"]["parameters"]
