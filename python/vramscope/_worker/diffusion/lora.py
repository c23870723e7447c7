"""Trains a LoRA as diffusers' example scripts do, with nothing computed ahead of the loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .. import Refusal, training
from ..subject import Inputs
from . import rehearsal
from .call import Call
from .plan import PipelinePlan


def note_assumptions(plan: PipelinePlan) -> None:
    training.note_assumptions(plan)
    plan.assume("frozen models", "on the card", "each step encodes its prompts and images, with no cache")


def prepare(
    plan: PipelinePlan, call: Call, pipeline: Any, inputs: Inputs, device: str
) -> Callable[..., None]:
    """A function that takes one step. The pipeline makes the denoiser's arguments, each in its own way."""
    denoiser, batch = getattr(pipeline, plan.index.denoisers[0]).train(), call.batch_of(inputs)
    scales = [name for name in call.defaults if name.endswith(("guidance_scale", "cfg_scale"))]
    unguided = inputs | {name: 0.0 for name in scales if call.defaults[name] is not None}

    def loss(forward: Callable[..., Any]) -> torch.Tensor:
        # The scripts run only the trained model under autocast.
        with torch.autocast(torch.device(device).type, enabled=False), torch.no_grad():
            _encode_pixels(call, pipeline, batch, device)
            args, kwargs = rehearsal.arguments(pipeline, unguided, denoiser)
        output = forward(*args, **kwargs)
        prediction = output if isinstance(output, torch.Tensor) else output[0]
        prediction = torch.stack(prediction) if isinstance(prediction, list) else prediction
        if len(prediction) != batch:
            raise Refusal(
                f"{plan.index.name} gives its denoiser a batch of {len(prediction)} in place of {batch}. Use "
                "`vramscope run` with your training script."
            )
        return torch.nn.functional.mse_loss(prediction.float(), torch.randn_like(prediction).float())

    return training.step(plan, denoiser, loss, has_unused_parameters=True)


def _encode_pixels(call: Call, pipeline: Any, batch: int, device: str) -> None:
    """Run the VAE's encoder. The result is dropped, and the pipeline's first noise takes its place."""
    vae = getattr(pipeline, "vae", None) or getattr(pipeline, "movq", None)
    if vae is None or call.size is None:
        return
    (width, height), frames = call.size, call.frames or 1
    is_for_video = any(isinstance(each, torch.nn.Conv3d) for each in vae.encoder.modules())
    channels = vae.config.get("in_channels") if not is_for_video else 3
    shape = (batch, 3, frames) if is_for_video else (batch * frames, channels or 3)
    vae.encode(torch.zeros(*shape, height, width, dtype=vae.dtype, device=device))
