"""The time of what a program does around its kernels, and of kernels that need rules of their own."""

import pytest
from conftest import TINY_LLAMA

slow = pytest.mark.slow

TIMER = """
import json, torch
def milliseconds(work):
    work()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in "ab")
    torch.cuda.synchronize()
    start.record(); work(); end.record()
    return start.elapsed_time(end)
"""


def said(outcome):
    return " ".join(outcome.stderr.split())


def test_the_cost_follows_the_mean_step_and_a_slow_loader_is_named(cli):
    source = """
        import time, torch
        model = torch.nn.Linear(8192, 8192, device="cuda").bfloat16()
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.empty_like(model.weight)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in "ab")
        start.record()
        for _ in torch.utils.data.DataLoader(range(3), collate_fn=lambda _: time.sleep(0.6)):
            with torch.no_grad():
                for _ in range(200): model(x)
            for _ in range(4): model(x).sum().backward(); optimizer.step(); optimizer.zero_grad()
        end.record()
        print(start.elapsed_time(end) / 12e3)
    """
    outcome = cli.run(source, "--price", 3.6)
    timing = outcome.run["estimated_timing"]
    assert timing["seconds"] == pytest.approx(outcome.printed, rel=0.01)
    assert timing["cost"]["per_thousand_steps"] == pytest.approx(outcome.printed, rel=0.01)
    assert timing["data_seconds"] >= 0.6 / 4
    assert "for data, which would bound it" in said(outcome)


def test_a_tight_loop_costs_what_it_did_on_an_h100(cli):
    """trl#7125 measured 153.9 ms."""
    source = """
        import torch
        logits = torch.randn(4096, 32000, device="cuda")
        torch.stack([row.logsumexp(-1) for row in logits])
    """
    assert cli.run(source).run["estimated_timing"]["seconds"] == pytest.approx(0.1539, rel=0.1)


def test_an_optimizer_on_the_cpu_takes_time(cli):
    source = """
        import torch
        weight = torch.nn.Parameter(torch.zeros(2048, 2048))
        optimizer = torch.optim.AdamW([weight])
        for _ in range(3):
            weight.cuda().sum().backward(); optimizer.step(); optimizer.zero_grad()
    """
    outcome = cli.run(source)
    assert outcome.run["estimated_timing"]["kinds"][0]["kind"] == "host_optimizer"
    assert "bound by the optimizer on the CPU" in said(outcome)


def test_nothing_beats_the_datasheet_and_a_lower_bound_has_no_high_end(cli):
    source = """
z = torch.empty(8192, 8192, dtype=torch.complex64, device="cuda")
lstm, steps = torch.nn.LSTM(256, 256, device="cuda"), torch.empty(10_000, 1, 256, device="cuda")
with torch.no_grad():
    print(json.dumps([milliseconds(lambda: z @ z), milliseconds(lambda: lstm(steps))]))
"""
    outcome = cli.run(TIMER + source)
    complex_product, recurrent = outcome.printed
    assert 30 < 8 * 8192**3 / complex_product / 1e9 < 67
    # No launch of a kernel is quicker than a microsecond.
    assert recurrent > 10
    assert "takes at least" in said(outcome)


@slow
def test_flex_attention_takes_about_as_long_as_sdpa_and_less_with_a_mask(cli):
    source = """
from torch.nn.attention import flex_attention as flex
q, k, v = (torch.empty(64, 32, 2048, 128, dtype=torch.bfloat16, device="cuda") for _ in "qkv")
compiled = torch.compile(flex.flex_attention, dynamic=False)
near = flex.create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < 256), None, None, 2048, 2048)
sdpa = milliseconds(lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v))
print(json.dumps([milliseconds(lambda: compiled(q, k, v, block_mask=mask)) / sdpa for mask in (None, near)]))
"""
    whole, masked = cli.run(TIMER + source).printed
    assert (whole, 0.15 < masked < 0.4) == (pytest.approx(1, rel=0.05), True)


def test_a_card_without_bfloat16_is_compared_in_float16_and_timed_in_it_only_with_a_remark(cli):
    compared = cli.fit(TINY_LLAMA, "--batch", 64, gpu="t4,l4")
    assert "ran in float16" in str(compared.report["runs"][0]["caveats"])
    alone = cli.fit(TINY_LLAMA, "--batch", 64, gpu="t4")
    assert "faster in float16" in " ".join(alone.stdout.split())
    assert (
        alone.run["estimated_timing"]["seconds"]
        > 3 * compared.report["runs"][0]["estimated_timing"]["seconds"]
    )


CHOICES = {
    "--quantize": ["int8", "nf4", "fp8"],
    "--attention": ["eager", "sdpa", "flash_attention_2"],
    "--optimizer": ["adamw", "adamw-fused", "adamw-8bit", "adafactor", "sgd"],
    "--liger": [None],
}


@slow
@pytest.mark.parametrize(("flag", "value"), [(flag, each) for flag, some in CHOICES.items() for each in some])
def test_no_choice_of_fit_is_quicker_than_the_roofline_of_its_config(cli, flag, value):
    width, inner, words, tokens, is_forward = 2048, 8192, 32000, 8 * 2048, flag == "--quantize"
    config = TINY_LLAMA | {"hidden_size": width, "intermediate_size": inner, "vocab_size": words}
    flags = (
        "--mode",
        "forward" if is_forward else "train",
        "--batch",
        8,
        "--length",
        2048,
        flag,
        *[value] * bool(value),
    )
    timing = cli.fit(config, *flags, gpu="h100").run["estimated_timing"]
    kinds = {each["kind"]: each["seconds"] for each in timing["kinds"]}
    layers, head = 2 * (2.5 * width**2 + 3 * width * inner), width * words
    # An H100 has 989 TFLOP/s in 16 bits, twice that in 8, and 3.35 TB/s.
    products = (
        2 * tokens * (layers / (2 if value in ("int8", "fp8") else 1) + head) * (1 if is_forward else 3)
    )
    attention = 2 * 2 * tokens * 2048 * width * (1 if is_forward else 3)
    assert kinds["matmul"] + kinds.get("attention", 0) > (products + attention) / 989e12
    update = 0 if is_forward else 3 * 2 * (layers + 2 * head) / 3.35e12
    assert timing["low"] > (products + attention) / 989e12 + update
