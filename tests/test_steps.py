"""`--steps` gives the peak of the whole run, or says what it has left out."""

import json

import pytest
from conftest import TINY_LLAMA

slow = pytest.mark.slow
GIB = 1 << 30

LAYERS = """
import random, torch
from torch import nn
def layers(count, width=2048):
    return nn.Sequential(*[nn.Linear(width, width, bias=False, device="cuda") for _ in range(count)])
def rows(count=64, width=2048): return torch.ones(count, width, device="cuda")
model = layers(4)
def backward(count=64): model(rows(count)).sum().backward()
"""

# One row in 64 is long, and comes late. Batches are padded to their longest row.
LONG_ROW = """
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
rows = [torch.ones(12_000 if index == 50 else 100 + index, dtype=torch.long) for index in range(64)]
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self): return iter(rows)
def load(data=rows, **options):
    return DataLoader(data, 4, collate_fn=lambda batch: pad_sequence(batch, batch_first=True), **options)
model = torch.nn.Sequential(torch.nn.Embedding(64_000, 256), torch.nn.Linear(256, 64_000))
optimizer = torch.optim.AdamW(model.parameters())
def loss(ids): return torch.nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
def train(loader, every=1):
    model.cuda()
    for index, ids in enumerate(loader, 1):
        loss(ids.cuda()).backward()
        if index % every == 0: optimizer.step(); optimizer.zero_grad()
"""


def test_an_optimizer_for_each_parameter_gives_the_steady_peak(cli):
    loop = """
model = layers(24, 8192)
optimizers = {each: torch.optim.Adam([each], foreach=False) for each in model.parameters()}
def step(each): optimizers[each].step(); optimizers[each].zero_grad()
for each in model.parameters(): each.register_post_accumulate_grad_hook(step)
for _ in range(100): model(rows(64, 8192)).sum().backward()
"""
    outcome = cli.run(LAYERS + loop, "--steps", 3, gpu="t4")
    assert outcome.run["verdict"] == "oom"
    assert (outcome.run["needed_at_least"] - outcome.device["context"]) / GIB == pytest.approx(18.8, abs=0.01)


LOOPS = {
    "a critic that steps five times as often": """
critic = layers(2)
first, second = torch.optim.Adam(critic.parameters()), torch.optim.Adam(model.parameters())
for index in range(1, 41):
    critic(rows()).sum().backward(); first.step(); first.zero_grad()
    if index % 5 == 0: critic(model(rows(4096))).sum().backward(); second.step(); second.zero_grad()
""",
    "accumulation": """
optimizer = torch.optim.Adam(model.parameters())
for index in range(1, 65):
    backward(8192)
    if index % 8 == 0: optimizer.step(); optimizer.zero_grad()
""",
    "one optimizer for group after group": """
optimizer = torch.optim.Adam(model.parameters())
for _ in range(10):
    backward(8192)
    for each in model.parameters(): optimizer.param_groups[0]["params"] = [each]; optimizer.step()
    model.zero_grad()
""",
    "weights that are updated by hand": """
for _ in range(60):
    backward()
    for each in model.parameters(): each.data -= each.grad; each.grad = None
""",
}


@slow
@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_a_run_that_is_cut_short_has_the_peak_of_the_whole(cli, loop):
    short = cli.run(LAYERS + loop + "print('the end')", "--steps", 3)
    assert "the end" not in short.stdout
    assert short.device["peak_allocated"] == cli.run(LAYERS + loop).device["peak_allocated"]


MAY_NEED_MORE = {
    "sizes vary": ("for count in range(64, 999, 9): backward(count); optimizer.step()", "vary in size"),
    "a head is not trained yet": (
        "optimizer.add_param_group({'params': layers(2).parameters()})\n"
        "for _ in range(99): backward(); optimizer.step()",
        "33% of the weights had no gradient",
    ),
    "the history of L-BFGS": (
        "optimizer = torch.optim.LBFGS(model.parameters())\n"
        "def closure(): optimizer.zero_grad(); loss = model(rows()).sum(); loss.backward(); return loss\n"
        "for _ in range(99): optimizer.step(closure)",
        "state grew",
    ),
    "losses are kept": (
        "kept = []\nfor _ in range(99): backward(); optimizer.step(); kept.append(model(rows(1024)))",
        "Memory grew in each",
    ),
}


@slow
@pytest.mark.parametrize(("loop", "words"), MAY_NEED_MORE.values(), ids=MAY_NEED_MORE)
def test_what_may_need_more_later_is_in_the_headline(cli, loop, words):
    source = LAYERS + "optimizer = torch.optim.Adam(model.parameters())\n" + loop
    assert words in cli.run(source, "--steps", 3).headline


@slow
def test_running_out_in_the_work_that_follows_a_stop_does_not_fit(cli):
    loop = """
optimizer = torch.optim.AdamW(model.parameters())
try:
    for _ in range(99): backward(); optimizer.step()
finally:
    rows(1 << 22)
"""
    assert cli.run(LAYERS + loop, "--steps", 3, gpu="t4").run["verdict"] == "oom"


LOADERS = {
    "shuffling workers": "torch.manual_seed(1); train(load(shuffle=True, num_workers=2, pin_memory=True))",
    "a stream": "train(load(Stream()))",
    "accumulation": "train(load(), every=2)",
    "accelerate": (
        "import accelerate\naccelerator = accelerate.Accelerator()\n"
        "model, optimizer, loader = accelerator.prepare(model, optimizer, load())\n"
        "for ids in loader: accelerator.backward(loss(ids)); optimizer.step(); optimizer.zero_grad()"
    ),
    "lightning": (
        "import lightning\nclass Task(lightning.LightningModule):\n"
        "    def training_step(self, ids): return loss(ids)\n"
        "    def configure_optimizers(self): return optimizer\n"
        "task = Task(); task.model = model\n"
        "lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False).fit(task, load())"
    ),
}


@pytest.mark.parametrize(
    "loop", ["train(load())", *(pytest.param(loop, id=name, marks=slow) for name, loop in LOADERS.items())]
)
def test_the_largest_batch_is_found_and_run(cli, loop):
    outcome = cli.run(LONG_ROW + loop, "--steps", 3, gpu="l4")
    assert (outcome.run["verdict"], outcome.run["steps"]) == ("oom", 3)
    assert any("4 \N{MULTIPLICATION SIGN} 12000" in each["message"] for each in outcome.caveats("incomplete"))


@slow
def test_a_look_ahead_that_runs_out_of_time_is_in_the_headline(cli):
    outcome = cli.run(LONG_ROW + "train(load())", "--steps", 3, "--look-ahead", 0, gpu="l4")
    assert "a later one may need more" in outcome.headline
    assert "3 of 16 batches" in outcome.headline


ODD_LOOPS = {
    "a batch with no size": (
        "for batch in DataLoader(rows, 4, collate_fn=iter): step(pad_sequence(list(batch), True))",
        ("tight", "no size to go by"),
    ),
    "a later batch cannot be measured": (
        "class Ragged:\n    @property\n    def shape(self): raise ValueError('ragged')\n"
        "for ids in DataLoader([*(row[None] for row in rows[:9]), Ragged()], None): step(ids)",
        ("tight", "batch 10 cannot be measured"),
    ),
    "long batches are skipped": (
        "for ids in load():\n    if ids.shape[1] < 1000: step(ids)",
        ("tight", "may have skipped it"),
    ),
    "batches are trimmed to their lengths": (
        "padded = list(zip(pad_sequence(rows, True), map(len, rows)))\n"
        "for ids, lengths in DataLoader(padded, 4): step(ids[:, : lengths.max()])",
        ("oom", "batch 13 early"),
    ),
    "two loaders go together": (
        "for ids, labels in zip(load(), DataLoader(range(64), 4)):\n"
        "    assert ids.shape[1] == max(len(rows[index]) for index in labels)\n    step(ids)",
        ("oom", "batch 13 early"),
    ),
    "it evaluates on its training data": (
        "loader = load()\nfor ids in loader:\n    step(ids)\n"
        "    with torch.no_grad(): sum(len(each) for each in loader)",
        ("oom", "batch 13 early"),
    ),
    "it counts on the order": (
        "for index, ids in enumerate(load()):\n"
        "    assert (ids.shape[1] > 1000) == (index == 12)\n    step(ids)",
        ("unknown", "--look-ahead 0"),
    ),
}


@slow
@pytest.mark.parametrize(("loop", "expected"), ODD_LOOPS.values(), ids=ODD_LOOPS)
def test_the_look_ahead_suits_the_loop_or_says_that_it_does_not(cli, loop, expected):
    step = (
        "model.cuda()\ndef step(ids): loss(ids.cuda()).backward(); optimizer.step(); optimizer.zero_grad()\n"
    )
    outcome = cli.run(LONG_ROW + step + loop, "--steps", 3, gpu="l4")
    assert outcome.run["verdict"] == expected[0]
    assert expected[1] in outcome.headline


@slow
def test_a_trainer_behind_tee_has_the_same_verdict_with_steps_as_without(cli):
    config = {**TINY_LLAMA, "vocab_size": 128_000, "max_position_embeddings": 8192}
    cli.write("model/config.json", json.dumps(config))
    source = """
        import torch, transformers
        from torch.nn.utils.rnn import pad_sequence
        model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained("model"))
        rows = [{"input_ids": torch.ones(8000 if index == 50 else 100 + index).long()} for index in range(64)]
        def collate(batch):
            ids = pad_sequence([row["input_ids"] for row in batch], batch_first=True)
            return {"input_ids": ids, "labels": ids}
        class InOrder(transformers.Trainer):
            def _get_train_sampler(self, *_): return torch.utils.data.SequentialSampler(rows)
        arguments = transformers.TrainingArguments(
            "out", per_device_train_batch_size=4, gradient_accumulation_steps=2, num_train_epochs=1
        )
        InOrder(model, arguments, collate, rows).train()
    """
    cli.write("train.py", source)
    cli.write("train.sh", "python train.py 2>&1 | tee train.log\necho done")
    short, whole = (cli.shell("sh train.sh", *flags, gpu="l4").run for flags in (["--steps", 3], []))
    assert (short["verdict"], whole["verdict"]) == ("oom", "oom")
    # The whole run meets the row first in its step. Cut short, it comes last, beside the gradients.
    weights = whole["boundless"]["load_allocated"]
    assert short["needed_at_least"] - whole["needed_at_least"] == pytest.approx(weights, rel=0.05)


def test_a_stop_at_the_end_of_an_epoch_leaves_the_workers_of_validation_alone(cli):
    source = """
        import torch
        from torch.utils.data import DataLoader
        class Images(torch.utils.data.Dataset):
            transform = torch.nn.Identity()
            def __len__(self): return 24
            def __getitem__(self, index): return self.transform(torch.zeros(64))
        model = torch.nn.Linear(64, 64).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in DataLoader(Images(), batch_size=8, num_workers=1):
            model(batch.cuda()).sum().backward(); optimizer.step(); optimizer.zero_grad()
        for batch in DataLoader(Images(), batch_size=8, num_workers=1):
            model(batch.cuda())
    """
    outcome = cli.run(source, "--steps", 3)
    assert (outcome.status, outcome.run["verdict"], outcome.run["steps"]) == (0, "fits", 3), outcome.stderr
    assert "Error" not in outcome.stderr


def test_state_that_is_kept_for_a_whole_group_is_not_missed(cli):
    source = """
        import torch
        class Stacked(torch.optim.Optimizer):
            def step(self):
                first, *rest = self.param_groups[0]["params"]
                self.state[first].setdefault("m", torch.zeros(1 + len(rest), *first.shape, device="cuda"))
        model = torch.nn.Sequential(*[torch.nn.Linear(64, 64, bias=False) for _ in range(4)]).cuda()
        optimizer = Stacked(model.parameters(), {})
        while True:
            model(torch.ones(8, 64, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    outcome = cli.run(source, "--steps", 3)
    assert (outcome.run["steps"], "no gradient yet" in str(outcome.run["caveats"])) == (3, False)


def test_persistent_workers_do_not_hold_up_the_end_and_lose_the_time(cli):
    source = """
        import torch
        options = dict(num_workers=3, persistent_workers=True, pin_memory=True)
        loader = torch.utils.data.DataLoader(torch.ones(32, 8), **options)
        model = torch.nn.Linear(8, 8).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for batch in loader:
            model(batch.cuda()).sum().backward()
            optimizer.step()
    """
    outcome = cli.run(source, "--steps", "2")
    assert "left waiting" not in outcome.stderr
    assert outcome.run["estimated_timing"], outcome.stderr
