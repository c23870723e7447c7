"""Each kind of model that `fit` and `bench` know. A new family adds its rows here."""

import json

import pytest
import transformers
from conftest import TINY_LLAMA
from plans import plan_for, worded
from vramscope._worker import Refusal, weights
from vramscope._worker.transformer.model import build_without_weights

SMALL = {"vocab_size": 4000, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
T5 = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "num_layers": 2}


def plan_of(model_type, architecture, **flags):
    return plan_for({"model_type": model_type, "architectures": architecture and [architecture]}, **flags)


@pytest.mark.parametrize(
    ("model_type", "architecture", "task"),
    [
        ("llama", "LlamaForCausalLM", "causal"),
        ("llama", "LlamaForSequenceClassification", "embedding"),
        ("llama", None, "causal"),
        ("bert", "BertForMaskedLM", "masked"),
        ("bert", None, "embedding"),
        ("t5", "T5ForConditionalGeneration", "seq2seq"),
        ("t5", "T5EncoderModel", "embedding"),
        ("vit", "ViTForImageClassification", "vision"),
        ("resnet", None, "vision"),
        ("clip", None, "embedding"),
        ("llava", "LlavaForConditionalGeneration", "vision-language"),
        ("llava", None, "vision-language"),
        ("whisper", "WhisperForConditionalGeneration", "speech-seq2seq"),
        ("whisper", None, "speech-seq2seq"),
        ("whisper", "WhisperForAudioClassification", "audio-classification"),
        ("whisper", "WhisperForCausalLM", "causal"),
        ("wav2vec2", "Wav2Vec2ForCTC", "speech-ctc"),
        ("wav2vec2", "Wav2Vec2ForPreTraining", "embedding"),
        ("seamless_m4t", "SeamlessM4TForSpeechToText", "speech-seq2seq"),
        ("seamless_m4t", None, "seq2seq"),
        ("qwen2_audio", "Qwen2AudioForConditionalGeneration", "audio-language"),
    ],
)
def test_the_config_decides_the_family(model_type, architecture, task):
    assert plan_of(model_type, architecture).family.task == task


@pytest.mark.parametrize(
    ("model_type", "architecture"),
    [
        ("llama", "LlamaForTimeTravel"),
        ("llama", "OtherForConditionalGeneration"),
        ("moshi", "MoshiForConditionalGeneration"),
    ],
)
def test_an_architecture_of_no_family_is_refused_by_name(model_type, architecture):
    with pytest.raises(Refusal, match=f"{architecture}.*`vramscope run`.*--task: causal"):
        plan_of(model_type, architecture)
    assert plan_of(model_type, architecture, task="causal").family.task == "causal"


@pytest.mark.parametrize(
    ("model_type", "architecture", "words"),
    [
        ("bert", "BertForQuestionAnswering", "The head of BertForQuestionAnswering is left out"),
        ("llama", "LlavaLlamaForCausalLM", "These figures are for LlamaForCausalLM"),
        ("seamless_m4t", "SeamlessM4TModel", "These figures are for SeamlessM4TForTextToText"),
        ("moshi", None, "MoshiForCausalLM may be only a part"),
    ],
)
def test_another_class_never_runs_in_silence(model_type, architecture, words):
    (caveat,) = worded(plan_of(model_type, architecture).facts)
    assert words in caveat


@pytest.mark.slow
def test_every_causal_model_of_transformers_is_built_or_flagged():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as names

    for model_type, architecture in names.items():
        # A few types have no usable defaults, or need a package that is absent.
        try:
            transformers.AutoConfig.for_model(model_type)
        except Exception:
            continue
        plan = plan_of(model_type, architecture)
        assert plan.family.class_name(plan) == architecture or worded(plan.facts), architecture


TRAINED = [
    ({"model_type": "bert", "architectures": ["BertModel"], **SMALL}, "BertModel"),
    ({"model_type": "bert", "architectures": ["BertForMaskedLM"], **SMALL}, "BertForMaskedLM"),
    (T5, "T5ForConditionalGeneration"),
]


@pytest.mark.parametrize(("config", "expected"), TRAINED)
def test_each_kind_of_model_has_a_loss_that_reaches_its_layers(config, expected):
    plan = plan_for({**config, "decoder_start_token_id": 0}, mode="train")
    model = build_without_weights(plan)
    weights.put(model, fill=True, device_of=lambda _: "cpu")
    inputs = plan.family.feed(plan, model).batch(2, 8, "cpu")
    plan.family.loss(model(**inputs), inputs).backward()
    assert type(model).__name__ == expected
    assert model.get_input_embeddings().weight.grad is not None


@pytest.mark.parametrize(
    ("config", "mode", "expected"),
    [
        (T5, "generate", "T5ForConditionalGeneration"),
        *(pytest.param(config, "train", name, marks=pytest.mark.slow) for config, name in TRAINED),
    ],
)
def test_each_kind_of_model_is_recognised_and_runs(cli, config, mode, expected):
    outcome = cli.fit({**config, "decoder_start_token_id": 0}, "--mode", mode, "--length", 64)
    assert (outcome.report["model"]["class"], outcome.run["verdict"]) == (expected, "fits")
    split = outcome.device["at_peak"]
    assert split["parameters"] >= 4 * outcome.report["model"]["parameters"]
    assert (split["optimizer"] > split["parameters"]) == (mode == "train")
    assert not outcome.caveats("unknown_value")


def test_a_task_that_does_not_exist_is_refused_with_those_that_do(cli):
    cli.fit(TINY_LLAMA, "--task", "casual").assert_error(2, "no task casual", "causal, embedding")


def test_a_new_family_is_one_file(cli, installation):
    installation.add_family(
        "sequence_classifier",
        """
        from .base import Family

        class SequenceClassifier(Family):
            auto_class = "AutoModelForSequenceClassification"
            table = "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES"
            priority = 30
            endings = ("ForSequenceClassification",)

        FAMILY = SequenceClassifier()
        """,
    )
    cli.write("config.json", json.dumps({**TINY_LLAMA, "architectures": ["LlamaForSequenceClassification"]}))
    outcome = cli.fit("config.json", program=installation.program)
    assert (outcome.report["workload"]["task"], outcome.run["verdict"]) == ("sequence-classifier", "fits")
    assert outcome.report["model"]["class"] == "LlamaForSequenceClassification"
