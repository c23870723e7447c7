"""Generates: one call of the pipeline, as a plain script would make it."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ..._agent.timing import clock
from .. import Refusal
from ..subject import Inputs
from .call import Call
from .plan import PipelinePlan

#: How many earlier results a scheduler keeps, where its config does not say.
_HISTORY = {"PNDMScheduler": 4, "LMSDiscreteScheduler": 4, "IPNDMScheduler": 4}


def note_assumptions(plan: PipelinePlan, call: Call) -> None:
    if call.steps and not plan.job.inference_steps:
        plan.assume("--inference-steps", call.steps, "the pipeline's default")
    names = ("true_cfg_scale", "guidance_scale", "max_guidance_scale")
    scales = [call.defaults.get(name) for name in names]
    if scale := next((each for each in scales if isinstance(each, int | float) and each > 1), None):
        effect = ", so each step also denoises without the prompt" if call.is_guided else ""
        plan.assume("guidance", scale, f"the pipeline's default{effect}")
    elif any(each is not None for each in scales):
        plan.assume("guidance", "off", "the pipeline's default")
    plan.assume("output", "tensors", "they stay on the device")


def prepare(
    plan: PipelinePlan, call: Call, pipeline: Any, inputs: Inputs, device: str
) -> Callable[..., None]:
    def generate(**changes: Any) -> None:
        # Some pipelines write into the list of prompts.
        fresh = {name: list(each) if isinstance(each, list) else each for name, each in inputs.items()}
        with plan.autocast(torch.device(device)):
            output = pipeline(**fresh | changes)
        _check(plan, call, output[0], call.batch_of(inputs))

    return generate


def reach_peaks(plan: PipelinePlan, call: Call, pipeline: Any, generate: Callable[..., None]) -> None:
    """Take a few steps. If those miss a denoiser, as they may the second of Wan 2.2, take them all."""
    denoisers = [getattr(pipeline, name) for name in plan.index.denoisers]
    # A pipeline that starts from an image skips all but this share of its steps.
    strength = call.defaults.get("strength") or 1
    few = math.ceil(_steps_to_peak(getattr(pipeline, "scheduler", None)) / strength)
    if call.steps and few < call.steps:
        used: list[Any] = []

        def note(denoiser: Any, *_: object) -> None:
            used.append(denoiser)
            clock.lap()

        clock.begin(is_one_call=True)
        with ExitStack() as hooks:
            for each in denoisers:
                hooks.enter_context(each.register_forward_hook(torch.compiler.disable(note)))
            generate(num_inference_steps=few)
        if set(used) == set(denoisers):
            taken, wanted = (max(int(steps * strength), 1) for steps in (few, call.steps))
            clock.repeat(round(len(used) / taken) * (wanted - taken))
            return
    clock.begin(is_one_call=True)
    generate()


def _steps_to_peak(scheduler: Any) -> int:
    """The steps until the scheduler's history is full. From then on, each repeats the one before."""
    stated = getattr(scheduler, "config", {}).get("solver_order")
    return 1 + int(stated or _HISTORY.get(type(scheduler).__name__, 1))


def _check(plan: PipelinePlan, call: Call, made: Any, batch: int) -> None:
    """Refuse an output that is smaller than was asked for, since the figures would be for other work."""
    if len(made) < batch:
        raise Refusal(f"{plan.index.name} made {len(made)} of a batch of {batch}. Use --batch {len(made)}.")
    if call.size and isinstance(made, torch.Tensor) and made.dim() >= 4 and "vae" in plan.index.models:
        (width, height), step = call.size, call.scales[0].step
        if (made.shape[-1] + step) * (made.shape[-2] + step) < width * height:
            raise Refusal(
                f"{plan.index.name} made {made.shape[-1]}x{made.shape[-2]} pixels in place of "
                f"{width}x{height}. Give that --image-size."
            )
