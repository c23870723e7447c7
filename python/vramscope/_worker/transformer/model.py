"""Builds a model, with or without its weights. A quantized one goes through `from_pretrained`."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers.quantizers.auto import AutoQuantizationConfig
from transformers.utils import cached_file

from ..._agent.checkpoints import matrices, sparse
from ..._protocol import variables
from .. import Refusal, limits, patches, weights
from ..quantized import stand_in
from ..quantized.formats.compressed import Compressed
from ..quantized.formats.floats import Fp8
from ..quantized.quantization import Quantization
from .plan import ModelPlan

_WEIGHTS = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)


def build_on_meta(plan: ModelPlan) -> Any:
    with torch.device("meta"):
        return _from_config(plan)


def build_without_weights(plan: ModelPlan) -> Any:
    with weights.parameters_on_meta():
        return _from_config(plan)


def load(plan: ModelPlan) -> Any:
    """The model with its real weights, on the host."""
    with _needing_weights(plan):
        return plan.family.model_class(plan).from_pretrained(
            plan.source.home, config=plan.config, revision=plan.source.revision, **plan.options
        )


def require_weights(plan: ModelPlan) -> None:
    """Check that there are weights, for a model that only a child can load as it goes straight to a card."""
    source = plan.source
    with _needing_weights(plan):
        options = {"revision": source.revision, "_raise_exceptions_for_missing_entries": False}
        if not any(cached_file(source.home, name, **options) for name in _WEIGHTS):
            raise OSError("it has no file of weights")


@contextmanager
def _needing_weights(plan: ModelPlan) -> Iterator[None]:
    if plan.source.is_lone_config:
        raise Refusal(f"{plan.source.name} is a config, and has no weights. {weights.ADVICE}")
    try:
        yield
    except OSError as error:
        raise weights.cannot_load(plan.source.name, error) from None


def _from_config(plan: ModelPlan) -> Any:
    with limits.building(plan.source.name):
        model = plan.family.model_class(plan).from_config(plan.config, **plan.options)
    weights.keep_precision(model, plan.dtype)
    return model


def load_quantized(
    plan: ModelPlan, template: Any, quantization: Quantization, device: str, with_weights: bool
) -> Any:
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
