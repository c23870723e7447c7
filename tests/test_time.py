"""The estimated time of a step, its cost, and its timeline."""

import csv
import json
import sys

import pytest
from conftest import TINY_LLAMA

TRAINING = """
    import torch
    wide = torch.nn.Linear(8192, 8192, bias=False, device="cuda", dtype=torch.bfloat16)
    batch = torch.empty(16384, 8192, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    optimizer = torch.optim.SGD(wide.parameters())
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        event.record()
        output = wide(batch)
        output.relu().sum().backward()
        if event is events[0]:
            torch.cuda._sleep(10**9)
        optimizer.step()
    events[-1].synchronize()
    print(events[-2].elapsed_time(events[-1]) / 1000)
"""
#: The forward pass, and two gradients.
FLOPS = 3 * 2 * 16384 * 8192**2


def time_of(run):
    return run["estimated_timing"]["seconds"]


def kinds_of(run):
    return {part["kind"]: part["seconds"] for part in run["estimated_timing"]["kinds"]}


def test_a_program_gets_its_steady_step_its_cost_and_its_timeline(cli):
    outcome = cli.run(TRAINING, "--price", "$3.60", "--trace", "trace.json", "--csv", "steps.csv")
    timing = outcome.run["estimated_timing"]
    assert (timing["of"], timing["bound"], timing["scaled"]) == ("step", "compute", False)
    assert timing["seconds"] == pytest.approx(outcome.printed, rel=1e-4)
    assert timing["roofline_seconds"] < timing["low"] < timing["seconds"] < timing["high"]
    assert FLOPS / kinds_of(outcome.run)["matmul"] == pytest.approx(610e12, rel=0.05)
    assert timing["peak_flops_share"] == pytest.approx(FLOPS / 989e12 / timing["seconds"])
    assert timing["cost"]["per_thousand_steps"] == pytest.approx(timing["seconds"])
    # The backward pass counts towards the line of its forward pass.
    assert timing["lines"][0] == {
        "file": "train.py",
        "line": 8,
        "seconds": pytest.approx(kinds_of(outcome.run)["matmul"]),
    }
    said = " ".join(outcome.stderr.split())
    assert all(
        words in said
        for words in ("A step takes an estimated", "only the first step did, loading data", "thousand steps")
    )

    (row,) = csv.DictReader((cli.folder / "steps.csv").read_text().splitlines())
    assert float(row["estimated_high"]) == timing["high"]
    events = json.loads((cli.folder / "trace.json").read_text())["traceEvents"]
    products = [event["dur"] for event in events if event.get("cat") == "matmul"]
    assert sum(products) / 1e6 == pytest.approx(6 * kinds_of(outcome.run)["matmul"], rel=1e-4)
    assert cli.run(TRAINING, "--price", "h100=3.6").run["estimated_timing"] == timing


def test_a_program_that_does_not_train_gets_a_call_and_names_what_has_only_a_lower_bound(cli):
    outcome = cli.run(
        """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU()).cuda().requires_grad_(False)
        batch = torch.empty(1 << 20, 64, device="cuda")
        model(batch).sort()
        for _ in range(3):
            model(batch).sort()
        """,
        gpu="l4",
    )
    timing = outcome.run["estimated_timing"]
    assert (timing["of"], timing["scaled"], [work["name"] for work in timing["unpriced"]]) == (
        "call",
        True,
        ["sort"],
    )
    assert "only a lower bound for sort" in " ".join(outcome.stderr.split())


def test_blocks_that_a_busy_stream_has_used_are_held(cli):
    outcome = cli.run(
        """
        import torch
        side = torch.cuda.Stream()
        def use_blocks():
            for _ in range(10):
                block = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
                with torch.cuda.stream(side):
                    block.add_(1)
                block.record_stream(side)
                del block
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000_000)
        use_blocks()
        torch.cuda.synchronize()
        use_blocks()
        """,
        gpu="t4",
    )
    assert (outcome.device["peak_allocated"], outcome.device["peak_reserved"]) == (1 << 30, 10 << 30)
    assert "depends on estimated times" in outcome.caveats("estimated")[0]["message"]


def test_the_clock_changes_no_peak_of_a_model_on_one_stream(cli):
    flags = ("--mode", "train", "--batch", "8")
    on, off = (cli.fit(TINY_LLAMA, *flags, env={"VRAMSCOPE_CLOCK": setting}) for setting in ("on", "off"))
    assert ["estimated_timing" in each.run for each in (on, off)] == [True, False]
    for peak in ("peak_allocated", "peak_reserved"):
        assert on.device[peak] == off.device[peak] > 0, peak


def test_a_rule_that_fails_is_named_and_a_kernel_of_vllm_is_not_free_in_silence(cli):
    source = """
        import torch
        x = torch.empty(64, 64, device="cuda")
        from _vramscope._agent.stubs import vllm
        from _vramscope._agent.timing import products
        products.precision = None
        x @ x
        vllm._triton("paged_attention", [x])
    """
    outcome = cli.run(source)
    names = [work["name"] for work in outcome.run["estimated_timing"]["unpriced"]]
    assert names == ["mm (vramscope's rule for it raised TypeError)", "paged_attention"]


def test_cards_are_ranked_by_cost_and_a_small_batch_waits_for_the_host(cli):
    outcome = cli.fit(TINY_LLAMA, "--batch", "1,256", "--price", "H100=100,l4=0.01", gpu="h100,l4")
    small, large, _, on_l4 = (run["estimated_timing"] for run in outcome.report["runs"])
    assert (small["bound"], large["bound"] != "host") == ("host", True)
    assert small["cuda_graph_seconds"] < small["seconds"] / 2
    assert large["tokens_per_s"] == pytest.approx(256 * 512 / large["seconds"])
    assert on_l4["cost"]["per_million_tokens"] == pytest.approx(0.01 / 3600 * 1e6 / on_l4["tokens_per_s"])
    rows = outcome.stdout.partition("the cheapest first\n")[2].splitlines()[1:5]
    assert [row.split()[0] for row in rows] == ["l4", "l4", "h100", "h100"]
    assert (small["doubts"], "doubts" in on_l4) == (["host"], False)
    assert [row.endswith("unsure") for row in rows[:2]] == [False, True]
    assert "Some of the times are unsure" in " ".join(outcome.stdout.split())


@pytest.mark.parametrize(("groups", "doubts"), [(1, None), (32, "convolutions")])
def test_a_time_is_doubted_if_much_of_it_is_in_irregular_convolutions(cli, groups, doubts):
    outcome = cli.run(
        f"""
        import torch
        layer = torch.nn.Conv2d(256, 256, 3, groups={groups}, device="cuda", dtype=torch.half)
        layer(torch.empty(256, 256, 56, 56, device="cuda", dtype=torch.half))
        """,
        "--csv",
        "times.csv",
    )
    (row,) = csv.DictReader((cli.folder / "times.csv").read_text().splitlines())
    assert row.get("estimated_doubts") == doubts
    assert ("cuDNN's speed is hard to predict" in " ".join(outcome.stderr.split())) == bool(doubts)


@pytest.mark.slow
def test_passes_that_are_not_run_count_and_ranks_add_their_collectives(cli):
    flags = ("--mode", "train", "--batch", "64")
    alone, accumulated = (
        cli.fit(TINY_LLAMA, *flags).run,
        cli.fit(TINY_LLAMA, *flags, "--accumulate", "10", "--count", "4").run,
    )
    assert kinds_of(accumulated)["matmul"] == pytest.approx(10 * kinds_of(alone)["matmul"])
    assert kinds_of(accumulated)["optimizer"] == pytest.approx(kinds_of(alone)["optimizer"])
    assert (kinds_of(accumulated)["collective"] > 0, "collective" in kinds_of(alone)) == (True, False)
    assert accumulated["estimated_timing"]["tokens_per_s"] == pytest.approx(
        4 * 10 * 64 * 512 / time_of(accumulated)
    )


@pytest.mark.slow
def test_generation_has_a_first_token_and_a_time_for_each(cli):
    outcome = cli.fit(
        TINY_LLAMA, "--mode", "generate", "--batch", "64", "--new-tokens", "8", "--html", "page.html"
    )
    timing = outcome.run["estimated_timing"]
    first, each = timing["first_token"]["seconds"], timing["per_token"]["seconds"]
    assert (first > 2 * each, first + 7 * each) == (True, pytest.approx(timing["seconds"]))
    assert timing["tokens_per_s"] == pytest.approx(64 * 8 / timing["seconds"])
    assert "The first token takes" in (cli.folder / "page.html").read_text()


@pytest.mark.slow
def test_a_suggestion_says_what_it_costs_in_time(cli):
    deep = {**TINY_LLAMA, "num_hidden_layers": 8}
    outcome = cli.fit(deep, "--mode", "train", "--batch", "64", "--capacity", "6GiB")
    (checkpointing,) = (each for each in outcome.run["suggestions"] if each["flags"] == ["--checkpointing"])
    assert 1.15 < checkpointing["slowdown"] < 1.4
    assert checkpointing["estimated_time"]["low"] < checkpointing["estimated_time"]["seconds"]
    assert "estimated_timing" not in outcome.run
    assert f"{checkpointing['slowdown'] - 1:+.0%}" in outcome.stdout


def test_a_suggestion_that_waits_for_the_host_is_marked_unsure(cli):
    deep = {**TINY_LLAMA, "num_hidden_layers": 8}
    outcome = cli.fit(deep, "--mode", "train", "--batch", "8", "--capacity", "1.5GiB")
    assert ["host"] in [each.get("doubts") for each in outcome.run["suggestions"]]
    assert "its time is unsure" in " ".join(outcome.stdout.split())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gpu h100 --price free", "such as 2.5"),
        ("--gpu h100 --price 0", "above 0"),
        ("--gpu h100 --price nan", "above 0"),
        ("--gpu h100 --price 2,5", "one number for one card"),
        ("--gpu h100,l4 --price 2", "name each"),
        ("--gpu h100 --price l4=1", "l4, which is not in --gpu"),
        ("--gpu h100 --price h100=1,H100=2", "twice"),
        ("--gpu h100 --trace -", "Give --trace a name"),
        ("--gpu h100 --trace config.json", "is an input"),
        ("--gpu h100 --trace absent/trace.json", "folder does not exist"),
    ],
)
def test_a_bad_price_or_trace_is_refused_at_once(cli, flags, words):
    cli.write("config.json", json.dumps(TINY_LLAMA))
    cli("fit", "config.json", *flags.split()).assert_error(2, words)


@pytest.mark.parametrize("flag", ["--price=2", "--trace=trace.json"])
def test_a_real_run_has_no_estimate_to_price_or_trace(cli, flag):
    cli("run", flag, "--", sys.executable, "-c", "").assert_error(2, "Add --gpu NAME")


def test_timing_a_product_leaves_its_tensors_with_one_owner(cli):
    """With two, autograd would not add a gradient in place, and the peaks would change."""
    source = """
        import json, torch
        def owners(tensor): return torch._C._storage_Use_Count(torch._C._storage_id(tensor))
        first, second, unused = (torch.empty(2048, 2048, device="cuda") for _ in range(3))
        first @ second
        print(json.dumps([owners(each) for each in (first, second, unused)]))
    """
    assert cli.run(source).printed == [1, 1, 1]
