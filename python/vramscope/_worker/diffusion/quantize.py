"""Quantizes models with bitsandbytes, through the libraries' own `from_pretrained`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import diffusers
import torch
import transformers

from ..._agent import environment
from ..._agent.checkpoints import matrices, sparse
from ..._protocol import variables
from ..._protocol.job import Weights
from .. import Refusal, patches
from ..plan import dtype_name
from ..quantized import formats
from ..quantized.formats.base import Format
from . import components, postponed
from .index import Index, Model
from .plan import PipelinePlan


def chosen(plan: PipelinePlan) -> list[Model]:
    """The models that are quantized, in their checkpoints or by `--quantize`."""
    return [*_stored(plan.index), *(_candidates(plan.index) if plan.job.quantize else ())]


def _stored(index: Index) -> list[Model]:
    return [model for model in index.models.values() if formats.settings_in(model.config)]


def _candidates(index: Index) -> list[Model]:
    """The denoisers, and then the text encoders but for CLIP's, which are small."""
    encoders = [name for name, model in index.models.items() if model.is_large_text_encoder]
    models = (index.models[name] for name in (*index.denoisers, *encoders))
    return [model for model in models if model not in _stored(index)]


def is_possible(index: Index) -> bool:
    return bool(_candidates(index))


def stored_format(index: Index) -> str | None:
    """The format of the checkpoints that are quantized already. Any but those of bitsandbytes is refused."""
    names = set()
    for model in _stored(index):
        settings = formats.settings_in(model.config)
        settings = settings if isinstance(settings, dict) else {}
        if not (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
            method = settings.get("quant_method") or "a method that its config does not name"
            raise Refusal(
                f"the {model.name} of {index.source.name} is quantized with {method}, and a pipeline's "
                "models can be sized only with bitsandbytes. Give the original pipeline with --quantize, or "
                "use `vramscope run` with a program that loads this one."
            )
        environment.require("bitsandbytes", "accelerate")
        names.add(formats.choose(settings).name)
    return " and ".join(sorted(names)) or None


def weights(index: Index, parts: components.Models) -> Weights:
    """The least that the pipeline could come to."""

    def in_linear_layers(models: Iterable[Model]) -> int:
        layers = (layer for model in models for layer in parts[model.name].modules())
        return sum(layer.weight.numel() for layer in layers if isinstance(layer, torch.nn.Linear))

    packed, quantizable = in_linear_layers(_stored(index)), in_linear_layers(_candidates(index))
    return Weights(components.parameters(parts) - packed, quantizable, experts=0, packed=packed // 2)


def note_assumptions(plan: PipelinePlan) -> None:
    if plan.job.quantize and not is_possible(plan.index):
        raise Refusal(f"the models of {plan.source.name} are quantized already. Drop --quantize.")
    names = ", ".join(model.name for model in _candidates(plan.index))
    if plan.job.quantize == "nf4":
        plan.assume("nf4", names, "with no double quantization, computing in the pipeline's dtype")
    elif plan.job.quantize == "int8":
        plan.assume("int8", names, "their linear layers")
    formats.note_outliers(plan, *(_format(plan, model) for model in chosen(plan)))
    if chosen(plan) and plan.job.offload:
        plan.assume("quantized models", "load onto the card", "all together, before they are offloaded")


def load(plan: PipelinePlan, model: Model, template: Any, device: str, with_weights: bool) -> Any:
    """Load a model onto the device: `with_weights`, or else from sparse files.

    Those are quantized as they load, even for a checkpoint that is quantized already. That gives the same
    tensors, and the library decides which layers they are for.
    """
    postponed.finish("bitsandbytes")
    patches.prepare_to_load_quantized()
    if variables.is_dry_run():
        patches.QUANTIZE_WITHOUT_READING.install()
    library = transformers if model.is_from_transformers else diffusers
    options = {"quantization_config": library.BitsAndBytesConfig.from_dict(_format(plan, model).settings)}
    if device == "cpu":
        options["device_map"] = {"": device}
    if with_weights:
        loaded = components.load(plan, model, **options)
    else:
        stem = "model" if model.is_from_transformers else "diffusion_pytorch_model"
        with sparse.checkpoint(matrices.saved_tensors(template), stem) as folder:
            (template.config.save_pretrained if model.is_from_transformers else template.save_config)(folder)
            options |= components.dtype_option(model, plan.dtypes[model.name])
            loaded = model.kind.from_pretrained(folder, **options)
    # This is how the agent learns that these are weights, before offloading takes them away.
    return torch.nn.Module.to(loaded, device)


def _format(plan: PipelinePlan, model: Model) -> Format:
    if stored := formats.settings_in(model.config):
        return formats.choose(stored)
    assert plan.job.quantize is not None
    return formats.asked_for(plan.job.quantize, dtype_name(plan.dtype))
