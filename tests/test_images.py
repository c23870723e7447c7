"""Vision and vision-language models."""

import pytest
from conftest import TINY_LLAMA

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


@pytest.mark.parametrize(("config", "tokens"), [(LLAVA, 256), (QWEN, 64)], ids=["llava", "qwen"])
def test_an_image_takes_its_place_in_the_cache(cli, config, tokens):
    flags = ("--mode", "generate", "--length", 64, "--new-tokens", 1, "--dtype", "bf16", "--image-size", 224)
    outcome = cli.fit(config, *flags)
    assert outcome.run["verdict"] == "fits", outcome.stdout
    assert f"{tokens} tokens ahead of --length" in outcome.stdout
    assert outcome.device["at_peak"]["kv_cache"] == pytest.approx((64 + tokens) * 2 * 2 * 128 * 2, rel=0.02)
    assert not outcome.caveats("unknown_value")


def test_sizes_that_a_model_does_not_have_are_refused(cli):
    cli.fit(VIT, "--length", 64).assert_error(2, "--image-size")
    cli.fit(TINY_LLAMA, "--image-size", 224).assert_error(2, "takes no images")
