"""The size of a quantized checkpoint, worked out from its config."""

import json

import pytest
from conftest import EXAMPLES, TINY_LLAMA
from formats import AWQ, COMPRESSED, FP8, GPTQ, NF4, TINY_MOE, TORCHAO, example
from plans import judged, plan_for
from safetensors import safe_open
from vramscope._agent.checkpoints import sparse
from vramscope._worker import Refusal, patches, source
from vramscope._worker.quantized import checks
from vramscope._worker.quantized.formats.base import UnknownFormat
from vramscope._worker.quantized.quantization import Quantization
from vramscope._worker.transformer import model

LLAVA = {"model_type": "llava", "vision_config": {"model_type": "clip_vision_model", "num_hidden_layers": 2}}
LINEAR = 2 * 512 * (512 + 128 + 128 + 512 + 3 * 2048)


def quantization_of(config, settings=None, **options):
    plan = plan_for({**config, "quantization_config": settings} if settings else config, **options)
    return Quantization(plan, model.build_on_meta(plan))


def packed_paths(config, settings):
    return {matrix.path for matrix in quantization_of(config, settings).layout.packed}


@pytest.mark.parametrize(
    ("name", "gib"),
    [("gpt-oss-20b", 12.82), ("qwen3-32b-awq", 18.0), ("llama-3-8b-bnb-4bit", 5.31), ("deepseek-v3", 641)],
)
def test_a_layout_has_the_size_of_the_published_checkpoint(name, gib):
    # DeepSeek's files also hold a layer for drafting, of 14 GiB, which transformers does not load.
    within = 0.03 if name == "deepseek-v3" else 0.003
    assert quantization_of(example(name)).layout.total_bytes / 2**30 == pytest.approx(gib, rel=within)


@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        (AWQ, 4 + 20 / 128),
        ({"quant_method": "AWQ", "w_bit": 4, "q_group_size": 64}, 4 + 20 / 64),
        ({**GPTQ, "bits": 8, "group_size": 32}, 8 + 24 / 32),
        ({**GPTQ, "bits": 3, "group_size": -1}, 3),
        ({**GPTQ, "dynamic": {"+:.*_proj": {"bits": 8, "group_size": 32}}}, 8 + 24 / 32),
        (NF4, 4 + 32 / 64),
        ({**NF4, "bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"}, 4 + 8 / 64),
        ({"load_in_8bit": True}, 8),
        (FP8, 8),
        ({"quant_method": "fp8", "activation_scheme": "static"}, 8),
        ({"quant_method": "fbgemm_fp8"}, 8),
        (COMPRESSED["int4"], 4 + 16 / 128),
        (COMPRESSED["int8"], 8),
        (COMPRESSED["FP8"], 8),
        (COMPRESSED["NVFP4"], 4 + 8 / 16),
        (TORCHAO["int8"], 8),
        ({"quant_method": "torchao", "quant_type": "int4_weight_only"}, 4 + 32 / 128),
    ],
)
def test_each_format_takes_its_bits_and_its_scales(settings, bits):
    layout = quantization_of(TINY_LLAMA, settings).layout
    assert layout.unpacked_bytes == 2 * LINEAR
    assert 8 * layout.packed_bytes / LINEAR == pytest.approx(bits, abs=0.1)


@pytest.mark.parametrize(
    "settings",
    [
        {**AWQ, "modules_to_not_convert": ["mlp"]},
        {**AWQ, "modules_to_not_convert": ["gate", "up_", "down"]},
        {**NF4, "llm_int8_skip_modules": ["lm_head", "model.layers.0.mlp", "layers.1.mlp"]},
        {**FP8, "modules_to_not_convert": ["model.layers.*.mlp"]},
        {**FP8, "ignored_layers": ["gate_proj", "up_proj", "down_proj"]},
        {**GPTQ, "dynamic": {r"-:.*\.mlp\..*": {}}},
        {**GPTQ, "modules_in_block_to_quantize": [[f"self_attn.{each}_proj" for each in "qkvo"]]},
        {**COMPRESSED["int4"], "ignore": ["lm_head", "re:.*mlp.*"]},
    ],
)
def test_each_way_of_leaving_layers_alone(settings):
    attention = {f"model.layers.{layer}.self_attn.{each}_proj" for layer in (0, 1) for each in "qkvo"}
    assert packed_paths(TINY_LLAMA, settings) == attention


def test_a_name_is_matched_whole():
    assert len(packed_paths(TINY_LLAMA, {**FP8, "modules_to_not_convert": ["gate"]})) == 14


@pytest.mark.parametrize(
    "settings",
    [
        {**GPTQ, "dynamic": {r"-:.*\.layers\.0\.mlp\.experts\.\d+\..*": {}}},
        {
            **FP8,
            "modules_to_not_convert": [
                f"model.layers.0.mlp.experts.0.{each}_proj" for each in ("up", "down")
            ],
        },
        {**COMPRESSED["FP8"], "ignore": [r"re:.*layers\.0\.mlp\.experts\.\d+\..*_proj$"]},
    ],
)
def test_a_stack_is_left_alone_if_its_experts_are_named(settings):
    assert {path for path in packed_paths(TINY_MOE, settings) if "experts" in path} == {
        "model.layers.1.mlp.experts"
    }


@pytest.mark.parametrize("settings", [AWQ, GPTQ, FP8, NF4, COMPRESSED["NVFP4"]])
def test_experts_are_packed(settings):
    layout = quantization_of({**TINY_MOE, "transformers_version": "4.51.0"}, settings).layout
    assert layout.unpacked_bytes > 2 * 2 * 8 * 3 * 512 * 256


@pytest.mark.parametrize(
    "settings",
    [
        {**COMPRESSED["int4"], "ignore": ["re:vision_tower.*", "re:multi_modal_projector.*"]},
        {**COMPRESSED["int4"], "ignore": ["re:model.vision_tower.vision_model.*", "re:.*projector"]},
        {**NF4, "llm_int8_skip_modules": ["vision_tower.vision_model.encoder", "multi_modal_projector"]},
        {**FP8, "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector"]},
    ],
)
def test_a_tower_is_left_alone_under_the_name_of_any_release(settings):
    paths = packed_paths({**LLAVA, "text_config": TINY_LLAMA}, settings)
    assert (len(paths), all("language_model" in path for path in paths)) == (14, True)


def test_bitsandbytes_never_took_the_experts_of_gpt_oss():
    assert not any("experts" in path for path in packed_paths(example("gpt-oss-20b"), NF4))


def test_fp8_may_have_experts_of_four_bits():
    layout = quantization_of({**TINY_MOE, "expert_dtype": "fp4"}, FP8).layout
    assert {8 * layout.bytes_of(stack) / stack.size for stack in layout.stacks} == {4 + 8 / 32}


def test_calibration_does_not_reach_a_vision_tower():
    paths = packed_paths({**LLAVA, "text_config": {**TINY_LLAMA, "quantization_config": GPTQ}}, None)
    assert (len(paths), all("language_model" in path for path in paths)) == (14, True)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "exl2"}, "exl2"),
        ({"bits": 4, "group_size": 64}, "does not name"),
        ({**COMPRESSED["int4"], "format": "marlin-24"}, "marlin-24"),
        ({**COMPRESSED["int4"], "sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ({"quant_method": "torchao", "quant_type": "autoquant"}, "autoquant"),
    ],
)
def test_a_format_that_is_not_known_is_not_guessed_at(settings, named):
    with pytest.raises(UnknownFormat, match=named):
        quantization_of(TINY_LLAMA, settings)


@pytest.mark.parametrize(
    "settings",
    [
        "awq",
        {**AWQ, "bits": "four"},
        {**AWQ, "bits": -4},
        {**GPTQ, "group_size": 0},
        {**FP8, "weight_block_size": [0, 0]},
        {**NF4, "bnb_4bit_quant_storage": "nibble"},
        {**COMPRESSED["int4"], "ignore": ["re:("]},
        {"quant_method": "torchao"},
    ],
)
def test_settings_that_make_no_sense_are_refused(settings):
    with pytest.raises(Refusal, match="cannot read the quantization_config"):
        quantization_of(TINY_LLAMA, settings)


@pytest.mark.parametrize(
    ("flags", "fix"),
    [({"mode": "train"}, "--lora"), ({"mode": "train", "lora": 8, "strategy": "fsdp"}, "--quantize nf4")],
)
def test_what_packed_weights_cannot_do_is_refused(flags, fix):
    with pytest.raises(Refusal, match=fix):
        quantization_of(TINY_LLAMA, AWQ, **flags)


@pytest.mark.parametrize(("share", "is_doubted"), [(1.02, False), (1.5, True)])
def test_files_of_another_size_than_the_config_describes_are_flagged(tmp_path, share, is_doubted):
    plan = plan_for({**TINY_LLAMA, "quantization_config": AWQ}, tmp_path)
    found = Quantization(plan, model.build_on_meta(plan))
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(int(found.layout.total_bytes * share))
    at_stake = [caveat["uncounted"] for caveat in judged(checks.of_files(plan, found))]
    assert at_stake == [pytest.approx(found.layout.total_bytes / 2, abs=1)] * is_doubted


def test_real_quantized_weights_are_those_of_the_revision(monkeypatch):
    plan = plan_for(TINY_LLAMA, quantize="nf4")
    template = model.build_on_meta(plan)
    quantization = Quantization(plan, template)
    monkeypatch.setattr(source.Source, "revision", "v2")
    monkeypatch.setattr(patches, "prepare_to_load_quantized", lambda: None)
    monkeypatch.setattr(type(template), "from_pretrained", lambda _home, **options: options)
    assert model.load_quantized(plan, template, quantization, "cpu", with_weights=True)["revision"] == "v2"


def test_a_real_card_keeps_the_outlier_threshold_of_an_int8_checkpoint():
    settings = {"load_in_8bit": True, "llm_int8_threshold": 3.0}
    assert quantization_of(TINY_LLAMA, settings).format.for_loading([])["llm_int8_threshold"] == 3.0


def test_sparse_files_read_as_safetensors_and_take_no_room():
    config = json.loads((EXAMPLES / "llama-3-8b-bnb-4bit.json").read_text())
    tensors = quantization_of(config).layout.tensors("cpu")
    with sparse.checkpoint(tensors) as folder:
        assert sum(file.stat().st_blocks for file in folder.iterdir()) * 512 < 8 << 20
        files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        assert (files.keys(), len(set(files.values()))) == (tensors.keys(), 3)
        name = "model.layers.31.mlp.up_proj.weight.quant_state.bitsandbytes__nf4"
        with safe_open(folder / files[name], "pt") as file:
            assert json.loads(bytes(file.get_tensor(name).tolist()))["shape"] == [14336, 4096]
            assert not file.get_tensor("model.layers.31.mlp.up_proj.weight.absmax").any()


def test_modelopt_packs_each_layer_as_its_config_says(shared):
    config = json.loads((shared / "faults/configs/qwen3.6-27b-nvfp4.json").read_text())
    plan = plan_for(config)
    # That is what its files hold, with a layer for drafting that transformers does not load.
    assert Quantization(plan, model.build_on_meta(plan)).layout.total_bytes == pytest.approx(21.9e9, rel=0.05)


@pytest.mark.parametrize(("algorithm", "bits"), [("FP8", 8), ("NVFP4", 4.5)])
def test_modelopt_packs_all_but_what_it_ignores(algorithm, bits):
    settings = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["model.layers.0.*"]}
    plan = plan_for({**TINY_LLAMA, "quantization_config": settings})
    layout = Quantization(plan, model.build_on_meta(plan)).layout
    assert {matrix.path.split(".")[2] for matrix in layout.packed} == {"1"}
    assert 8 * layout.packed_bytes / sum(each.size for each in layout.packed) == pytest.approx(
        bits, abs=0.001
    )
