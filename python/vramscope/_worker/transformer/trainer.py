"""`--trainer`: trains with transformers' `Trainer` or TRL's, from the configs that `plan` writes."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

import torch
import transformers

from ..._agent import labels
from ..._agent.timing import clock
from ..._protocol import variables
from ..._protocol.job import Job
from ..._protocol.worker import Recipe
from .. import parallel, patches
from ..subject import TRAINING_STEPS, Inputs


def train(job: Job, recipe: Recipe, model: Any, batch: Inputs) -> None:
    """Take enough steps to reach the peaks. Every pass gets `batch`, which is on the host."""
    import yaml  # type: ignore[import-untyped]

    _launch(job, yaml.safe_load(recipe.accelerate))
    settings = yaml.safe_load(recipe.trainer) | {
        "output_dir": os.path.join(os.environ[variables.SCRATCH], "trainer"),
        "max_steps": _steps(job),
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "remove_unused_columns": False,
    }
    examples = _steps(job) * settings["per_device_train_batch_size"] * (job.accumulate or 1) * job.cards
    given = {"model": model, "data_collator": lambda _: dict(batch)}
    trainer = (_sft_trainer if job.trainer == "trl" else _trainer)(settings, examples, given)
    _shorten(trainer, needs_last=job.strategy == "ddp")
    if job.strategy == "fsdp":
        trainer.add_callback(_Shards(trainer))
    trainer.train()


def _steps(job: Job) -> int:
    """Expandable segments need no step to settle in."""
    return TRAINING_STEPS - ("expandable_segments:True" in (job.alloc_conf or ""))


def _launch(job: Job, config: dict[str, Any]) -> None:
    """Set what `accelerate launch` would for rank 0. There are no weights for it to send to the others."""
    sections = config.get("fsdp_config", {}) | config.get("parallelism_config", {})
    values = sections | {
        "fsdp_cpu_ram_efficient_loading": False,
        "accelerate_mixed_precision": config["mixed_precision"],
        "accelerate_use_fsdp": "fsdp_config" in config,
        "accelerate_use_parallelism_config": "parallelism_config" in config,
    }
    for name, value in values.items():
        os.environ[name.upper()] = str(value).lower() if isinstance(value, bool) else str(value)
    if job.cards > 1:
        parallel.join(job)


def _trainer(settings: dict[str, Any], examples: int, given: dict[str, Any]) -> Any:
    arguments = transformers.TrainingArguments(**settings)
    return transformers.Trainer(args=arguments, train_dataset=range(examples), **given)


def _sft_trainer(settings: dict[str, Any], examples: int, given: dict[str, Any]) -> Any:
    import datasets
    import tokenizers
    import trl

    # The other settings are for the script, which loads the model and packs the text.
    names = {field.name for field in dataclasses.fields(trl.SFTConfig)} - {"model_init_kwargs", "packing"}
    settings = {name: value for name, value in settings.items() if name in names}
    arguments = trl.SFTConfig(**settings, dataset_kwargs={"skip_prepare_dataset": True})
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"": 0}, unk_token=""))
    return trl.SFTTrainer(
        args=arguments,
        train_dataset=datasets.Dataset.from_dict({"labels": [[0]] * examples}),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words),
        **given,
    )


class _Shards(transformers.TrainerCallback):  # type: ignore[misc]
    """Gives memory to shards that are on `meta`, and has the optimizer work on `parallel.local_shards`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, model: torch.nn.Module, optimizer: Any, **_others: Any) -> None:
        if any(each.is_meta for each in model.parameters()):
            model.to_empty(device="cuda")
        labels.note_moved(model)
        trainer, run_pass, shards, hand_overs = self._trainer, self._trainer.training_step, [], []
        for group in optimizer.param_groups:
            group["params"], hand_over = parallel.local_shards(group["params"])
            shards += group["params"]
            hand_overs.append(hand_over)

        def training_step(*arguments: Any, **keywords: Any) -> Any:
            loss = run_pass(*arguments, **keywords)
            if trainer.accelerator.sync_gradients:
                for hand_over in hand_overs:
                    hand_over()
                # The trainer will find no gradients to clip.
                torch.nn.utils.clip_grad_norm_(shards, trainer.args.max_grad_norm)
            return loss

        trainer.training_step, optimizer.step = training_step, patches.without_values()(optimizer.step)

    def on_optimizer_step(self, *_: Any, optimizer: Any, **_others: Any) -> None:
        optimizer.zero_grad()


def _shorten(trainer: Any, needs_last: bool) -> None:
    """Run only the passes that differ, and count the second for those that are left out.

    The first pass of a step makes the gradients, and the others add to them. DDP sends them in the last
    alone. The first step is not timed, so its last pass is enough to make the optimizer's state.
    """
    passes, run_pass = trainer.args.gradient_accumulation_steps, trainer.training_step
    in_a_step = {0, passes - 1} | ({1} if needs_last and passes > 1 else set())
    repeated = 1 if needs_last else passes - 1
    begun, loss = 0, torch.zeros(())

    def training_step(*arguments: Any, **keywords: Any) -> Any:
        nonlocal begun, loss
        step, position = divmod(begun, passes)
        begun += 1
        if position not in (in_a_step if step else {passes - 1}):
            return loss.to(trainer.args.device)
        clock.lap()
        loss = run_pass(*arguments, **keywords)
        clock.lap()
        if position == repeated:
            clock.repeat(passes - len(in_a_step))
        return loss

    trainer.training_step = training_step
