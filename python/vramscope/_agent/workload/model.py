"""Builds a model with no weights, and puts it on the device as `from_pretrained(...).to("cuda")` would."""

from __future__ import annotations

from typing import Any

import torch

from . import Refusal
from .plan import Plan


def build_on_meta(plan: Plan) -> Any:
    with torch.device("meta"):
        model = plan.auto_class.from_config(plan.config, **plan.options)
    if getattr(model, "main_input_name", "input_ids") != "input_ids":
        raise Refusal(
            f"{type(model).__name__} takes {model.main_input_name}, and this command runs text models. "
            "Use `vramscope run` with a program of yours."
        )
    keep_precision(model, plan.dtype)
    return model


def keep_precision(model: Any, dtype: torch.dtype) -> None:
    """Widen the modules that `from_pretrained` would load in float32."""
    names = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        names.update(getattr(model, "_keep_in_fp32_modules", None) or ())
    for path, parameter in model.named_parameters():
        if any(f".{name}." in f".{path}." for name in names):
            parameter.data = parameter.data.float()


def allocate(model: Any) -> None:
    """Allocate each tensor once, in the order of `Module.to`. `to_empty` would untie tied weights."""
    moved: dict[torch.Tensor, torch.Tensor] = {}

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if tensor not in moved:
            placed = torch.empty_like(tensor, device="cuda")
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            moved[tensor] = torch.nn.Parameter(placed, tensor.requires_grad) if is_parameter else placed
        return moved[tensor]

    def visit(module: torch.nn.Module) -> None:
        for child in module.children():
            visit(child)
        owned: Any
        for owned in (module._parameters, module._buffers):
            for name, tensor in owned.items():
                if tensor is not None and not tensor.is_cuda:
                    owned[name] = move(tensor)

    try:
        visit(model)
    finally:
        # It moves nothing now, but lets the agent see the model.
        model.to()


def describe(plan: Plan, model: Any) -> dict[str, Any]:
    """The runner crate's `Resolved`."""
    attention = str(model.config._attn_implementation)
    if not plan.job["attention"]:
        plan.assume("--attention", attention, "the default of transformers")
    return {
        "class": type(model).__name__,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "task": plan.task,
        "dtype": str(plan.dtype).removeprefix("torch."),
        "attention": attention,
        "positions": getattr(model.config.get_text_config(), "max_position_embeddings", None),
        "assumed": sorted(plan.assumed, key=lambda each: not each["name"].startswith("--")),
        "caveats": plan.caveats,
    }
