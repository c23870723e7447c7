"""Loads a quantized model through `from_pretrained`, as the user's code would."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch
from transformers.quantizers.auto import AutoQuantizationConfig

from ..._agent.checkpoints import matrices, sparse
from ..._protocol import variables
from .. import Refusal, patches
from ..quantized import stand_in
from ..quantized.formats.compressed import Compressed
from ..quantized.formats.floats import Fp8
from ..quantized.layout import Layout
from ..quantized.quantization import Quantization
from ..weights import DeviceOf
from .plan import ModelPlan


def load(plan: ModelPlan, template: Any, quantization: Quantization, device: str, with_weights: bool) -> Any:
    """Load a model like `template`, which is on `meta`: `with_weights`, or else from sparse files."""
    stored_as, layout = quantization.format, quantization.layout
    patches.prepare_to_load_quantized()
    if isinstance(stored_as, Fp8):
        reason = stored_as.unpacking_reason(device)
        if reason and not quantization.is_stored:
            raise Refusal(f"{reason}. Use --quantize int8")
        if not reason and variables.is_dry_run():
            stand_in.replace_fp8_kernels()
    config, options = copy.deepcopy(plan.config), {**plan.options, **_placing(plan, quantization, device)}
    if template.can_generate():
        options["generation_config"] = template.generation_config
    is_packed = quantization.is_stored if with_weights else quantization.is_packed_on_disk
    settings = stored_as.for_loading(layout.left_alone if is_packed or quantization.is_stored else None)
    if isinstance(stored_as, Compressed) and plan.job.lora:
        # PEFT needs the matrices, so a script has them unpacked as they load.
        settings["dequantize"] = True
    if is_packed:
        config.quantization_config = settings
    else:
        options["quantization_config"] = AutoQuantizationConfig.from_dict(settings)
    from_pretrained = partial(type(template).from_pretrained, config=config, **options)
    if with_weights:
        return from_pretrained(plan.source.home, revision=plan.source.revision)
    with sparse.checkpoint(
        layout.tensors(device) if is_packed else matrices.saved_tensors(template)
    ) as folder:
        return from_pretrained(folder)


def unpack_if_pending(model: Any) -> None:
    """Unpack now what compressed-tensors would unpack as the whole model is first called.

    That is too late for `generate`, which may call an encoder first, and breaks a call on several cards.
    """
    if pending := getattr(model, "ct_decompress_hook", None):
        if variables.is_dry_run():
            from ..._agent import labels

            labels.end_loading()
        model._forward_pre_hooks[pending.id](model, ())


def _placing(plan: ModelPlan, quantization: Quantization, device: str) -> dict[str, Any]:
    if quantization.is_loaded_on_host:
        return {"device_map": {"": "cpu"}}
    if plan.job.strategy != "split":
        return {"device_map": {"": 0 if device == "cuda" else device}}
    # What is over a limit would be offloaded. Here it stays on the cards, which show whether it fits.
    return {"device_map": "auto", "max_memory": dict.fromkeys(range(plan.job.cards), 1 << 60)}


def quantize_experts(model: Any, layout: Layout, device_of: DeviceOf) -> None:
    """Move each stack to its card, and pack it there."""
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    for stack in layout.stacks:
        module = model.get_submodule(stack.path)
        whole = getattr(module, stack.attribute).detach().to(device_of(stack.path))
        setattr(module, stack.attribute, torch.nn.Parameter(whole, requires_grad=False))
        del whole
        replace_parameter_4bit(module, stack.attribute)
