"""A shortened generation against the full one, by every statistic that PyTorch's allocator keeps."""

import gc
import os
from unittest import mock

import pytest
import torch
import transformers
from _vramscope._agent import skipping
from _vramscope._worker import Misprediction

PROMPT, NEW_TOKENS = 40, 64
SMALL = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
ROPE = {"type": "longrope", "short_factor": [1.0] * 32, "long_factor": [2.0] * 32}


def build(model_type, attention=None, **settings):
    config = transformers.AutoConfig.for_model(model_type, **SMALL | settings)
    kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    gc.collect()
    torch.cuda.empty_cache()
    model = getattr(transformers, kind).from_config(config, attn_implementation=attention)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0, decoder_start_token_id=0)
    model.generation_config.eos_token_id = None
    return model.half().cuda().eval()


def stop(token):
    raise Misprediction(token)


def generate(model, mistakes=None, batch=64, new_tokens=NEW_TOKENS):
    """Gives the output's shape with the allocator's statistics, and the tokens that were really run."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    prompt, real = torch.randint(5, 500, (batch, PROMPT)).cuda(), []
    in_full = mock.patch.dict(os.environ, VRAMSCOPE_SKIP_TOKENS="off")
    with in_full if mistakes is None else skipping.shortened(model, new_tokens, stop, mistakes, real.append):
        tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new_tokens)
    return (tokens.shape, torch.cuda.memory_stats()), real


@pytest.fixture(autouse=True)
def with_workspace():
    """cuBLAS has its workspace."""
    generate(build("llama"), new_tokens=2)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        pytest.param("llama", {}, id="dense"),
        pytest.param("llama", {"attention": "eager"}, id="eager attention", marks=pytest.mark.slow),
        pytest.param("mixtral", {"num_local_experts": 4}, id="experts"),
        pytest.param("mistral", {"sliding_window": 71}, id="a window that fills"),
        pytest.param("mistral", {"sliding_window": 16}, id="a full window", marks=pytest.mark.slow),
        pytest.param("mamba", {}, id="no attention", marks=pytest.mark.slow),
        pytest.param("bart", {"decoder_layers": 1}, id="an encoder and a decoder", marks=pytest.mark.slow),
        pytest.param(
            "phi3",
            {"original_max_position_embeddings": 75, "rope_scaling": ROPE},
            id="a cache that is remade",
        ),
    ],
)
def test_the_allocator_cannot_tell_a_shortened_generation_from_the_full_one(model_type, settings):
    shortened, real = generate(build(model_type, **settings), mistakes=[])
    assert shortened == generate(build(model_type, **settings))[0]
    assert len(real) < NEW_TOKENS * 0.8
    assert (real[:3], real[-3:]) == ([0, 1, 2], [NEW_TOKENS - 3, NEW_TOKENS - 2, NEW_TOKENS - 1])


def with_extra(extra):
    """A model that calls `extra` in each pass, with the position of its last token."""

    def hook(_module, _arguments, named):
        extra(int(named["position_ids"].max()))

    model = build("llama")
    model.model.register_forward_pre_hook(hook, with_kwargs=True)
    return model


def test_steps_that_repeat_in_eights_are_skipped_and_positions_go_on_counting():
    positions = []

    def pad(position):
        positions.append(position)
        if position % 8:
            torch.empty(position // 8, 8, 1 << 14, device="cuda")

    model = with_extra(pad)
    shortened, real = generate(model, mistakes=[])
    assert positions == [PROMPT - 1 + token for token in real]
    assert shortened == generate(model)[0]
    assert len(real) < NEW_TOKENS * 0.8


def test_a_change_within_skipped_steps_is_caught_and_those_are_run_the_next_time():
    model = with_extra(lambda position: torch.empty((position > 85) << 20, device="cuda"))
    with pytest.raises(Misprediction) as caught:
        generate(model, mistakes=[])
    mistakes = [caught.value.token]
    del caught
    gc.collect()
    shortened, real = generate(model, mistakes)
    assert shortened == generate(model)[0]
    assert set(range(mistakes[0], NEW_TOKENS)) < set(real) < set(range(NEW_TOKENS))


@pytest.mark.parametrize("habit", ["squares", "leaks", "empties the cache"])
def test_steps_with_no_trend_are_all_run(habit):
    kept = []
    extras = {
        "squares": lambda position: torch.empty(position, position, device="cuda"),
        "leaks": lambda _: kept.append(torch.empty(8, device="cuda")),
        "empties the cache": lambda _: [torch.empty(1 << 28, device="cuda").shape, torch.cuda.empty_cache()],
    }
    assert generate(with_extra(extras[habit]), mistakes=[], new_tokens=24)[1] == list(range(24))
