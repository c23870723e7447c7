"""Puts a model on its devices, with the adapters, quantization and sharding that the job asks for."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..._protocol.job import Job
from .. import Refusal, liger, parallel, patches, training, weights
from ..quantized import stand_in
from ..quantized.layout import Layout
from ..quantized.quantization import Quantization
from ..weights import DeviceOf
from . import anatomy
from .model import load_quantized
from .plan import ModelPlan


def check(plan: ModelPlan, model: Any) -> None:
    """Refuse what this model cannot do, and note the settings that no flag gives."""
    job = plan.job
    if job.checkpointing and not model.supports_gradient_checkpointing:
        raise Refusal(f"{type(model).__name__} has no gradient checkpointing. Drop --checkpointing.")
    if job.liger:
        liger.check(model)
    if (size := job.mesh.tensor_parallel) and (reason := anatomy.why_no_tensor_parallel(model, size)):
        raise Refusal(f"{reason}. Change --tensor-parallel.")
    if job.mesh.context_parallel and not anatomy.takes_context_parallel(model):
        raise Refusal(
            f"the attention of {type(model).__name__} cannot be split: that takes SDPA, with a plain "
            "causal mask in every layer. Drop --context-parallel."
        )
    if job.lora_targets:
        training.check_targets(job.lora_targets, model)
    elif job.lora:
        left_out = "the head and out_proj" if _is_mamba(model) else "the head"
        plan.assume("adapters", "on every linear layer", f"but {left_out}, with no dropout")


def _is_mamba(model: Any) -> bool:
    """Whether PEFT refuses to adapt its `out_proj`, whose weight a fused kernel may take directly."""
    return model.config.model_type in ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def place(plan: ModelPlan, model: Any, device: str, fill: bool) -> Any:
    """Return the model to run."""
    if plan.job.mesh.tensor_parallel:
        parallel.split_products(plan.job, model, is_mixed=bool(plan.amp))
    elif plan.job.strategy != "fsdp":
        _distribute(plan, model, device, partial(weights.put, model, fill))
    return _finish(plan, model)


def place_quantized(
    plan: ModelPlan, template: Any, quantization: Quantization, device: str, with_weights: bool, fill: bool
) -> Any:
    """Load a quantized model like `template`, which is on `meta`, and return the one to run."""
    if reason := quantization.stand_in_reason(device):
        if fill:
            raise Refusal(f"the kernels of {quantization.format.name} cannot run here. {reason}")
        stand_in.pack(template, quantization.layout)
        _distribute(plan, template, device, partial(weights.put, template, False))
        stand_in.add_phantoms(template, quantization.layout)
        model = template
    else:
        model = load_quantized(plan, template, quantization, device, with_weights)
        if fill and not with_weights:
            weights.fill_loaded(model)
    if plan.job.quantize == "nf4-experts":
        _distribute(plan, model, device, partial(_put_with_4bit_experts, model, quantization.layout))
    if quantization.is_for_kbit_training:
        import peft

        peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    return _finish(plan, model)


def _put_with_4bit_experts(model: Any, layout: Layout, device_of: DeviceOf) -> None:
    """Move each stack to its card, and pack it there. Then move the rest."""
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    for stack in layout.stacks:
        module = model.get_submodule(stack.path)
        whole = getattr(module, stack.attribute).detach().to(device_of(stack.path))
        setattr(module, stack.attribute, torch.nn.Parameter(whole, requires_grad=False))
        del whole
        replace_parameter_4bit(module, stack.attribute)
    weights.put(model, False, device_of)


def _distribute(plan: ModelPlan, model: Any, device: str, put: Callable[[DeviceOf], None]) -> None:
    if plan.job.strategy == "split":
        parallel.split(plan.job, model, put)
    else:
        put(lambda _: device)


def _finish(plan: ModelPlan, model: Any) -> Any:
    job = plan.job
    if job.liger:
        liger.stand_in()
    if job.trainer:
        # It does the rest itself.
        return _adapt(job, model) if job.lora else model
    if job.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if job.liger:
        liger.fuse_loss(model)
    if job.lora:
        _adapt(job, model)
    if job.strategy == "fsdp" and not job.mesh.tensor_parallel:
        parallel.shard(job, model, plan.autocast_dtype)
    return model


def _adapt(job: Job, model: Any) -> Any:
    """Add adapters to the model in place, and return PEFT's wrapper of it."""
    import peft

    try:
        model.get_input_embeddings()
    except NotImplementedError:
        # PEFT would hook them for checkpointing, whose non-reentrant form does not need that.
        model.enable_input_require_grads = lambda: None
    config = peft.LoraConfig(r=job.lora, target_modules=job.lora_targets or "all-linear")
    if job.trainer == "trl":
        config.task_type = "CAUSAL_LM"
    if _is_mamba(model) and not job.lora_targets:
        config.exclude_modules = ["out_proj"]
    # Adapters are float32, unless `shard` decides.
    is_widened = job.strategy != "fsdp" or bool(job.trainer)
    with patches.without_values():
        return peft.get_peft_model(model, config, autocast_adapter_dtype=is_widened)
