"""What is made of a config: its limits, and the sizes that it leaves out."""

import json

import pytest
import torch
import transformers
from conftest import TINY_LLAMA
from plans import assumed, plan_for
from vramscope._worker import Refusal, limits, source

LLAVA = {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"]}


def without(config, key):
    return {name: value for name, value in config.items() if name != key}


def sizes_assumed(config):
    return {name: value for name, value in assumed(plan_for(config)).items() if not name.startswith("--")}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_gives_the_same_plan(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA, indent=2), encoding, newline="\r\n")
    assert plan_for(source.find(str(tmp_path), None)).settings == plan_for(TINY_LLAMA, tmp_path).settings


def test_a_config_under_a_tilde_does_not_own_the_files_beside_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "small.json").write_text(json.dumps(TINY_LLAMA))
    assert source.find("~/small.json", None).is_lone_config


def test_a_nested_count_is_refused_by_its_path(cli):
    config = {**LLAVA, "text_config": {**TINY_LLAMA, "num_hidden_layers": 10_000_000}}
    cli.fit(config).assert_error(2, '"text_config.num_hidden_layers" to 10000000', "the limit is 10000")


@pytest.mark.parametrize(
    "settings",
    [
        {"thinker": {"parts": [{"text": {"n_layer": 10_001}}]}},
        {"num_layers": 1e7},
        {"encoder_layers": "1e7"},
        {"n_layers": 10**400},
        {"layers_per_block": 10**6},
        {"num_layers_decoder": 10**6},
        {"vision_config": {"depth": 10**6}},
        {"depths": [2, 10**6]},
        {"depths": [4000, 4000, 4000]},
        {"num_local_experts": 10**6},
        {"moe_num_experts": [64, 10**6]},
        {"num_labels": 10**9},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_count_of_any_name_and_form_has_a_limit(settings):
    with pytest.raises(Refusal, match="the limit is"):
        limits.check(settings, "config.json")


def test_a_large_number_that_counts_no_layers_passes():
    settings = {
        "vocab_size_per_layer_input": 262_144,
        "rope_theta_per_layer": [1e6, 1e6],
        "moe_layers": list(range(400)),
        "label2id": {"building blocks": 20_000},
        "num_experts": 16_384,
    }
    assert limits.check(settings, "config.json") is None


def test_a_model_that_never_stops_growing_is_stopped(monkeypatch):
    monkeypatch.setattr(limits, "MAX_MODULES", 100)
    with pytest.raises(Refusal, match="over 100 modules"), limits.building("model"):
        torch.nn.ModuleList(torch.nn.ReLU() for _ in range(10**9))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (TINY_LLAMA, {}),
        # This one follows from the number of heads.
        (without(TINY_LLAMA, "num_key_value_heads"), {}),
        ({**without(TINY_LLAMA, "num_hidden_layers"), "num_layers": 2}, {"num_hidden_layers": "32"}),
        (
            {"model_type": "gpt2", "hidden_size": 64, "n_head": 4, "vocab_size": 99},
            {"n_layer": "12"},
        ),
        (
            {**LLAVA, "text_config": without(TINY_LLAMA, "intermediate_size")},
            {"text_config.intermediate_size": "11008", "vision_config": "CLIPVisionConfig"},
        ),
    ],
    ids=["whole", "derived", "misnamed", "alias", "nested"],
)
def test_a_default_that_stands_in_for_a_size_is_listed(config, expected):
    assert sizes_assumed(config) == expected


def test_sizes_at_the_top_count_for_the_text_model():
    listed = sizes_assumed({**TINY_LLAMA, "model_type": "qwen2_vl", "architectures": None})
    assert list(listed) == ["vision_config"]


def test_a_config_becomes_what_autoconfig_makes_of_it(tmp_path):
    # AutoConfig takes this for another model type.
    config = {"model_type": "mistral", "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert type(plan_for(config).config) is type(transformers.AutoConfig.from_pretrained(tmp_path))


def test_the_plan_has_no_quantization_and_the_source_keeps_it():
    packed = {"quantization_config": {"quant_method": "awq"}}
    plan = plan_for({**LLAVA, **packed, "text_config": {**TINY_LLAMA, **packed}})
    assert "quant" not in str(plan.settings)
    assert "quantization_config" in plan.source.config["text_config"]


@pytest.mark.parametrize("given", ["models/small.gguf", "models"])
def test_a_gguf_file_is_refused_as_what_it_is(cli, given):
    with cli.write("models/small.gguf", "GGUF\3").open("ab") as file:
        file.truncate(1 << 30)
    cli.fit(given).assert_error(2, "GGUF", "llama.cpp")
