"""Vision and vision-language models."""

import json

import pytest
import transformers
from conftest import TINY_LLAMA
from plans import fed, worded
from vramscope._agent import environment
from vramscope._worker import Refusal, source

TOWER = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
VIT = {"model_type": "vit", "architectures": ["ViTForImageClassification"], **TOWER}
LLAVA = {
    "model_type": "llava",
    "architectures": ["LlavaForConditionalGeneration"],
    "text_config": TINY_LLAMA,
    "vision_config": {"model_type": "clip_vision_model", "image_size": 112, "patch_size": 14, **TOWER},
    "image_token_index": 4000,
}
QWEN = {
    **TINY_LLAMA,
    "model_type": "qwen2_vl",
    "architectures": ["Qwen2VLForConditionalGeneration"],
    "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]},
    "vision_config": {"depth": 2, "embed_dim": 128, "num_heads": 4, "hidden_size": 512},
    "image_token_id": 7001,
    "video_token_id": 7002,
    "vision_start_token_id": 7000,
}
IDEFICS = {
    "model_type": "idefics3",
    "architectures": ["Idefics3ForConditionalGeneration"],
    "text_config": {**TINY_LLAMA, "pad_token_id": 0},
    "vision_config": {"image_size": 128, "patch_size": 16, **TOWER},
    "image_token_id": 1,
    "pad_token_id": 0,
    "scale_factor": 2,
}
NEXT = {
    **LLAVA,
    "model_type": "llava_next",
    "architectures": ["LlavaNextForConditionalGeneration"],
    "image_grid_pinpoints": [[112, 224], [224, 112], [224, 224], [112, 336]],
}
#: Three tiles along the longer side, where the usual processor cuts four.
TILING = {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 384},
    "max_image_size": {"longest_edge": 128},
}

needs_pillow = pytest.mark.skipif(bool(environment.missing("PIL")), reason="processors need Pillow")


def save_processor(folder):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "<image>": 1}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
    images = transformers.Idefics3ImageProcessor.from_dict(TILING)
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=16)
    processor.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(IDEFICS))
    return processor


@pytest.mark.slow
def test_a_classifier_takes_what_a_plain_script_takes(cli):
    fitted = cli.fit(VIT, "--mode", "train", "--batch", 8, "--image-size", 384)
    plain = cli.run(
        """
        import torch, transformers
        config = transformers.AutoConfig.from_pretrained(".")
        model = transformers.AutoModelForImageClassification.from_config(config)
        optimizer = torch.optim.AdamW(model.cuda().parameters())
        images, labels = torch.rand(8, 3, 384, 384).cuda(), torch.zeros(8).long().cuda()
        for _ in range(3):
            loss = model(images, labels=labels, interpolate_pos_encoding=True).loss
            loss.backward(); optimizer.step(); optimizer.zero_grad(); del loss
    """,
        gpu="a100-80gb",
    )
    assert fitted.device["peak_allocated"] == plain.device["peak_allocated"]
    assert (fitted.report["workload"]["image_size"], "length" in fitted.run) == (384, False)


@pytest.mark.parametrize(
    ("config", "tokens"),
    [pytest.param(LLAVA, 256, marks=pytest.mark.slow), (QWEN, 64)],
    ids=["llava", "qwen"],
)
def test_an_image_takes_its_place_in_the_cache(cli, config, tokens):
    flags = ("--mode", "generate", "--length", 64, "--new-tokens", 1, "--dtype", "bf16", "--image-size", 224)
    outcome = cli.fit(config, *flags)
    assert outcome.run["verdict"] == "fits", outcome.stdout
    assert f"{tokens} tokens ahead of --length" in outcome.stdout
    assert outcome.device["at_peak"]["kv_cache"] == pytest.approx((64 + tokens) * 2 * 2 * 128 * 2, rel=0.02)
    assert not outcome.caveats("unknown_value")


@pytest.mark.slow
def test_sizes_that_a_model_does_not_have_are_refused(cli):
    cli.fit(VIT, "--length", 64).assert_error(2, "--image-size")
    cli.fit(TINY_LLAMA, "--image-size", 224).assert_error(2, "takes no images")


def test_with_only_a_config_the_tiles_are_the_usual_ones_and_are_flagged():
    plan, feed, shapes = fed(IDEFICS, 2, 8)
    assert shapes["pixel_values"] == (2, 17, 3, 128, 128)
    assert feed.image.sample.prompt.count(IDEFICS["image_token_id"]) == 17 * 16
    (caveat,) = worded(plan.facts)
    assert all(words in caveat for words in ("guessed from the config", "preprocessor_config.json", "Hub id"))


def test_with_no_pillow_the_processors_settings_still_count(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "missing", lambda *packages: list(packages))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(TILING))
    plan, _, shapes = fed(IDEFICS, 1, 8, home=tmp_path, image_size=832, image_height=480)
    assert shapes["pixel_values"] == (1, 3 * 2 + 1, 3, 128, 128)
    assert "pip install pillow" in worded(plan.facts)[0]


@needs_pillow
def test_the_inputs_are_those_of_the_models_processor(tmp_path):
    import PIL.Image

    processor = save_processor(tmp_path)
    real = processor(text="<image>", images=[PIL.Image.new("RGB", (832, 480))], return_tensors="pt")
    plan, feed, shapes = fed(source.find(str(tmp_path), None), 1, 8, image_size=832, image_height=480)
    assert feed.image.sample.prompt == real["input_ids"][0].tolist()
    assert all(shapes[name] == real[name].shape for name in ("pixel_values", "pixel_attention_mask"))
    assert worded(plan.facts) == []


@needs_pillow
def test_tokens_that_are_guessed_because_the_processor_failed_are_flagged(tmp_path):
    save_processor(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    plan, _, _ = fed(source.find(str(tmp_path), None), 1, 8)
    (caveat,) = worded(plan.facts)
    assert all(words in caveat for words in ("counted from the config", "it failed with"))


@needs_pillow
@pytest.mark.parametrize(
    ("config", "settings", "shape", "tokens"),
    [
        (IDEFICS, TILING, (1, 10, 3, 128, 128), 10 * (16 + 3)),
        (LLAVA, {"size": {"shortest_edge": 112}, "crop_size": 112}, (1, 3, 112, 112), 64),
        (QWEN, {"min_pixels": 3136, "max_pixels": 224 * 224}, (256, 1176), 1 + 64),
    ],
    ids=["tiled", "resized", "capped"],
)
def test_an_image_processor_with_no_tokenizer_is_used(tmp_path, config, settings, shape, tokens):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    plan, feed, shapes = fed(config, 1, 8, home=tmp_path, image_size=896)
    assert (shapes["pixel_values"], feed.added_tokens, worded(plan.facts)) == (shape, tokens, [])


@pytest.mark.parametrize(
    ("config", "shape"),
    [(VIT, (1, 3, 112, 336)), (QWEN, (8 * 24, 1176)), (NEXT, (1, 4, 3, 112, 112)), (LLAVA, (1, 3, 112, 112))],
    ids=["whole", "patches", "tiles", "resized"],
)
def test_an_image_need_not_be_square(config, shape):
    length = None if config is VIT else 8
    _, feed, shapes = fed(config, 1, length, image_size=336, image_height=112)
    assert (shapes["pixel_values"], feed.media.image_height) == (shape, 112)


def test_an_image_that_is_smaller_than_a_patch_is_refused():
    with pytest.raises(Refusal, match="squares of 28 pixels"):
        fed(QWEN, 1, 8, image_size=448, image_height=16)


@needs_pillow
def test_a_processor_leaves_the_cells_able_to_use_threads(cli):
    save_processor(cli.folder)
    outcome = cli.fit(".", "--image-size", "128,832x480", "--length", 8, env={"OMP_NUM_THREADS": "2"})
    square, wide = (run["devices"][0]["peak_allocated"] for run in outcome.report["runs"])
    assert square > wide
