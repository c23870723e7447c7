"""The ways to train and to save memory, each against a plain script that does the same."""

import importlib.util
import json

import pytest
from conftest import TINY_LLAMA

needs_bitsandbytes = pytest.mark.skipif(
    not importlib.util.find_spec("bitsandbytes"), reason="no bitsandbytes"
)
needs_peft = pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="no peft")

SCRIPT = """
import torch, transformers
from torch.optim import *
config = transformers.AutoConfig.from_pretrained(".")
model = transformers.AutoModelForCausalLM.from_config(config, torch_dtype=torch.{dtype})
{place}
ids = torch.randint(8000, (2, 512)).cuda()
inputs = dict(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids)
parameters = [each for each in model.train().parameters() if each.requires_grad]
optimizer, scaler = {optimizer}, torch.amp.GradScaler(enabled={amp!r} == "float16")
for _ in range(3):
    for _ in range({passes}):
        with torch.autocast("cuda", getattr(torch, {amp!r} or "float16"), enabled=bool({amp!r})):
            loss = model(**inputs).loss
        scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
"""
PLAIN = {
    "dtype": "bfloat16",
    "place": "model.cuda()",
    "optimizer": "AdamW(parameters)",
    "amp": "",
    "passes": 1,
}
JOIN = "torch.distributed.init_process_group('nccl')\n"
SHARD = """
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
for part in (*model.to("meta").model.layers, model):
    fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16))
model.to_empty(device="cuda")
"""
LORA = "import peft\nmodel = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules='all-linear'))"


def case(flags, *marks, **script):
    return pytest.param(flags.split(), script, id=flags, marks=marks)


@pytest.mark.parametrize(
    ("flags", "script"),
    [
        case(
            "--optimizer sgd --amp --checkpointing --accumulate 5",
            optimizer="SGD(parameters)",
            dtype="float32",
            amp="bfloat16",
            place="model.cuda().gradient_checkpointing_enable({'use_reentrant': False})",
            passes=5,
        ),
        case("--optimizer adamw-fused", pytest.mark.slow, optimizer="AdamW(parameters, fused=True)"),
        case(
            "--optimizer adafactor --amp fp16",
            pytest.mark.slow,
            optimizer="Adafactor(parameters)",
            dtype="float32",
            amp="float16",
        ),
        case(
            "--optimizer adamw-8bit --lora 8",
            pytest.mark.slow,
            needs_bitsandbytes,
            needs_peft,
            place=f"import bitsandbytes\nmodel.cuda()\n{LORA}",
            optimizer="bitsandbytes.optim.AdamW8bit(parameters)",
        ),
        case(
            "--count 3",
            pytest.mark.slow,
            place=JOIN + "model = torch.nn.parallel.DistributedDataParallel(model.cuda())",
        ),
        case("--count 3 --strategy fsdp", place=JOIN + SHARD, dtype="float32", amp="bfloat16"),
        case("--count 3 --strategy fsdp --amp off", pytest.mark.slow, place=JOIN + SHARD),
    ],
)
def test_training_takes_what_a_plain_script_takes(cli, flags, script):
    fitted = cli.fit(TINY_LLAMA, "--mode", "train", "--batch", 2, *flags)
    world = ["--world-size", 3] if "--count" in flags else []
    plain = cli.run(SCRIPT.format(**{**PLAIN, **script}), *world, gpu="a100-80gb")
    assert fitted.run["verdict"] == plain.run["verdict"] == "fits", (fitted.stdout, plain.stderr)
    for figure in ("load_allocated", "peak_allocated", "peak_reserved"):
        assert fitted.device[figure] == plain.device[figure], figure
    assert not fitted.caveats("unknown_value")


@pytest.mark.slow
@needs_bitsandbytes
@pytest.mark.parametrize(("kind", "settings"), [("nf4", "load_in_4bit"), ("int8", "load_in_8bit")])
def test_quantized_weights_take_what_from_pretrained_takes(cli, kind, settings):
    fitted = cli.fit(TINY_LLAMA, "--quantize", kind)
    plain = cli.run(
        f"""
        import torch, transformers
        kind = transformers.AutoModelForCausalLM
        kind.from_config(transformers.AutoConfig.from_pretrained(".")).save_pretrained("saved")
        settings = transformers.BitsAndBytesConfig(
            {settings}=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16",
            llm_int8_threshold=0.0
        )
        model = kind.from_pretrained("saved", quantization_config=settings, device_map=0)
        ids = torch.ones(1, 512, dtype=torch.int64).cuda()
        with torch.no_grad():
            model(input_ids=ids, attention_mask=torch.ones_like(ids))
    """,
        gpu="a100-80gb",
    )
    # The layers are loaded in another order, so blocks are split differently.
    assert fitted.device["peak_allocated"] == pytest.approx(plain.device["peak_allocated"], abs=3 << 20)
    assert fitted.device["load_allocated"] == pytest.approx(plain.device["load_allocated"], abs=3 << 20)
    assert fitted.run["caveats"] == []


def test_several_cards_split_a_model_that_only_runs_forward(cli):
    outcome = cli.fit(
        {**TINY_LLAMA, "num_hidden_layers": 8}, "--count", 2, "--mode", "generate", "--new-tokens", 2
    )
    held = [device["at_peak"]["parameters"] for device in outcome.run["devices"]]
    assert sum(held) == pytest.approx(2 * outcome.report["model"]["parameters"], rel=0.1)
    assert min(held) > max(held) / 2


def test_allocator_settings_reach_the_allocator(cli):
    settings = "expandable_segments:True"
    by_flag = cli.fit(TINY_LLAMA, "--alloc-conf", settings)
    assert by_flag.report["allocator_settings"] == settings
    assert by_flag.run == cli.fit(TINY_LLAMA, env={"PYTORCH_CUDA_ALLOC_CONF": settings}).run


@pytest.mark.slow
def test_allocator_settings_that_pytorch_refuses_are_bad_input(cli):
    cli.fit(TINY_LLAMA, "--alloc-conf", "expandable:True").assert_error(2, "--alloc-conf", "expandable")


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        ("--checkpointing", "--mode train"),
        ("--mode train --quantize nf4", "--lora"),
        ("--strategy fsdp", "--count"),
        ("--mode train --count 2 --strategy fsdp --optimizer adamw-8bit", "--optimizer adamw"),
        ("--gpu t4,l4 --capacity 8GiB", "one card"),
    ],
)
def test_flags_that_clash_get_the_fix(cli, flags, fix):
    cli.fit(TINY_LLAMA, *flags.split()).assert_error(2, fix)


def test_bench_trains_the_same_way_and_counts_every_pass(cli):
    config = cli.write("config.json", json.dumps(TINY_LLAMA))
    flags = "--mode train --optimizer sgd --checkpointing --accumulate 4 --dtype fp32 --batch 2 --length 8"
    method = "--random-weights --no-save --iterations 1 --warmup 0"
    times = cli("bench", config, *flags.split(), *method.split(), "--json", cli.report).run["timing"]["eager"]
    assert times["tokens_per_s"] * times["median"] == pytest.approx(4 * 2 * 8)


def test_adapters_go_on_the_layers_that_are_named(cli):
    flags = ("--mode", "train", "--lora", 8, "--lora-targets")
    outcome = cli.fit(TINY_LLAMA, *flags, "q_proj,o_proj")
    # Two layers, two targets and two matrices, in float32. AdamW keeps two copies.
    assert outcome.device["at_peak"]["optimizer"] == 2 * (2 * 2 * 2 * 8 * 512 * 4)
    assert outcome.report["workload"]["lora_targets"] == ["q_proj", "o_proj"]
    cli.fit(TINY_LLAMA, *flags, "q_proj,query").assert_error(2, "no layer query", "v_proj")
    cli.fit(TINY_LLAMA, "--lora-targets", "q_proj").assert_error(2, "Add --lora")
