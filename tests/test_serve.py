"""`serve`, and `run -- vllm serve`. Most tests that start vLLM are in the slow tier."""

import csv
import json
import sys
from pathlib import Path

import pytest
from conftest import EXAMPLES, ROOT, TINY_LLAMA
from vramscope._worker import Refusal
from vramscope._worker.serve import settings

VLLM_PYTHON = ROOT / ".venv-vllm/bin/python"
GIB = 1 << 30
#: Two layers, each with a key and a value for two heads of 64, in 16 bits.
TOKEN_BYTES = 2 * 2 * 2 * 64 * 2
#: The same with 32 KiB for a token, so that a long request fills a small card.
WIDE = {
    **TINY_LLAMA,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 1 << 18,
}
EXPERTS_IN_FP8 = {
    **TINY_LLAMA,
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "head_dim": 64,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 2048,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}
#: Five layers of every six have a window, as in Gemma 3.
GEMMA = {
    **TINY_LLAMA,
    "model_type": "gemma3_text",
    "architectures": ["Gemma3ForCausalLM"],
    "num_hidden_layers": 12,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "sliding_window": 1024,
    "max_position_embeddings": 1 << 17,
}
HYBRID = {
    **TINY_LLAMA,
    "model_type": "qwen3_next",
    "architectures": ["Qwen3NextForCausalLM"],
    "num_hidden_layers": 4,
    "num_experts": 16,
    "num_experts_per_tok": 2,
}
LLAVA = {
    "model_type": "llava",
    "architectures": ["LlavaForConditionalGeneration"],
    "torch_dtype": "bfloat16",
    "image_token_index": 3,
    "text_config": TINY_LLAMA,
    "vision_config": {
        "model_type": "clip_vision_model",
        "image_size": 224,
        "patch_size": 14,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 3,
        "num_attention_heads": 16,
    },
}


def serve(cli, model, flags, python=VLLM_PYTHON):
    if isinstance(model, dict):
        # As an editor on Windows saves it.
        model = cli.write("my model.json", "\ufeff" + json.dumps(model))
    return cli("serve", model, "--python", python, "--offline", "--json", cli.report, *flags.split())


@pytest.fixture
def with_vllm(cli):
    if not VLLM_PYTHON.exists():
        pytest.skip("vLLM is not installed. Run `scripts/test`")
    return cli


def test_with_no_vllm_it_says_how_to_install_it(cli):
    outcome = serve(cli, TINY_LLAMA, "--gpu l4", python=sys.executable)
    outcome.assert_error(1, "has none", "pip install --upgrade vllm", "No GPU is needed")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "name a card"),
        ("--gpu l4 --count 3 -- -pp 2", "do not divide into 2 stages"),
        ("--gpu l4 -- --tensor-parallel-size=two", "takes a number of cards"),
        ("--gpu l4 --count 32", "at most 16"),
        ("--gpu l4 --count 2 -- -dp 2", "vramscope run"),
        ("--gpu l4 --price h100=2", "not in --gpu"),
        ("--gpu l4 --length 1k --prompt-tokens 1000 --new-tokens 100", "Raise --length"),
        ("--gpu l4 --prompt-tokens 100 --prefix-tokens 200", "Lower --prefix-tokens"),
        ("--gpu l4 --users 8 --requests 4", "Raise --requests"),
        ("--gpu l4 --users 1,8 --rate 2", "one number"),
        ("--gpu l4 --rate 0", "requests a second"),
        ("--gpu l4 --count 1,2 -- -tp 2", "Drop -tp"),
        ("--gpu l4,h100 --price l4=1 --max-per-token 30ms", "h100 has no price"),
    ],
)
def test_bad_flags_are_refused_before_anything_starts(cli, flags, words):
    serve(cli, TINY_LLAMA, flags, python="/no/such/python").assert_error(2, words)


def test_a_dry_run_keeps_vllm_quiet_and_its_caches_in_scratch(cli):
    names = "VLLM_NO_USAGE_STATS FLASHINFER_NO_DOWNLOAD VLLM_HOST_IP VLLM_CACHE_ROOT VRAMSCOPE_SCRATCH"
    *switches, address, cache, stage = cli.shell(f"printenv {names}").stdout.split()
    assert (switches, address) == (["1", "1"], "127.0.0.1")
    assert cache.startswith(stage)


def test_the_cheapest_server_within_the_limits_comes_first_with_its_command(with_vllm):
    flags = "--gpu l4 --count 2,1 --price 1 --prompt-tokens 2000 --new-tokens 50 --max-first-token 100ms"
    outcome = serve(with_vllm, WIDE, f"{flags} --html page.html -- --enforce-eager --max-num-seqs 64")
    assert outcome.stdout.startswith("The cheapest within 100 ms for the first token is"), outcome.stderr
    costs = []
    for serving in (run["serving"] for run in outcome.report["runs"]):
        most, loads = (
            serving["users_within_limits"],
            {each["users"]: each for each in serving["speed"]["loads"]},
        )
        assert loads[most]["first_token"]["seconds"] <= 0.1 < loads[64]["first_token"]["seconds"]
        assert loads[64]["first_token_p99"]["seconds"] > 2 * loads[64]["first_token"]["seconds"]
        costs.append(loads[most]["cost_per_million_tokens"])
    assert (len(costs), costs) == (2, sorted(costs))
    assert "model.json' --max-model-len 2050" in outcome.stdout
    assert "latency against throughput" in (with_vllm.folder / "page.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("model", [EXAMPLES / "gpt-oss-20b.json", GEMMA], ids=["gpt-oss", "gemma"])
def test_with_a_window_the_users_are_those_that_the_scheduler_keeps_running(with_vllm, model):
    # The answers are long enough for the cache to fill before any request ends.
    flags = "--gpu h100 --prompt-tokens 15384 --new-tokens 1000 --users 250 --requests 250 -- --enforce-eager"
    capacity = "--capacity 32GiB " if isinstance(model, Path) else "--capacity 8GiB "
    serving = serve(with_vllm, model, capacity + flags).run["serving"]
    (load,) = serving["speed"]["loads"]
    assert serving["users"] == pytest.approx(load["most_running"], rel=0.05)
    assert serving["users"] > 1.2 * serving["kv_cache_tokens"] / 16_384


@pytest.mark.slow
def test_a_shared_prefix_is_read_once_and_a_stream_comes_at_its_rate(with_vllm):
    def load(flags):
        common = "--gpu l4 --prompt-tokens 30000 --new-tokens 20 --rate 0.5 --requests 40"
        return serve(with_vllm, WIDE, f"{common} {flags} -- --enforce-eager").run["serving"]["speed"][
            "loads"
        ][0]

    apart, shared = load(""), load("--prefix-tokens 29000")
    assert shared["first_token"]["seconds"] < apart["first_token"]["seconds"] / 3
    assert shared["tokens_per_s"] == pytest.approx(0.5 * 20, rel=0.1)


@pytest.mark.slow
def test_a_hybrids_recurrent_layers_are_flagged_and_its_long_answers_keep_their_pace(with_vllm):
    def speed(new_tokens):
        flags = f"--gpu h100 --prompt-tokens 500 --new-tokens {new_tokens} --users 8"
        return serve(with_vllm, HYBRID, f"{flags} -- --enforce-eager --max-num-seqs 8").run["serving"][
            "speed"
        ]

    short, long = speed(8), speed(3000)
    assert "recurrent" in short["left_out"][0]
    assert long["loads"][0]["per_token"]["seconds"] == pytest.approx(
        short["loads"][0]["per_token"]["seconds"], rel=0.1
    )


@pytest.mark.slow
def test_limits_that_nothing_meets_give_the_nearest(with_vllm):
    outcome = serve(
        with_vllm, WIDE, "--gpu l4 --length 8k --max-per-token 1ms -- --enforce-eager --max-num-seqs 4"
    )
    assert (outcome.status, outcome.run["serving"]["users_within_limits"]) == (3, 0)
    assert outcome.stdout.startswith(
        "No user is served within 1.00 ms for each further token. The nearest is"
    )


@pytest.mark.slow
def test_the_cache_is_what_is_left_and_graphs_serve_at_a_price(with_vllm):
    flags = "--gpu l4 --length 2k --price 0.8 --csv out.csv -- --gpu-memory-utilization 0.8 --max-num-seqs 16"
    outcome = serve(with_vllm, TINY_LLAMA, flags)
    assert (outcome.status, outcome.run["verdict"], outcome.run["caveats"]) == (0, "fits", []), outcome.stdout
    serving, device = outcome.run["serving"], outcome.device
    assert serving["engine"] == "vllm"
    assert f"vllm=={outcome.report['versions']['vllm']}\n" in (ROOT / "requirements/vllm.txt").read_text()
    assert serving["kv_cache"] == serving["kv_cache_tokens"] * TOKEN_BYTES
    # vLLM keeps one block of 16 tokens for itself.
    assert serving["users"] == (serving["kv_cache_tokens"] - 16) // 2048
    assert (
        0.8 * device["capacity"] - GIB < serving["kv_cache"] < 0.8 * device["capacity"] - serving["weights"]
    )
    assert serving["cuda_graphs"] > device["cuda_graphs"] > 0
    # That is the API server's default on this card. `LLM()` has 8,192.
    assert serving["max_batched_tokens"] == 2048
    assert "vLLM runs at most 16 at once" in outcome.stdout

    alone, *_, busiest = loads = serving["speed"]["loads"]
    assert [load["users"] for load in loads] == [1, 8, 16]
    assert serving["requests_served"] == 1
    assert alone["per_token"]["low"] < alone["per_token"]["seconds"] < busiest["per_token"]["seconds"]
    assert busiest["cost_per_million_tokens"] == pytest.approx(0.8 / 3600 * 1e6 / busiest["tokens_per_s"])
    (row,) = csv.DictReader((with_vllm.folder / "out.csv").read_text().splitlines())
    assert (row["users"], row["busiest_users"]) == (str(serving["users"]), "16")


@pytest.mark.slow
def test_a_length_that_does_not_start_gets_the_longest_and_changes_that_were_run(with_vllm):
    outcome = serve(with_vllm, WIDE, "--gpu l4 --capacity 8GiB -- --enforce-eager")
    assert (outcome.status, outcome.run["verdict"]) == (3, "oom"), outcome.stdout + outcome.stderr
    assert [oom["cause"] for oom in outcome.run["ooms"]] == ["kv_cache"]
    longest = outcome.run["serving"]["longest_length"]
    # vLLM's first forecast is over 7 GiB, and leaves out the GiB that it keeps free after its warm-up.
    assert 5 * GIB < longest * (32 << 10) < 7 * GIB
    assert f"{longest:,}" in outcome.stdout
    found = dict(suggestion["flags"] for suggestion in outcome.run["suggestions"])
    assert list(found) == ["--max-model-len", "--kv-cache-dtype", "--tensor-parallel-size"]
    assert 0.8 * longest < int(found["--max-model-len"]) < longest
    assert all(suggestion["users"] >= 1 for suggestion in outcome.run["suggestions"])


@pytest.mark.slow
def test_a_list_of_cards_gives_a_row_for_each(with_vllm):
    large = {**TINY_LLAMA, "hidden_size": 8192, "num_attention_heads": 64, "intermediate_size": 300_000}
    outcome = serve(with_vllm, large, "--gpu l4,b200 -- --enforce-eager --max-num-batched-tokens 1024")
    small, big = outcome.report["runs"]
    assert (outcome.status, small["verdict"], big["verdict"]) == (0, "oom", "fits"), outcome.stdout
    assert outcome.stdout.startswith("vLLM starts on 1 of 2 cards")
    assert f"{big['serving']['kv_cache_tokens']:,}" in outcome.stdout
    # A token cannot come sooner than the weights are read, at 8 TB/s.
    assert big["serving"]["speed"]["loads"][0]["per_token"]["seconds"] > big["serving"]["weights"] / 8e12


@pytest.mark.slow
def test_experts_in_fp8_share_two_cards_over_symmetric_memory(with_vllm):
    outcome = serve(with_vllm, EXPERTS_IN_FP8, "--gpu h100 --count 2 -- --enforce-eager --kv-cache-dtype fp8")
    assert outcome.run["verdict"] == "fits", outcome.stdout
    assert [caveat["kind"] for caveat in outcome.run["caveats"]] == ["estimated"]
    serving, experts = outcome.run["serving"], 2 * 16 * 3 * 512 * 2048
    assert ([device["rank"] for device in outcome.run["devices"]], outcome.report["gpu"]["count"]) == ([0], 2)
    assert experts / 2 < serving["weights"] < experts
    assert serving["kv_cache"] == serving["kv_cache_tokens"] * TOKEN_BYTES // 4
    # FlashInfer's buffer for all-reduces takes a whole unit of multicast memory.
    assert outcome.device["outside_allocator"] > serving["kv_cache"] + GIB // 2


@pytest.mark.slow
def test_each_stage_of_a_pipeline_caches_its_own_layers_and_takes_time_to_read_them(with_vllm):
    outcome = serve(with_vllm, WIDE, "--gpu l4 -- -pp 2 --enforce-eager --max-num-seqs 4")
    serving = outcome.run["serving"]
    assert (outcome.run["verdict"], outcome.report["gpu"]["count"]) == ("fits", 2), outcome.stdout
    assert serving["kv_cache"] == serving["kv_cache_tokens"] * (32 << 10) // 2
    # Each token reads its request's 8 GiB of cache, at 300 GB/s at best.
    reading = 8 * GIB / 300e9
    assert reading < serving["speed"]["loads"][0]["per_token"]["seconds"] < 2 * reading


@pytest.mark.slow
def test_an_image_encoder_is_counted_if_there_is_a_processor_and_flagged_if_not(with_vllm):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "word": 2, "<image>": 3}, unk_token="word"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<image>"])
    files = {
        "config": LLAVA,
        "tokenizer": json.loads(tokenizer.to_str()),
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"},
        "preprocessor_config": {"image_processor_type": "CLIPImageProcessor"},
        "processor_config": {"processor_class": "LlavaProcessor", "patch_size": 14},
    }
    for name, content in files.items():
        with_vllm.write(f"llava/{name}.json", json.dumps(content))
    flags = "--gpu l4 -- --enforce-eager --max-num-seqs 4"
    whole, alone = serve(with_vllm, "llava", flags), serve(with_vllm, LLAVA, flags)
    assert (whole.run["verdict"], whole.caveats("model")) == ("fits", []), whole.stdout
    assert whole.run["serving"]["weights"] > alone.run["serving"]["weights"] + 40e6
    assert [caveat["decisive"] for caveat in alone.caveats("model")] == [True]


@pytest.mark.slow
def test_what_vllm_refuses_is_bad_input(with_vllm):
    serve(with_vllm, TINY_LLAMA, "--gpu l4 -- --no-such-flag").assert_error(2, "--no-such-flag", "--help")
    serve(with_vllm, TINY_LLAMA, "--gpu l4 --length 8k").assert_error(2, "vLLM refuses", "8192", "4096")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_vllm_cannot_read_is_refused(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA), encoding)
    with pytest.raises(Refusal, match="Save it as UTF-8"):
        settings.configure(str(tmp_path), [])


@pytest.mark.slow
@pytest.mark.parametrize("cards", [1, 2])
def test_the_real_server_ends_once_it_is_ready(with_vllm, cards):
    with_vllm.write("model/config.json", json.dumps(TINY_LLAMA))
    server = [VLLM_PYTHON.with_name("vllm"), "serve", "model", "--skip-tokenizer-init", "--enforce-eager"]
    flags = ["--gpu", "l4", "--count", str(cards), "--offline", "--no-weights", "--json", with_vllm.report]
    outcome = with_vllm("run", *flags, "--", *server, "-tp", str(cards))
    assert (outcome.status, outcome.run["verdict"]) == (0, "fits"), outcome.stderr[-3000:]
    serving = outcome.run["serving"]
    assert serving["kv_cache"] == serving["kv_cache_tokens"] * TOKEN_BYTES // cards
    assert outcome.headline.startswith(f"Holds {serving['users']:,} users of 4,096 tokens")
    assert not [caveat for caveat in outcome.run["caveats"] if caveat.get("decisive")]
    assert "estimated_timing" not in outcome.run
