"""Placeholder values, as a whole run reports them. `virtual/` has the many forms that a program can take."""

import sys
from pathlib import Path

import pytest

GIB = 1 << 30


def decisive(outcome):
    return [(caveat["kind"], caveat["line"]) for caveat in outcome.run["caveats"] if caveat.get("decisive")]


def test_a_size_is_decisive_and_a_loop_that_no_answer_ends_is_stopped(cli):
    source = """
import torch
score = torch.empty(8, device="cuda")
print("mean", score.mean().item())
torch.arange((score * 200).ceil().sum(), device="cuda")
while score.sum().item() != 30:
    score += 1
"""
    outcome = cli("run", "--gpu", "t4", "--json", cli.report, "--", sys.executable, "-c", source)
    assert ("unknown_value", 5) in decisive(outcome)
    assert [caveat["line"] for caveat in outcome.caveats("unknown_float")] == [4]
    assert outcome.run["verdict"] == "unknown"
    assert "keeps waiting" in outcome.run["error"]
    assert "<string>:6" in outcome.run["error"]


def peaks(outcome):
    return {each["placeholders"]: each["peak_allocated"] / GIB for each in outcome.run["extremes"]}


#: Its second phase takes `size` GiB.
PHASES = """
    import numpy as np, torch; torch.set_grad_enabled(False)
    model, history = torch.nn.Linear(8, 4).cuda(), []
    for epoch in range(8):
        if epoch == 5:
            kept = torch.empty({size} << 30, dtype=torch.uint8, device="cuda")
        scores = model(torch.randn(64, 8, device="cuda"))
        history.append({metric})
        if {is_done}:
            break
"""
LOSS, ACCURACY = "scores.mean().item()", "(scores.argmax(1) == 0).sum().item() / 64"
STOPS = {
    "a loss that stops falling": (LOSS, "epoch - int(np.argmin(history)) >= 3", "high"),
    "an accuracy that stops rising": (ACCURACY, "epoch > 2 and history[-1] <= history[-3]", "low"),
    "a target for the loss": (LOSS, "history[-1] < 2", "high"),
    "a target for a score": (LOSS, "history[-1] > 0.9", "low"),
    "a test on the card": ("scores.mean()", "epoch and history[-1] > history[0]", "high"),
    "a loss on the card, and the best on the host": (
        "scores.mean()",
        "epoch and not history[-1] < history[0].item()",
        "high",
    ),
    "an accuracy on the card": (
        "(scores.argmax(1) == 0).float().mean()",
        "epoch and not history[-1] > history[0]",
        "low",
    ),
    "every score is high enough": ("scores", "(scores > 0.99).all()", "sparse"),
}


@pytest.mark.parametrize(
    "name", [*list(STOPS)[:2], *(pytest.param(each, marks=pytest.mark.slow) for each in list(STOPS)[2:])]
)
def test_a_phase_that_early_stopping_hid_counts(cli, name):
    metric, is_done, leaning = STOPS[name]
    outcome = cli.run(PHASES.format(size=20, metric=metric, is_done=is_done), gpu="t4")
    assert (outcome.status, outcome.run["verdict"], outcome.run["placeholders"]) == (3, "oom", leaning)
    assert decisive(outcome) == [("unknown_value", 8)]
    assert (peaks(outcome)["usual"], peaks(outcome)[leaning]) == pytest.approx((0, 20), abs=0.1)
    assert all(
        words in outcome.headline for words in ("needs at least 20.", "MiB", "which fits", "train.py:8")
    )


def test_work_that_fits_either_way_has_a_clean_headline_and_the_higher_peak(cli):
    metric, is_done, _ = STOPS["a loss that stops falling"]
    outcome = cli.run(PHASES.format(size=4, metric=metric, is_done=is_done), "--strict", gpu="t4")
    assert (outcome.status, outcome.run["verdict"], decisive(outcome)) == (0, "fits", [])
    assert outcome.device["peak_allocated"] / GIB == pytest.approx(4, abs=0.1)


def test_a_program_that_only_logs_its_loss_is_run_once(cli):
    outcome = cli.run(PHASES.format(size=4, metric=LOSS, is_done="print(history[-1])"), gpu="t4")
    assert (outcome.run["verdict"], "extremes" in outcome.run) == ("fits", False)


@pytest.mark.slow
def test_checks_pass_in_every_run_and_a_run_that_does_less_is_not_the_worst(cli):
    source = """
        import torch
        x = torch.empty(64, device="cuda")
        assert (x > 0.5).all() and x.mean() < 5 and len(x[x > 0.5])
        if x.max().item() < 5:
            torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    """
    outcome = cli.run(source)
    assert [each["verdict"] for each in outcome.run["extremes"]] == ["fits"] * 4
    assert outcome.device["peak_allocated"] > GIB


@pytest.mark.slow
def test_a_loss_goes_on_falling_through_the_long_epochs_of_an_endless_loop(cli):
    source = """
        import torch
        best, waited, epoch = 99, 0, 0
        while waited < 2:
            loss = sum(torch.empty((), device="cuda").item() for _ in range(200)) / 200
            best, waited, epoch = min(best, loss), 0 if loss < best else waited + 1, epoch + 1
            if epoch == 8:
                torch.empty(20 << 30, dtype=torch.uint8, device="cuda")
    """
    assert cli.run(source, gpu="t4").run["verdict"] == "oom"


def test_a_run_with_other_values_that_fails_leaves_the_doubt(cli):
    outcome = cli.run(PHASES.format(size=1, metric=LOSS, is_done="history[-1] > 2 and {}[0]"), "--strict")
    assert (outcome.status, outcome.run["verdict"]) == (1, "tight")
    assert all(words in outcome.headline for words in ("May or may not fit", "KeyError", "train.py:8"))


PAIRS = """
    import torch
    scores = torch.empty({count}, device="cuda")
    kept = scores[{test}]
    kept[:, None] - kept[None]
"""


@pytest.mark.parametrize(
    ("count", "test", "verdict", "most"),
    [
        (30_000, "scores > 0.9", "fits", "usual"),
        (100_000, "scores > 0.9", "oom", "usual"),
        (100_000, "scores < 0", "oom", "high"),
        pytest.param(100_000, "~(scores > 0.9)", "oom", "high", marks=pytest.mark.slow),
    ],
)
def test_a_selection_is_run_at_both_extremes(cli, count, test, verdict, most):
    outcome = cli.run(PAIRS.format(count=count, test=test), gpu="t4")
    assert (outcome.run["verdict"], outcome.run.get("placeholders", "usual")) == (verdict, most)
    assert sorted(peaks(outcome).values()) == pytest.approx([0, 4 * count**2 / GIB], abs=0.01)
    assert decisive(outcome) == [("unknown_value", 3)] * (verdict == "oom")


def test_a_size_that_no_run_can_bound_is_no_plain_fit(cli):
    outcome = cli.run("import torch\ntorch.arange(torch.empty(8, device='cuda').sum().item(), device='cuda')")
    assert (outcome.status, outcome.run["verdict"], decisive(outcome)) == (0, "tight", [("unknown_value", 2)])


@pytest.mark.slow
def test_a_loop_that_waits_for_a_loss_ends_in_every_run(cli):
    outcome = cli.run("import torch\nwhile torch.empty((), device='cuda').item() > 0.001: pass")
    assert [each["verdict"] for each in outcome.run["extremes"]] == ["fits"] * 3


@pytest.mark.slow
def test_a_search_takes_the_phase_that_early_stopping_hid(cli):
    metric, is_done, _ = STOPS["a loss that stops falling"]
    cli.write(
        "train.py", PHASES.format(size="int(__import__('sys').argv[1])", metric=metric, is_done=is_done)
    )
    command = [sys.executable, "train.py", "{SIZE}"]
    outcome = cli("run", "--gpu", "t4", "--json", cli.report, "--max", "SIZE", "--", *command)
    assert outcome.report["maxima"][0]["largest"] == 14


@pytest.mark.slow
def test_a_loop_with_no_source_is_stopped(cli):
    loop = "while torch.empty((), device='cuda').item() > 0.1: pass"
    outcome = cli.run(f"import torch\nexec(compile({loop!r}, '<stdin>', 'exec'))")
    assert outcome.run["verdict"] == "unknown"
    assert "keeps waiting" in outcome.run["error"]


@pytest.mark.slow
def test_training_with_early_stopping_and_generating_leave_the_headline_clean(cli):
    outcome = cli.run("""
        import torch, transformers
        config = transformers.MixtralConfig(
            num_hidden_layers=1, hidden_size=256, intermediate_size=256, vocab_size=1000
        )
        model = transformers.MixtralForCausalLM(config)
        rows = [{"input_ids": [1] * 64, "labels": [1] * 64}] * 16
        arguments = transformers.TrainingArguments(
            "out", max_steps=2, logging_steps=1, eval_strategy="steps", eval_steps=1, save_steps=1, fp16=True,
            load_best_model_at_end=True, report_to=[],
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        trainer.add_callback(transformers.EarlyStoppingCallback(5))
        trainer.train()
        prompt = torch.ones(2, 4, dtype=torch.int64, device="cuda")
        print(model.eval().generate(prompt, max_new_tokens=120, do_sample=True, top_p=0.9).shape[1])
    """)
    assert (outcome.printed, outcome.run["verdict"], decisive(outcome)) == (124, "fits", [])
    assert list(peaks(outcome))[:3] == ["usual", "high", "low"]


@pytest.mark.slow
def test_a_detector_finds_as_many_objects_as_it_may(cli):
    source = """
        import torch, torchvision
        with torch.device("cuda"), torch.no_grad():
            build = torchvision.models.detection.maskrcnn_resnet50_fpn
            model = build(weights=None, weights_backbone=None, box_score_thresh=0.0).eval()
            print(list(model([torch.rand(3, 400, 600)])[0]["masks"].shape))
    """
    outcome = cli.run(source)
    assert (outcome.printed, outcome.run["verdict"]) == ([100, 1, 400, 600], "fits")


@pytest.mark.slow
def test_a_detector_that_runs_out_gives_its_need_with_few_objects_too(cli, shared):
    outcome = cli.run((shared / "faults/programs/mask_rcnn.py").read_text(), gpu="t4")
    assert (outcome.run["verdict"], "which fits" in outcome.headline) == ("oom", True)
    assert peaks(outcome)["sparse"] < 4 < 17.9 < peaks(outcome)["usual"]


@pytest.mark.slow
@pytest.mark.parametrize(("stack", "measured"), [("yolo-before", 1.52), ("yolo-after", 0.89)])
def test_the_range_of_a_label_assigner_holds_what_a_real_card_took(cli, shared, stack, measured):
    """The figures are GB above the inputs, to two places, from ultralytics#25240."""
    packages = Path(sys.prefix, stack, "site-packages")
    source = (shared / "faults/programs/yolo_assigner.py").read_text() + "print(base)"
    outcome = cli.run(source, "--offline", gpu="a100-80gb", env={"PYTHONPATH": str(packages)})
    gigabytes = [
        round((each["peak_allocated"] - outcome.printed) / 1e9, 2) for each in outcome.run["extremes"]
    ]
    assert (outcome.run["verdict"], min(gigabytes) <= measured < max(gigabytes)) == ("fits", True)


@pytest.mark.slow
def test_a_backbone_that_is_unfrozen_late_counts(cli, shared):
    outcome = cli.run((shared / "faults/programs/early_stopping.py").read_text(), gpu="t4")
    assert all(words in outcome.headline for words in ("needs at least 20.14 GiB", "train.py:13"))
