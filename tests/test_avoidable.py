"""A fallback or a mistake that holds much of the peak is named, with its cure."""

import pytest
from conftest import TINY_LLAMA

GIB = 1 << 30

ATTENTION = """
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    q = torch.empty(1, 28, {length}, 128, device="cuda", dtype=torch.{dtype})
    with torch.{mode}(), sdpa_kernel([SDPBackend.MATH, {others}]):
        torch.nn.functional.scaled_dot_product_attention(q, q, q)
"""
FUSED = "SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION"


def test_the_math_backend_is_the_cause_and_a_backend_that_would_do_is_named(cli):
    outcome = cli.run(ATTENTION.format(length=16000, dtype="half", mode="no_grad", others=""), gpu="l4")
    (caveat,) = outcome.caveats("avoidable")
    assert (outcome.run["verdict"], caveat["line"], caveat["decisive"]) == ("oom", 5, True)
    assert caveat["held"] > 28 * 16000**2 * 4
    assert all(words in outcome.headline for words in ("math backend", "FLASH_ATTENTION"))
    assert "smaller batch" not in outcome.stderr
    (proven,) = outcome.run["suggestions"]
    assert (proven["change"], proven["peak_allocated"] < GIB / 2) == ("fused_attention", True)


def test_a_call_that_no_kernel_takes_has_pytorchs_reason(cli):
    source = ATTENTION.format(length=2048, dtype="bfloat16", mode="inference_mode", others=FUSED)
    outcome = cli.run(source, gpu="t4")
    (caveat,) = outcome.caveats("avoidable")
    assert (outcome.run["verdict"], caveat.get("decisive")) == ("fits", None)
    assert all(words in caveat["message"] for words in ("PyTorch's reasons", "BFloat16"))
    assert "Warning" not in outcome.stderr


FORWARD = """
    import torch
    model = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(40)]).cuda()
    with torch.set_grad_enabled({with_graph}):
        result = model(torch.empty(1 << 17, 1024, device="cuda"))
    {then}
"""


@pytest.mark.parametrize(
    ("with_graph", "then", "verdict", "is_named"),
    [(True, "", "oom", True), (True, "result.sum().backward()", "oom", False), (False, "", "fits", False)],
    ids=["forgotten", "trained", "no_grad"],
)
def test_activations_that_no_backward_pass_follows_are_named(cli, with_graph, then, verdict, is_named):
    outcome = cli.run(FORWARD.format(with_graph=with_graph, then=then), gpu="t4")
    assert (outcome.run["verdict"], "torch.no_grad()" in outcome.headline) == (verdict, is_named)
    held = [caveat["held"] for caveat in outcome.caveats("avoidable")]
    assert held == [pytest.approx(20 * GIB, rel=0.03)] * is_named
    proven = [(each["change"], each["peak_allocated"]) for each in outcome.run["suggestions"]]
    assert proven == [("no_grad", pytest.approx(1.7 * GIB, rel=0.05))] * is_named


FRAGMENTS = """
    import torch
    def take(gib):
        return torch.empty(int(gib * (1 << 30)), dtype=torch.uint8, device="cuda")
    take(12)
    kept = take(1)
    take(12)
"""


def test_an_allocator_setting_is_proved_by_a_run(cli):
    outcome = cli.run(FRAGMENTS, gpu="t4")
    assert [each["change"] for each in outcome.run["suggestions"]] == ["expandable_segments"]
    assert "Each of these was run, and fits" in outcome.stderr


TRAINING = """
    import torch
    from torch.utils.checkpoint import checkpoint
    layers = [torch.nn.Linear({width}, {width}, device="cuda") for _ in range(40)]
    x = torch.empty({rows}, {width}, device="cuda")
    for layer in layers:
        x = {call}
    x.sum().backward()
"""


@pytest.mark.parametrize(
    ("width", "rows", "call", "advice"),
    [
        (1024, 1 << 17, "layer(x)", "smaller batch or input, gradient checkpointing, or"),
        (1024, 1 << 17, "checkpoint(layer, x, use_reentrant=False)", "smaller batch or input, or"),
        (8192, 1, "layer(x)", "take 20.00 GiB, so a smaller batch will not help"),
    ],
)
def test_the_advice_follows_the_peak_and_leaves_out_what_is_in_use(cli, width, rows, call, advice):
    outcome = cli.run(TRAINING.format(width=width, rows=rows, call=call), gpu="t4")
    assert advice in " ".join(outcome.stderr.split())


def test_a_run_gets_the_advice_that_its_traceback_would(cli):
    source = """
        import torch
        def to_dense_adj(nodes):
            return torch.zeros(nodes, nodes, device="cuda")
        to_dense_adj(400_000)
    """
    outcome = cli.run(source, gpu="t4")
    assert (outcome.run["ooms"][0]["during"], "NeighborLoader" in outcome.stderr) == ("graph_network", True)


def test_a_custom_function_under_no_grad_keeps_no_graph(cli):
    source = """
        import torch
        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda context, x: 2 * x)
        with torch.no_grad():
            kept = Twice.apply(torch.nn.Linear(1024, 1024).cuda()(torch.empty(1 << 17, 1024, device="cuda")))
    """
    assert not cli.run(source).caveats("avoidable")


def test_a_layer_of_torchs_is_blamed_only_for_its_scores(cli):
    source = """
        import torch
        layer = torch.nn.TransformerEncoderLayer(64, 4, 8192, batch_first=True, device="cuda").double()
        layer(torch.empty(8, 2048, 64, device="cuda", dtype=torch.float64)).sum().backward()
    """
    assert [caveat["held"] for caveat in cli.run(source).caveats("avoidable")] == [8 * 4 * 2048 * 2048 * 8]


def test_fit_keeps_the_graph_that_it_was_asked_for(cli):
    assert not cli.fit(TINY_LLAMA, "--mode", "forward-grad", "--batch", 64).caveats("avoidable")


def test_mambas_scan_in_pytorch_is_named_and_it_takes_adapters(cli):
    config = {"model_type": "mamba2", "hidden_size": 1024, "num_heads": 32, "num_hidden_layers": 2}
    pytest.importorskip("peft")
    outcome = cli.fit(config, "--mode", "train", "--lora", 8, "--length", 1024)
    assert outcome.run["verdict"] == "fits", outcome.stdout
    (caveat,) = outcome.caveats("avoidable")
    assert "pip install mamba-ssm" in caveat["message"]
    assert 0.25 < caveat["held"] / outcome.device["peak_allocated"] < 1


@pytest.mark.slow
def test_a_graph_is_not_blamed_if_no_grad_saves_nothing(cli):
    source = """
        import torch
        torch.nn.Linear(8, 8).cuda()(torch.empty(8, device="cuda"))
        torch.empty(20 << 30, dtype=torch.uint8, device="cuda")
    """
    outcome = cli.run(source, gpu="t4")
    assert (outcome.run["verdict"], outcome.caveats("avoidable")) == ("oom", [])
