"""Triton and `torch.compile` are cut short and cached, and that changes no figure."""

import shutil
import sys

import pytest
from conftest import ROOT, TINY_LLAMA

MIB = 1 << 20

#: Prints how often each cache of graphs was hit, and how many of Triton's kernels were compiled.
COUNTING = """
import atexit, json, torch, triton
from torch._dynamo.utils import counters
source, compiled = triton.compiler.ASTSource, []
source.make_ir = lambda *args, make_ir=source.make_ir: compiled.append(1) or make_ir(*args)
atexit.register(lambda: print(json.dumps({
    "graphs": counters["inductor"]["fxgraph_cache_hit"],
    "autograd": counters["aot_autograd"]["autograd_cache_hit"],
    "compiled": len(compiled),
})))
"""

#: The kernel changes its argument, which is saved while it is tuned. A buffer flushes the L2 cache.
TUNED = """
import counting, torch
@torch.compile
def work(values):
    return values.mul_(2).sin()
values = torch.empty(1 << 24, device="cuda")
result = work(values)
"""

#: Inductor makes these matrices while it compiles, to time their product with and without padding.
PADDED = """
import counting, torch
left, right = (torch.empty(4097, 4097, device="cuda", dtype=torch.float16) for _ in range(2))
result = torch.compile(lambda left, right: left @ right)(left, right)
"""

HAND_WRITTEN = """
import counting, torch, triton, triton.language as tl
configs = [triton.Config({"block": size}) for size in (32, 64, 128, 256)]
@triton.autotune(configs, key=[], restore_value=["target"])
@triton.jit
def number(target, block: tl.constexpr):
    tl.static_assert(block > 32)
    tl.store(target + tl.arange(0, block), 1)
number[(1,)](torch.empty(1 << 24, device="cuda"))
assert number.best_config is configs[1]
"""


@pytest.fixture(autouse=True)
def cache(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    cli.write("counting.py", COUNTING)
    return tmp_path / "cache/vramscope/compiled"


WITHOUT_COMPILERS = """
PATCHES = [it for it in PATCHES if "compilers." not in str(it.hook)]
"""


@pytest.fixture
def plain(installation):
    """A vramscope that leaves the compilers as they are."""
    for table in ("torch/__init__.py", "triton.py"):
        with open(installation.package / "_agent/adapters" / table, "a") as source:
            source.write(WITHOUT_COMPILERS)
    return installation.program


def figures(outcome):
    assert outcome.run["verdict"] == "fits", outcome.stderr
    return outcome.run["devices"], outcome.run["caveats"]


def entries(cache):
    return [path for path in cache.rglob("*") if path.is_file()]


def test_a_second_run_compiles_nothing_and_still_counts_the_autotuning(cli):
    cold, warm = cli.run(TUNED, gpu="l4"), cli.run(TUNED, gpu="l4")
    assert cold.printed["compiled"] > 1
    assert warm.printed == {"graphs": 1, "autograd": 1, "compiled": 0}
    assert figures(warm) == figures(cold)
    # The argument, the result, and an L4's L2 cache.
    assert warm.device["peak_allocated"] == (2 * 64 + 48) * MIB


@pytest.mark.slow
def test_a_product_is_padded_as_it_was_on_an_h100(cli):
    outcome = cli.run(
        """
        import torch
        hidden, head = (torch.empty(rows, 768, device="cuda").bfloat16() for rows in (16_384, 50_257))
        best = torch.compile(lambda hidden, head: (hidden @ head.T).amax(-1))
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        for event in events:
            best(hidden, head)
            event.record()
        torch.cuda.synchronize()
        print(events[0].elapsed_time(events[1]))
        """,
        gpu="h100",
    )
    # There the product took 13 ms as it was, and 1.8 ms when padded.
    assert 1.8 < outcome.printed < 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "own_mib"),
    [(TUNED, 2 * 64), (PADDED, 3 * 33), (HAND_WRITTEN, 64)],
    ids=["tuned", "padded", "hand-written"],
)
def test_cold_and_warm_runs_have_the_figures_of_one_with_no_short_cut(cli, plain, source, own_mib):
    unaided = cli.run(source, gpu="a10g", program=plain)
    expected = figures(unaided)
    # The compiler, and not the program, sets the peak.
    assert unaided.caveats("virtual_time")
    assert unaided.device["peak_allocated"] > own_mib * MIB
    assert figures(cli.run(source, gpu="a10g")) == expected
    assert figures(cli.run(source, gpu="a10g")) == expected


@pytest.mark.slow
def test_a_triton_autotuner_stops_at_the_first_configuration_that_works(cli):
    outcome = cli.run(HAND_WRITTEN)
    assert outcome.printed["compiled"] == 2
    # The argument, its copy, and Triton's buffer.
    assert outcome.device["peak_allocated"] == (2 * 64 + 256) * MIB


@pytest.mark.slow
def test_with_an_allocator_only_the_configurations_that_take_scratch_are_all_run(cli):
    source = """
        import counting, torch, triton, triton.language as tl
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
        sizes = (32, 64, 128)
        configs = [triton.Config({"block": size, "tma": tma}) for tma in (False, True) for size in sizes]
        @triton.autotune(configs, key=[])
        @triton.jit
        def clear(target, block: tl.constexpr, tma: tl.constexpr):
            if tma:
                tiles = tl.make_tensor_descriptor(target, [128, 128], [128, 1], [32, block])
                tiles.store([0, 0], tl.zeros([32, block], tl.float32))
            else:
                tl.store(target + tl.arange(0, block), 0)
        clear[(1,)](torch.empty(128, 128, device="cuda"))
    """
    outcome = cli.run(source)
    assert (outcome.run["verdict"], outcome.printed["compiled"]) == ("fits", 1 + 3)


@pytest.mark.slow
def test_an_arbitrary_choice_that_a_later_call_cannot_use_gives_way_to_another(cli):
    source = """
        import torch, triton, triton.language as tl
        @triton.autotune([triton.Config({"rows": size}) for size in (256, 16)], key=[])
        @triton.jit
        def square(target, depth: tl.constexpr, rows: tl.constexpr):
            tile = tl.load(target + tl.arange(0, rows)[:, None] * depth + tl.arange(0, depth)[None, :])
            other = tl.load(target + tl.arange(0, depth)[:, None] * 16 + tl.arange(0, 16)[None, :])
            tl.store(target, tl.sum(tl.dot(tile, other)))
        target = torch.empty(1 << 20, dtype=torch.float16, device="cuda")
        square[(1,)](target, 16)
        assert square.best_config.kwargs == {"rows": 256}
        square[(1,)](target, 512)
        assert square.best_config.kwargs == {"rows": 16}
    """
    outcome = cli.run(source)
    assert outcome.run["verdict"] == "fits", outcome.stderr


@pytest.mark.slow
def test_a_constant_is_folded_to_its_true_value(cli):
    source = """
        import torch
        from torch._inductor.utils import run_and_get_code
        work = torch.compile(lambda values: values * torch.full((4,), 37.0, device="cuda"))
        _, (code,) = run_and_get_code(work, torch.empty(4, device="cuda"))
        assert "37.0" in code.partition("@triton.jit")[2]
    """
    outcome = cli.run(source)
    assert outcome.run["verdict"] == "fits", outcome.stderr
    assert not outcome.caveats("unknown_value")


@pytest.mark.slow
def test_a_kernel_that_the_card_cannot_run_still_fails(cli):
    source = """
        import torch, triton, triton.language as tl
        @triton.jit
        def unknown(target):
            value = tl.load(target + tl.arange(0, 32))
            tl.inline_asm_elementwise("no.such.thing $0, $1;", "=r,r", [value], tl.int32, False, 1)
        unknown[(1,)](torch.empty(32, dtype=torch.int32, device="cuda"))
    """
    assert "ptxas" in cli.run(source).run["error"].lower()


@pytest.mark.slow
def test_the_cache_works_under_a_guard_and_the_lines_follow_an_edit(cli, guard):
    cold, warm = (cli.run(TUNED, "--guard", guard) for _ in range(2))
    assert warm.printed == {"graphs": 1, "autograd": 1, "compiled": 0}
    assert figures(warm) == figures(cold)
    assert "train.py:4" in warm.stderr

    moved = cli.run("# One more line." + TUNED, "--guard", guard)
    assert moved.printed["compiled"] == 0
    assert "train.py:5" in moved.stderr
    assert "train.py:4" not in moved.stderr


@pytest.mark.slow
def test_another_card_shares_nothing(cli):
    first, second = (cli.run(TUNED, gpu=card) for card in ("a100-40gb", "a100-80gb"))
    assert second.printed == first.printed


@pytest.mark.slow
def test_a_damaged_cache_is_mended_and_one_that_takes_no_files_is_left(cli, cache):
    cold = cli.run(TUNED)
    for entry in entries(cache):
        data = entry.read_bytes()
        entry.write_bytes(data[:100] + bytes(20) + data[120:])
    damaged = cli.run(TUNED)
    assert (damaged.printed, figures(damaged)) == (cold.printed, figures(cold))
    assert cli.run(TUNED).printed["compiled"] == 0

    # Permissions would not stop root.
    shutil.rmtree(cache)
    cache.write_text("not a folder")
    assert figures(cli.run(TUNED)) == figures(cold)


@pytest.mark.slow
def test_the_caches_that_a_program_names_are_never_written_even_with_no_guard(cli, cache, tmp_path):
    home = tmp_path / "home"
    (home / "tmp").mkdir(parents=True)
    # A cache that connected would fail the run.
    cli.write("redis.py", "def Redis(**_): raise SystemExit('a remote cache was opened')")
    source = f"""
import os
os.environ.update(TORCHINDUCTOR_CACHE_DIR="{home}/inductor", TRITON_CACHE_DIR="{home}/triton")
os.environ.update(TRITON_CACHE_MANAGER="triton.runtime.cache:RemoteCacheManager")
for name in ("FX_GRAPH", "AUTOGRAD", "AUTOTUNE"):
    os.environ[f"TORCHINDUCTOR_{{name}}_REMOTE_CACHE"] = "1"
{TUNED}
del os.environ["TORCHINDUCTOR_CACHE_DIR"], os.environ["TRITON_CACHE_DIR"]
torch.compile(torch.cos)(values)
"""
    outcome = cli.run(source, "--allow-writes", env={"HOME": str(home), "TMPDIR": str(home / "tmp")})
    assert outcome.run["verdict"] == "fits", outcome.stderr
    assert list(home.rglob("*")) == [home / "tmp"]
    assert entries(cache)


def test_a_real_run_is_not_told_of_the_cache(cli):
    outcome = cli("run", "--", "env")
    assert "VRAMSCOPE_RECORD=" in outcome.stdout
    assert "COMPILE" not in outcome.stdout


@pytest.mark.slow
def test_the_run_with_no_limit_needs_what_a_large_card_would_hold(cli):
    # The result does not fit beside the argument, but by then the graph has been kept.
    source = TUNED.replace("1 << 24", "1 << 31")
    outcome = cli.run(source, gpu="t4")
    assert outcome.run["verdict"] == "oom"
    assert outcome.run["needed_at_least"] > 16 * 1024 * MIB


@pytest.mark.slow
def test_fit_keeps_what_it_compiled(cli, cache):
    def files():
        return {entry.name: entry.stat().st_size for entry in entries(cache)}

    flags = ["--compile", "--mode", "train", "--length", "128"]
    cold, kept = cli.fit({**TINY_LLAMA, "num_hidden_layers": 1}, *flags), files()
    warm = cli.fit(cli.folder / "config.json", *flags)
    assert figures(warm) == figures(cold)
    assert kept
    assert files() == kept


@pytest.mark.slow
def test_a_compiled_gpt2_training_loop_gives_the_same_verdict_twice(cli):
    def run():
        command = [sys.executable, ROOT / "benchmarks/gpt2.py", "--layers", "1", "--accumulation", "2"]
        return cli("run", "--gpu", "a100-40gb", "--steps", "2", "--json", cli.report, "--", *command)

    cold, warm = run(), run()
    assert figures(warm) == figures(cold)
    # The logits alone are 12 by 1,024 by 50,304, in bfloat16.
    assert cold.device["peak_allocated"] > 12 * 1024 * 50304 * 2
    assert "gpt2.py:40" in warm.stderr
