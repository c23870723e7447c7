"""`fit` and `run` skip most steps of a generation. `virtual/test_skipping.py` has more models."""

import pytest
from conftest import TINY_LLAMA

#: Large enough for the replay to leave small temporaries to the probe.
LARGE = {**TINY_LLAMA, "vocab_size": 1 << 20, "hidden_size": 1024, "num_key_value_heads": 8}
MIXTRAL = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 4}
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 150}
MIB = 1 << 20
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        pytest.param(LARGE, "--batch 2,16", id="dense"),
        pytest.param(LARGE | MIXTRAL, "--batch 2,16", id="experts", marks=slow),
        pytest.param(LARGE | MISTRAL, "--batch 2,16", id="sliding window", marks=slow),
        pytest.param(LARGE | {"num_hidden_layers": 8}, "--batch 16 --count 2", id="two cards", marks=slow),
        pytest.param(LARGE, "--batch 16 --alloc-conf expandable_segments:True", id="expandable", marks=slow),
        pytest.param(LARGE, "--batch 16 --quantize nf4", id="quantized", marks=slow),
    ],
)
def test_a_shortened_generation_gives_the_report_of_the_full_one(cli, config, flags):
    work = (config, "--mode", "generate", "--length", 90, "--new-tokens", 120, *flags.split())
    shortened = cli.fit(*work, "--verbose")
    full = cli.fit(*work, env={"VRAMSCOPE_SKIP_TOKENS": "off"})
    assert "not as predicted" not in shortened.stderr
    for run, reference in zip(shortened.report["runs"], full.report["runs"], strict=True):
        assert (run["verdict"], run["caveats"]) == ("fits", reference["caveats"])
        assert run["devices"] == reference["devices"]
        # The last token is not fed back.
        cache = run["batch"] * (90 + 119) * config["num_hidden_layers"] * 2 * 1024 * 2
        if config is LARGE:
            # The allocator may give a tensor of over 1 MiB a block that is up to 1 MiB larger.
            tensors = 2 * config["num_hidden_layers"]
            slack = tensors * MIB if cache / tensors > MIB and "expandable" not in flags else 0
            assert cache <= run["devices"][0]["at_peak"]["kv_cache"] <= cache + slack
        timing, expected = run["estimated_timing"], reference["estimated_timing"]
        assert timing["first_token"] == expected["first_token"]
        assert timing["per_token"] == pytest.approx(expected["per_token"], rel=0.001)


@slow
def test_memory_runs_out_at_the_same_request_in_a_skipped_step(cli):
    config = {**TINY_LLAMA, "num_key_value_heads": 8}
    work = (config, "--mode", "generate", "--batch", 512, "--length", 2, "--new-tokens", 160)
    work += ("--capacity", "900MiB", "--no-suggestions")
    shortened, full = cli.fit(*work).run, cli.fit(*work, env={"VRAMSCOPE_SKIP_TOKENS": "off"}).run
    assert shortened["verdict"] == "oom"
    for figure in ("ooms", "needed_at_least", "devices"):
        assert shortened[figure] == full[figure], figure


def test_a_cell_whose_steps_were_not_as_predicted_starts_again(cli):
    cli.write(
        "mine.py",
        """
        import torch, transformers

        class MyConfig(transformers.LlamaConfig):
            model_type = "mine"

        class MyModel(transformers.LlamaForCausalLM):
            config_class = MyConfig

            def forward(self, position_ids=None, attention_mask=None, **inputs):
                position = int(position_ids.max())
                if position > 30:
                    # It is largest within the steps that would be skipped.
                    torch.empty(1 << 30 if position == 35 else 1, dtype=torch.int8, device="cuda")
                return super().forward(position_ids=position_ids, attention_mask=attention_mask, **inputs)
        """,
    )
    classes = {"AutoConfig": "mine.MyConfig", "AutoModelForCausalLM": "mine.MyModel"}
    config = {**TINY_LLAMA, "model_type": "mine", "architectures": ["MyModel"], "auto_map": classes}
    flags = ("--trust-remote-code", "--task", "causal", "--mode", "generate", "--verbose")
    outcome = cli.fit(config, *flags, "--length", 12, "--new-tokens", 40)
    assert outcome.stderr.count("not as predicted") == 1
    assert (outcome.run["verdict"], outcome.device["peak_allocated"] >> 30) == ("fits", 1)


PROGRAM = """
    import json, torch, transformers
    from transformers.models.llama import modeling_llama
    config = transformers.AutoConfig.for_model(**{config})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.to_empty(device="cuda").eval()
    torch.manual_seed(0)
    ids = torch.randint(5, 500, ({batch}, 40)).cuda()
    mask = (torch.arange(40) >= torch.arange({batch})[:, None] % 7).long().cuda()
    seen, options = [], dict(attention_mask=mask, do_sample=True, max_new_tokens=100, pad_token_id=0)
    {before}
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(2):
        tokens = model.generate(ids, **options)
    end.record()
    requests = torch.cuda.memory_stats()["allocation.all.allocated"]
    print(json.dumps([tokens.tolist(), len(seen), start.elapsed_time(end), requests]))
"""
IRREGULAR = """
    def rotate(x, original=modeling_llama.rotate_half):
        seen.append(1)
        if len(seen) > 50:
            torch.empty(1 << 33 if len(seen) == 350 else 1, dtype=torch.int8, device="cuda")
        return original(x)
    modeling_llama.rotate_half = rotate
"""


def both_ways(cli, *flags, before="", config=LARGE, batch=8):
    source = PROGRAM.format(config=config, batch=batch, before=before)
    return cli.run(source, *flags), cli.run(source, *flags, env={"VRAMSCOPE_SKIP_TOKENS": "off"})


def test_a_programs_generation_is_shortened_with_the_same_peaks_tokens_and_time(cli):
    shortened, full = both_ways(cli)
    for part in ("verdict", "devices", "caveats"):
        assert shortened.run[part] == full.run[part], part
    timing, expected = shortened.run["estimated_timing"], full.run["estimated_timing"]
    assert timing["seconds"] == pytest.approx(expected["seconds"], rel=0.005)
    (tokens, _, time, requests), (all_tokens, _, full_time, all_requests) = shortened.printed, full.printed
    assert (tokens, time) == (all_tokens, pytest.approx(full_time, rel=0.005))
    assert requests < all_requests / 2


@pytest.mark.parametrize(
    "watcher",
    [
        "model.model.norm.register_forward_hook(lambda *_: seen.append(1))",
        pytest.param(
            "options['logits_processor'] = [lambda _, scores: seen.append(1) or scores]", marks=slow
        ),
        pytest.param(
            "model.lm_head.register_forward_hook(torch.no_grad()(lambda *_: seen.append(1)))", marks=slow
        ),
    ],
    ids=["a hook", "a processor", "a decorated hook"],
)
def test_a_program_that_sees_each_token_gets_them_all(cli, watcher):
    assert cli.run(PROGRAM.format(config=TINY_LLAMA, batch=8, before=watcher)).printed[1] == 200


def test_a_program_whose_steps_were_not_as_predicted_is_run_again_in_full(cli):
    outcome = cli.run(PROGRAM.format(config=TINY_LLAMA, batch=8, before=IRREGULAR))
    assert (outcome.run["verdict"], outcome.device["peak_allocated"] >> 30) == ("fits", 8), outcome.stderr
    assert "replayed" not in outcome.stderr


@slow
def test_a_second_run_that_finds_its_work_done_leaves_the_first_flagged(cli):
    resumes = "import os, sys; os.path.exists('done') and sys.exit(); open('done', 'w')"
    outcome = cli.run(
        PROGRAM.format(config=TINY_LLAMA, batch=8, before=resumes + IRREGULAR), "--allow-writes"
    )
    assert (outcome.run["verdict"], "VRAMSCOPE_SKIP_TOKENS=off" in outcome.headline) == ("tight", True)


@slow
def test_a_program_runs_out_at_the_same_request_in_a_skipped_step(cli):
    config = {**TINY_LLAMA, "num_key_value_heads": 8, "vocab_size": 512, "intermediate_size": 64}
    shortened, full = both_ways(cli, "--capacity", "1500MiB", config=config, batch=1024)
    assert shortened.run["verdict"] == "oom"
    for figure in ("ooms", "needed_at_least", "devices", "caveats"):
        assert shortened.run[figure] == full.run[figure], figure
