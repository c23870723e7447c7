"""Builds a model, with or without its weights, and describes it."""

from __future__ import annotations

import os
from typing import Any

import torch

from .. import environment
from . import Refusal, quantize
from .feed import Feed
from .plan import Plan

_POSITION_TABLES = ("wpe", "position_embedding", "position_embeddings", "embed_positions")


def build_on_meta(plan: Plan) -> Any:
    with torch.device("meta"):
        return _from_config(plan)


def build_without_weights(plan: Plan) -> Any:
    """Parameters on `meta` and buffers on the host: a real device needs the true positions."""

    def to_meta(_module: object, _name: str, parameter: torch.nn.Parameter) -> Any:
        return (
            parameter
            if parameter.is_meta
            else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        )

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return _from_config(plan)


def load(plan: Plan) -> Any:
    """The model with its real weights, on the host."""
    # A config file under another name is not the one that the weights beside it belong to.
    is_other_config = os.path.isfile(plan.source.name) and os.path.basename(plan.source.name) != "config.json"
    advice = "Give a Hub id or a folder with weights, or add --random-weights."
    if is_other_config:
        raise Refusal(f"{plan.source.name} is a config, and has no weights. {advice}")
    try:
        return plan.auto_class.from_pretrained(plan.source.home, config=plan.config, **plan.options)
    except OSError as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise Refusal(f"cannot load the weights of {plan.source.name} ({reason}). {advice}") from None


def _from_config(plan: Plan) -> Any:
    model = plan.auto_class.from_config(plan.config, **plan.options)
    _keep_precision(model, plan.dtype)
    return model


def _keep_precision(model: Any, dtype: torch.dtype) -> None:
    """Widen the modules that `from_pretrained` would load in float32."""
    names = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        names.update(getattr(model, "_keep_in_fp32_modules", None) or ())
    for path, parameter in model.named_parameters():
        if any(f".{name}." in f".{path}." for name in names):
            parameter.data = parameter.data.float()


def size(model: Any) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def _longest(model: Any) -> int | None:
    """The tokens that a learnt table of positions has room for. Past its end a real card fails."""
    for path, table in model.named_modules():
        is_for_text = path.endswith(_POSITION_TABLES) and not any(word in path for word in ("vis", "image"))
        if is_for_text and isinstance(table, torch.nn.Embedding) and "Sinusoidal" not in type(table).__name__:
            skipped = getattr(table, "offset", 0) if table.padding_idx is None else table.padding_idx + 1
            return table.num_embeddings - skipped
    return None


def describe(plan: Plan, model: Any, feed: Feed) -> dict[str, Any]:
    """The runner crate's `Resolved`."""
    attention = str(model.config._attn_implementation)
    if not plan.job["attention"]:
        plan.assume("--attention", attention, "the default of transformers")
    return {
        "class": type(model).__name__,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "quantizable": quantize.quantizable(model),
        "task": plan.task,
        "dtype": str(plan.dtype).removeprefix("torch."),
        "attention": attention,
        "has_text": feed.has_text,
        "has_checkpointing": model.supports_gradient_checkpointing,
        "image_size": feed.image and feed.image.side,
        "image_tokens": feed.image.tokens if feed.image else 0,
        "positions": getattr(model.config.get_text_config(), "max_position_embeddings", None),
        "longest": _longest(model),
        "missing": environment.missing("peft", "bitsandbytes", "accelerate"),
        "assumed": plan.assumed,
        "caveats": plan.caveats,
    }
