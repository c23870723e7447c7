"""Loops that wait for a placeholder are ended. Those that have an end of their own run to it."""

import sys

import pytest
import torch

WAITING = {
    "a tensor in the condition": """
        loss = unknown()
        while loss > 1e-3:  # ended
            try:
                loss = unknown(8).mean()
            except KeyboardInterrupt:
                break
    """,
    "a float from the turn before": """
        error, step = float("inf"), 0
        while error > 1e-6:  # ended
            error = float(unknown(8).norm())
            step += 1
    """,
    "reads in a comprehension": """
        while max(each.item() for each in unknown(3)) > 1e-3:  # ended
            pass
    """,
    "a break": """
        step = 0
        while True:  # ended
            step += 1
            loss = unknown()
            if torch.isnan(loss):
                raise SystemExit("diverged")
            done = loss < 0.1
            if step > 10 and step % 3 == 0 and done.item():
                break
    """,
    "a function that says when": """
        import itertools
        def converged(x):
            if x.abs().max().cpu().numpy() < 1e-4:
                return True
            return False
        for step in itertools.count():  # ended
            if not converged(unknown(4)):
                continue
            break
    """,
    "an attribute, set in an inner loop": """
        class Solver:
            done = False
            def sweep(self):
                total = sum(unknown().item() for _ in range(3))
                self.done = total < 0.5
            def solve(self):
                while not self.done:  # ended
                    self.sweep()
        Solver().solve()
    """,
    "redrawing what is out of range": """
        x = torch.randn(1 << 16, device="cuda")
        while (bad := x.abs() > 2).any():  # ended
            x[bad] = torch.randn(int(bad.sum()), device="cuda")
    """,
    "redrawing by index": """
        x = torch.randn(1 << 13, device="cuda")
        while True:  # ended
            bad = (x.abs() > 2).nonzero()
            if not len(bad):
                break
            x[bad[:, 0]] = torch.randn(len(bad), device="cuda")
    """,
    "collecting what is accepted": """
        samples = []
        while len(samples) < 500:  # ended
            if unknown().item() < 0.5:
                samples.append(1)
    """,
    "a fixed point": """
        old, new = unknown(4), unknown(4)
        while not torch.equal(old, new):  # ended
            old, new = new, new / 2
        while not torch.allclose(old, new) or (old - new).norm() > 0.1:  # ended
            old, new = new, new / 2
    """,
    "decoding until the end token": """
        ids, cache = torch.ones(1, 1, dtype=torch.int64, device="cuda"), []
        while ids[0, -1] != 2:  # growing
            cache.append(unknown(1024))
            ids = torch.cat([ids, unknown(1, 100).argmax(-1, keepdim=True)], 1)
    """,
    "a score that must rise": """
        scores = [0.0]
        while sum(scores[-10:]) / 10 < 195:  # ended
            scores.append(unknown().item())
    """,
    "a key of a dictionary": """
        def step(into):
            into["error"] = unknown().item()
        state = {"error": 9.0}
        while state["error"] > 0.1:  # ended
            step(state)
    """,
    "an exception that says when": """
        class StopTraining(Exception):
            pass
        def check():
            if unknown().item() < 0.1:
                raise StopTraining
        try:
            while True:  # ended
                check()
        except StopTraining:
            pass
    """,
}
#: These take `LONG_PATIENCE` turns.
LONG = {
    "a stream of tokens": """
        def stream():
            while True:  # ended
                yield 1
                if unknown() < 0.5:
                    return
        list(stream())
    """,
    "batches without end": """
        def batches():
            while True:
                yield unknown()
        for batch in batches():  # cut short
            if batch.item() < 0.1:
                break
    """,
    "a long loop that grows, and so is left to end": """
        cache = []
        for _ in range(11_000):
            cache.append(unknown(1))
            if cache[-1].item() < 0.1:
                break
        assert len(cache) == 11_000
    """,
}


@pytest.mark.parametrize("name", [*WAITING, *(pytest.param(name, marks=pytest.mark.slow) for name in LONG)])
def test_a_loop_that_waits_for_a_placeholder_is_ended_and_named(name, program):
    ran = program({**WAITING, **LONG}[name])
    assert ran.named("to end it") == ran.marked("ended", "growing", "cut short"), ran.caveats
    assert ran.named(decisive=[True]) == ran.marked("growing", "cut short"), ran.caveats
    assert sys.gettrace() is None


#: Each counts to 300 in `step`.
FINITE = {
    "a for loop": """
        for step in range(1, 301):
            if unknown().item() < 0.1:
                break
    """,
    "a counter in the condition": """
        step, loss = 0, 9.0
        while loss > 0.1 and step < 300:
            loss = unknown().item()
            step += 1
    """,
    "a counter in a break": """
        step = 0
        while True:
            loss = unknown()
            if torch.isnan(loss) or loss.item() > 100:
                break
            step += 1
            if torch.isfinite(loss) and step >= 300:
                break
    """,
    "skipped batches": """
        step = 0
        while step < 300:
            if unknown().item() > 100:
                continue
            step += 1
    """,
    "a flag with two causes": """
        steps, done = iter(range(1, 999)), False
        while not done:
            step = next(steps)
            done = unknown().item() < 0.1 or str(step) == "300"
    """,
    "a limit inside a function": """
        def should_stop():
            return step >= 300 or unknown().item() < 0.1
        step = 0
        while not should_stop():
            step += 1
    """,
    "a limit on the device": """
        finished, step = torch.zeros(2, dtype=torch.bool, device="cuda"), 0
        lengths = torch.zeros(2, dtype=torch.int64, device="cuda")
        while not finished.all():
            lengths, step = lengths + 1, step + 1
            finished |= (unknown(2, 100).argmax(-1) == 2) | (lengths >= 300)
    """,
    "patience, with long epochs": """
        best, bad, step = 9.0, 0, 0
        while bad < 1:
            total = 0.0
            for _ in range(150):
                total += unknown().item() / 150
                step += 1
            if total < best:
                best = total
            else:
                bad += 1
    """,
    "an episode": """
        class Game:
            time = 0
            def step(self, action):
                self.time += 1
                return action, self.time >= 300
        game, done = Game(), False
        while not done:
            state, done = game.step(unknown(4).argmax().item())
        step = game.time
    """,
    "an iterator that runs out": """
        batches = iter(range(1, 301))
        try:
            while unknown().item() > 0.1:
                step = next(batches)
        except StopIteration:
            pass
    """,
    "a loop that ends at once, many times": """
        for step in range(1, 301):
            while True:
                if unknown().item() > 0.1:
                    break
    """,
    "a stream that is cut off": """
        def stream():
            while unknown() > 0.5:
                yield 1
        step = sum(each for _, each in zip(range(300), stream()))
    """,
}


@pytest.mark.parametrize("name", FINITE)
def test_a_loop_with_an_end_of_its_own_runs_to_it(name, program):
    ran = program(FINITE[name])
    assert (ran.variables["step"], ran.named("to end it"), ran.named(decisive=[True])) == (
        300,
        set(),
        set(),
    )
    assert sys.gettrace() is None


def test_watching_a_loop_keeps_no_tensor_alive():
    def descend(in_use):
        while torch.empty((), device="cuda").item() > 0.1:
            in_use[0] = max(in_use[0], torch.cuda.memory_allocated())
            held = torch.empty(1 << 20, device="cuda")
            held = (held + 1) * 2
        return in_use[0]

    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert descend([0]) == before + (4 << 20)
    assert torch.cuda.max_memory_allocated() == before + (12 << 20)


@pytest.mark.parametrize("bounds", [(-2, 2), (-0.06, 0.06), (0.03, 0.04)], ids=["wide", "narrow", "a tail"])
def test_trunc_normal_ends(bounds, journal):
    weight = torch.nn.Parameter(torch.empty(1024, 1024, device="cuda"))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.nn.init.trunc_normal_(weight, 0, 0.02, *bounds)
    if bounds == (-2, 2):
        # A real run rejects no draw, and so makes no second copy.
        assert torch.cuda.max_memory_allocated() - before < weight.nbytes
    assert not any(entry.get("decisive") for entry in journal())
