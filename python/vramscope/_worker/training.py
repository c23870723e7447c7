"""One step of training, with the optimizer, precision and strategy that the job asks for."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from .._agent.timing import clock
from .._protocol.job import Optimizer
from . import Refusal, parallel
from .plan import Plan


def _adamw_8bit(parameters: list[Any]) -> Any:
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(parameters)


class _Recipe(NamedTuple):
    make: Callable[[list[Any]], Any]
    description: str


_OPTIMIZERS: dict[Optimizer, _Recipe] = {
    "adamw": _Recipe(torch.optim.AdamW, "torch's AdamW, with its state in the trained weights' dtype"),
    "adamw-fused": _Recipe(
        partial(torch.optim.AdamW, fused=True), "torch's, with its state in the trained weights' dtype"
    ),
    "adamw-8bit": _Recipe(_adamw_8bit, "bitsandbytes' AdamW8bit, not paged"),
    "adafactor": _Recipe(torch.optim.Adafactor, "torch's Adafactor"),
    "sgd": _Recipe(torch.optim.SGD, "with no momentum"),
}


def note_assumptions(plan: Plan) -> None:
    name = "optimizer" if plan.job.optimizer else "--optimizer"
    plan.assume(name, plan.optimizer, _OPTIMIZERS[plan.optimizer].description)


def check_targets(targets: list[str], model: Any) -> None:
    """Refuse a name in `--lora-targets` that ends no layer's path. PEFT would pass over it."""
    layers = [f".{path}" for path, module in model.named_modules() if hasattr(module, "weight")]
    for target in targets:
        if not any(path.endswith(f".{target}") for path in layers):
            linear = (path for path, module in model.named_modules() if isinstance(module, torch.nn.Linear))
            names = ", ".join(sorted({path.rpartition(".")[2] for path in linear}))
            raise Refusal(
                f"{type(model).__name__} has no layer {target}. Give --lora-targets some of: {names}."
            )


def step(
    plan: Plan, model: Any, loss: Callable[[Any], torch.Tensor], has_unused_parameters: bool
) -> Callable[..., None]:
    """A function that takes one step. `loss` runs the model, or the wrapper of it that it is given."""
    job, device = plan.job, model.device
    is_replicated = job.strategy == "ddp"
    forward = parallel.replicate(job, model, has_unused_parameters) if is_replicated else model
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    trained, hand_over = parallel.local_shards(trained) if job.strategy == "fsdp" else (trained, lambda: None)
    optimizer = _OPTIMIZERS[plan.optimizer].make(trained)
    scaler = torch.amp.GradScaler(device.type, enabled=plan.amp == "fp16")

    def take(passes: int = job.accumulate or 1) -> None:
        for left in reversed(range(passes)):
            with forward.no_sync() if is_replicated and left else nullcontext():
                with plan.autocast(device):
                    value = loss(forward)
                scaler.scale(value).backward()
            clock.lap()
            if left == 1:
                # The passes that are not run are like this one, which neither begins nor ends the step.
                clock.repeat((job.accumulate or 1) - passes)
        hand_over()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return take
