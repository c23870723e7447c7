"""Placeholder values, as a whole run reports them. `virtual/` has the many forms that a program can take."""

import sys

import pytest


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


@pytest.mark.slow
def test_a_detector_finds_as_many_objects_as_it_may(cli):
    source = """
        import torch, torchvision
        with torch.device("cuda"), torch.no_grad():
            build = torchvision.models.detection.maskrcnn_resnet50_fpn
            model = build(weights=None, weights_backbone=None, box_score_thresh=0.0).eval()
            print(list(model([torch.rand(3, 400, 600)])[0]["masks"].shape))
    """
    assert cli.run(source).printed == [100, 1, 400, 600]
