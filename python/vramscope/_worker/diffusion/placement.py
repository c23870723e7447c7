"""Puts a pipeline on its device, with the offloading, tiling and adapters that the job asks for."""

from __future__ import annotations

from typing import Any

import torch

from ..._protocol.job import Technique
from .. import Refusal, patches, training, weights
from . import quantize
from .plan import PipelinePlan


def techniques(plan: PipelinePlan, pipeline: Any) -> list[Technique]:
    """The ways to save memory that this pipeline has, in this mode."""
    vae, denoiser = getattr(pipeline, "vae", None), getattr(pipeline, plan.index.denoisers[0])
    generates = plan.mode == "generate"
    has: dict[Technique, object] = {
        "checkpointing": not generates and denoiser._supports_gradient_checkpointing,
        "offload": generates and pipeline.model_cpu_offload_seq,
        "vae-tiling": generates and hasattr(vae, "use_tiling"),
        "vae-slicing": generates and hasattr(vae, "use_slicing"),
        "quantize": quantize.is_possible(plan.index),
    }
    return [technique for technique, is_there in has.items() if is_there]


def check(plan: PipelinePlan, pipeline: Any) -> None:
    """Refuse what this pipeline cannot do, and note the settings that no flag gives."""
    job, available = plan.job, techniques(plan, pipeline)
    asked: dict[Technique, object] = {
        "checkpointing": job.checkpointing,
        "offload": job.offload,
        "vae-tiling": job.vae_tiling,
        "vae-slicing": job.vae_slicing,
    }
    for technique, is_asked in asked.items():
        if is_asked and technique not in available:
            raise Refusal(f"diffusers has no --{technique} for the models of {plan.index.name}. Drop it.")
    if job.lora:
        training.check_targets(job.lora_targets, getattr(pipeline, plan.index.denoisers[0]))
        dtype = "float32" if _widens_adapters(plan) else "the dtype of their layers"
        layers = " and ".join(plan.job.lora_targets or ["attention"])
        plan.assume("adapters", f"on the {plan.index.denoisers[0]}'s {layers}", f"in {dtype}")


def place(plan: PipelinePlan, pipeline: Any, device: str, fill: bool) -> None:
    job = plan.job
    # Memory on the host takes no RAM for as long as it is untouched.
    home = "cpu" if job.offload else device
    on_the_card = {model.name for model in quantize.chosen(plan)}
    # This is the order of the pipeline's own `to`.
    for name in sorted(plan.index.models):
        model = getattr(pipeline, name).requires_grad_(False)
        if name not in on_the_card:
            weights.put(model, fill, lambda _: home)
    denoiser = getattr(pipeline, plan.index.denoisers[0])
    if job.lora:
        with patches.without_values():
            _add_adapters(plan, denoiser)
    if job.checkpointing:
        denoiser.enable_gradient_checkpointing()
    if job.vae_tiling:
        pipeline.vae.enable_tiling()
    if job.vae_slicing:
        pipeline.vae.enable_slicing()
    if job.offload == "model":
        pipeline.enable_model_cpu_offload(device=device)
    elif job.offload == "sequential":
        pipeline.enable_sequential_cpu_offload(device=device)
    for name in plan.index.denoisers if job.compile else ():
        getattr(pipeline, name).compile()


def _widens_adapters(plan: PipelinePlan) -> bool:
    """Whether the adapters are float32, as they must be if gradients are scaled for float16."""
    return plan.mode == "train" and plan.autocast_dtype == torch.float16


def _add_adapters(plan: PipelinePlan, denoiser: Any) -> None:
    import peft

    projections = {
        path
        for prefix, module in denoiser.named_modules()
        if type(module).__name__.endswith("Attention")
        for path, layer in module.named_modules(prefix=prefix)
        if isinstance(layer, torch.nn.Linear)
    }
    config = peft.LoraConfig(r=plan.job.lora, target_modules=plan.job.lora_targets or projections)
    peft.inject_adapter_in_model(config, denoiser)
    for parameter in denoiser.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(torch.float32 if _widens_adapters(plan) else plan.dtype)
