"""Which lines are named for what they do with a placeholder. Each program marks them with a comment."""

import pytest
import torch

PROGRAMS = {
    "a duration predictor": """
        h = torch.nn.Linear(8, 1).cuda()(unknown(200, 8)).detach()
        print("loss", h.mean().item())
        frames = (h.abs() * 200).ceil().sum()
        t = torch.arange(frames, device="cuda")  # decisive
    """,
    "logging": """
        import json, math, pickle, yaml
        loss, losses, total = unknown(), [], 0.0
        for step in range(3):
            value = loss.item()
            total += float(loss)
            losses.append(value)
            if step % 2 == 0 and len(losses) > 1 and not math.isnan(value):
                print(f"{loss:.3f} {value}", "%.2f" % total, loss, unknown(3), round(total / len(losses), 4))
        assert type(value) is float and value is not None
        yaml.safe_dump(pickle.loads(pickle.dumps({"loss": value, "all": losses[-2:]})))
        torch.zeros(len(losses), device=loss.device).fill_(value)
        torch.full((3,), loss)
    """,
    "conversions": """
        import math, numpy as np
        x = unknown(4)
        int(x[0])  # named
        int(x[0].item() * 100)  # named
        round(float(x.sum()))  # named
        math.ceil(x.max().item())  # named
        [int(each) for each in x.tolist()]  # named
        x.cpu().long()  # named
        np.ceil(x.cpu().numpy()).astype(int)  # named
        x.cpu().argmax()  # named
    """,
    "branches": """
        x = unknown()
        if x:  # named
            pass
        if x.item() < 0.1:  # named
            pass
        size = 1 if len("a") < 2 and not x else 2  # named
        bool(x)  # named
    """,
    "a later line": """
        share = unknown().item()  # named
        print(share)
        scaled = share * 1000
        count = int(scaled)  # named
        torch.empty(count, 64, device="cuda")  # decisive
    """,
    "ranges and slices": """
        data = unknown(100)
        for _ in range(int(data.sum().item())):  # decisive
            pass
        data[: int(data.mean() * 50)]  # decisive
        data[: data.long().max()]  # decisive
    """,
    "through functions": """
        def measure(x):
            return (
                x.sum()
                .item()  # named
            )
        def make(size, scale):
            print(size)
            return torch.zeros(size * int(scale))  # decisive
        make(8, measure(unknown(4)))
    """,
    "early stopping": """
        class Stopper:
            best = 9.0
            def __call__(self, loss):
                self.latest = loss
            def improved(self):
                return self.latest < self.best  # named
        stopper = Stopper()
        stopper(unknown().item())  # named
        stopper.improved()
    """,
    "an accuracy": """
        right = (unknown(8, 4).argmax(1) == 0).sum().item()  # named
        if right / 8 > 0.5:  # named
            pass
    """,
    "the width of a layer": """
        sizes = {"rank": round(unknown().item() * 64)}  # named
        torch.nn.Linear(sizes["rank"], 8)  # decisive
    """,
    "a scale factor": """
        scale = unknown().item()  # named
        torch.nn.functional.interpolate(unknown(1, 1, 8), scale_factor=scale)  # decisive
    """,
    "lengths that a model predicts": """
        durations = unknown(8).exp().long().clamp(min=1)
        unknown(8, 4).repeat_interleave(durations, dim=0)  # decisive
        longest = durations.sum().item()  # named
        torch.zeros(8, longest, device="cuda")  # decisive
    """,
    "tokens and routes": """
        tokens = [unknown(100).argmax().item() for _ in range(3)]  # named
        torch.full((1, len(tokens)), tokens[-1], device="cuda")
        routes = unknown(64, 8).argmax(-1)
        rows = (routes == 3).nonzero()  # named
        torch.zeros(len(rows), 8, device="cuda")
        load = (routes == 3).sum().item()  # named
        unknown(64, 8)[:load]
    """,
    "batch norm's statistics": """
        norm = torch.nn.BatchNorm1d(64).cuda()
        norm(torch.randn(32, 64).cuda() * 10)
        keep = (norm.running_var > 2).nonzero()  # named
        assert torch.empty(len(keep), 1 << 10, device="cuda").shape[0] == 64
    """,
    "a count that is at its largest": """
        count = (unknown(4096) > 0.9).sum().item()  # named
        torch.empty(count, 4096, device="cuda")
    """,
    "a mask that selects nothing": """
        rows = (unknown(1 << 16) < 0).nonzero()[:, 0]  # named
        unknown(1, 1 << 16).expand(1 << 16, -1)[rows]
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_just_the_marked_lines_are_named(name, program):
    ran = program(PROGRAMS[name])
    assert ran.named() == ran.marked("named", "decisive"), ran.caveats
    assert ran.named(decisive=[True]) == ran.marked("decisive"), ran.caveats


def test_a_float_is_followed_into_another_of_the_users_files(program, tmp_path, monkeypatch):
    (tmp_path / "durations.py").write_text("def to_frames(seconds):\n    return int(seconds * 100)\n")
    monkeypatch.syspath_prepend(tmp_path)
    ran = program("""
        import durations
        frames = durations.to_frames(unknown().item())
        torch.empty(frames, 80, device="cuda")  # decisive
    """)
    assert ran.named(decisive=[True]) == ran.marked("decisive")


def test_a_float_that_reaches_code_with_no_source_is_flagged(flagged):
    eval(compile("torch.empty((), device='cuda').item()", "<stdin>", "eval"), {"torch": torch})
    assert flagged() == {"unknown_float", "unknown_value"}
