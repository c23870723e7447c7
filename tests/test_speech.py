"""Models that take sound."""

import json

import pytest
from conftest import TINY_LLAMA
from plans import assumed, fed, worded
from vramscope._worker import Refusal

WHISPER = {
    "model_type": "whisper",
    "architectures": ["WhisperForConditionalGeneration"],
    "d_model": 128,
    "vocab_size": 4000,
    "num_mel_bins": 128,
    "encoder_layers": 2,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 256,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}
ENCODER = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
WAV2VEC2 = {"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForCTC"], "vocab_size": 32, **ENCODER}
W2V_BERT = {**WAV2VEC2, "model_type": "wav2vec2-bert", "architectures": ["Wav2Vec2BertForCTC"]}
QWEN_AUDIO = {
    "model_type": "qwen2_audio",
    "architectures": ["Qwen2AudioForConditionalGeneration"],
    "audio_config": {**WHISPER, "model_type": "qwen2_audio_encoder", "architectures": None},
    "text_config": TINY_LLAMA,
    "audio_token_index": 7000,
}

TRAINING = """
    model.train()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        loss = model(**inputs).loss
        loss.backward(); optimizer.step(); optimizer.zero_grad(); del loss
"""


def plain_script(auto_class, inputs, work):
    return f"""
    import torch, transformers
    config = transformers.AutoConfig.from_pretrained(".", layerdrop=0.0)
    model = transformers.{auto_class}.from_config(config).cuda().eval()
    inputs = {{name: tensor.cuda() for name, tensor in dict({inputs}).items()}}
    {work.strip()}
    """


@pytest.mark.parametrize(
    ("config", "flags", "script"),
    [
        pytest.param(
            WHISPER,
            "--mode train --length 100",
            plain_script(
                "AutoModelForSpeechSeq2Seq",
                "labels=torch.ones(20, 100).long(), input_features=torch.rand(20, 128, 3000)",
                TRAINING,
            ),
            id="whisper-train",
        ),
        pytest.param(
            WHISPER,
            "--mode generate --new-tokens 8",
            plain_script(
                "AutoModelForSpeechSeq2Seq",
                "input_features=torch.rand(20, 128, 3000)",
                "model.generate(**inputs, max_new_tokens=8)",
            ),
            id="whisper-generate",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            WAV2VEC2,
            "--mode train",
            plain_script(
                "AutoModelForCTC",
                "input_values=torch.rand(20, 480_000), labels=torch.ones(20, 480).long()",
                TRAINING,
            ),
            id="ctc-train",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_fit_takes_what_a_plain_script_takes(cli, config, flags, script):
    fitted = cli.fit(config, "--batch", 20, *flags.split())
    plain = cli.run(script, gpu="a100-80gb")
    assert (fitted.run["verdict"], fitted.report["workload"]["audio_seconds"]) == ("fits", 30)
    assert fitted.device["peak_allocated"] == pytest.approx(plain.device["peak_allocated"], abs=2048)


@pytest.mark.slow
def test_the_longest_clip_is_found(cli):
    config = {**WAV2VEC2, "feat_extract_norm": "layer"}
    outcome = cli.fit(config, "--mode", "train", "--batch", 20, "--max", "audio-seconds", gpu="t4")
    (maximum,) = outcome.report["maxima"]
    verdicts = {run["audio_seconds"]: run["verdict"] for run in outcome.report["runs"]}
    assert verdicts[maximum["largest"]] in ("fits", "tight")
    assert verdicts[maximum["largest"] + 1] == "oom"


@pytest.mark.slow
def test_whisper_tiny_is_whole(cli, hub):
    outcome = cli.fit(hub("openai/whisper-tiny"), "--mode", "train", "--lora", 8, "--checkpointing")
    assert (outcome.report["model"]["parameters"], outcome.run["verdict"]) == (37_760_640, "fits")


@pytest.mark.parametrize(
    ("config", "seconds", "name", "shape"),
    [
        (WHISPER, 5, "input_features", (2, 128, 3000)),
        (WHISPER, 100, "input_features", (2, 128, 3000)),
        (WAV2VEC2, 2.5, "input_values", (2, 40_000)),
        (WAV2VEC2, 80_000.5, "input_values", (2, 1_280_008_000)),
        (W2V_BERT, 3, "input_features", (2, 149, 160)),
        (W2V_BERT, 3603, "attention_mask", (2, 149 + 3600 * 50)),
    ],
)
def test_a_clip_has_the_shape_that_its_extractor_gives(config, seconds, name, shape):
    assert fed(config, 2, audio_seconds=seconds)[2][name] == shape


def test_the_models_own_extractor_is_used(tmp_path):
    settings = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 8000}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings | {"return_attention_mask": True}))
    plan, _, shapes = fed(WAV2VEC2, home=tmp_path, audio_seconds=2)
    assert shapes == {"input_values": (1, 16_000), "attention_mask": (1, 16_000)}
    assert "audio features" not in assumed(plan)


@pytest.mark.parametrize(("mode", "words"), [("train", "is cut to that"), ("generate", "windows in turn")])
def test_whisper_says_what_becomes_of_a_long_clip(mode, words):
    plan, _, _ = fed(WHISPER, mode=mode, audio_seconds=100)
    (caveat,) = worded(plan.facts)
    assert words in caveat
    assert "multiply --batch by 4" in caveat


def test_whispers_length_is_its_decoders():
    assert [(each.axis, each.most) for each in fed(WHISPER)[1].scales] == [
        ("length", 448),
        ("audio-seconds", 30),
    ]
    with pytest.raises(Refusal, match="at most 447 tokens"):
        fed(WHISPER, mode="generate", new_tokens=448)


@pytest.mark.parametrize("seconds", [0.001, 1e7])
def test_a_clip_of_no_sensible_length_is_refused(seconds):
    with pytest.raises(Refusal, match="Change --audio-seconds"):
        fed(WAV2VEC2, audio_seconds=seconds)


def test_training_drops_no_layer():
    plan, _, _ = fed({**WAV2VEC2, "layerdrop": 0.5}, mode="train")
    assert (plan.config.layerdrop, assumed(plan)["layerdrop"]) == (0, "0")


def test_a_language_model_gets_a_clip_among_its_tokens():
    _, feed, shapes = fed(QWEN_AUDIO, 2, 8, audio_seconds=10)
    assert feed.positions == TINY_LLAMA["max_position_embeddings"]
    assert (shapes["input_features"], shapes["input_ids"]) == ((2, 128, 3000), (2, 250 + 8))


def test_a_language_model_that_gets_no_clip_says_so():
    plan, _, shapes = fed(QWEN_AUDIO, 1, 8, task="causal")
    assert "input_features" not in shapes
    assert "also takes audio, and gets none" in worded(plan.facts)[0]
