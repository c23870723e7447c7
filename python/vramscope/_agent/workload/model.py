"""Builds a model, and puts it on the device as `from_pretrained(...).to("cuda")` would."""

from __future__ import annotations

import os
from typing import Any

import torch

from . import Refusal
from .plan import Plan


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
        model = plan.auto_class.from_pretrained(plan.source.home, config=plan.config, **plan.options)
    except OSError as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise Refusal(f"cannot load the weights of {plan.source.name} ({reason}). {advice}") from None
    return _text_only(model)


def _from_config(plan: Plan) -> Any:
    model = _text_only(plan.auto_class.from_config(plan.config, **plan.options))
    _keep_precision(model, plan.dtype)
    return model


def _text_only(model: Any) -> Any:
    if getattr(model, "main_input_name", "input_ids") != "input_ids":
        raise Refusal(
            f"{type(model).__name__} takes {model.main_input_name}, and this command runs text models. "
            "Use `vramscope run` with a program of yours."
        )
    return model


def _keep_precision(model: Any, dtype: torch.dtype) -> None:
    """Widen the modules that `from_pretrained` would load in float32."""
    names = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        names.update(getattr(model, "_keep_in_fp32_modules", None) or ())
    for path, parameter in model.named_parameters():
        if any(f".{name}." in f".{path}." for name in names):
            parameter.data = parameter.data.float()


def place(model: Any, device: str, fill: bool = False) -> None:
    """Move each tensor once, in the order of `Module.to`. `to_empty` would untie tied weights.

    A tensor on `meta` gets memory, and with `fill` also values that keep the arithmetic ordinary.
    """
    moved: dict[torch.Tensor, torch.Tensor] = {}

    def move(tensor: torch.Tensor) -> torch.Tensor:
        placed = torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.detach().to(device)
        if fill and tensor.is_meta:
            placed.normal_(std=0.02) if placed.dim() > 1 and placed.is_floating_point() else placed.fill_(1)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return torch.nn.Parameter(placed, tensor.requires_grad) if is_parameter else placed

    def visit(module: torch.nn.Module) -> None:
        for child in module.children():
            visit(child)
        owned: Any
        for owned in (module._parameters, module._buffers):
            for name, tensor in owned.items():
                if tensor is not None:
                    if tensor not in moved:
                        moved[tensor] = move(tensor)
                        # A module that is shared is visited again, and then holds the moved tensor.
                        moved[moved[tensor]] = moved[tensor]
                    owned[name] = moved[tensor]

    try:
        visit(model)
    finally:
        # It moves nothing now, but lets the agent see the model.
        model.to()


def size(model: Any) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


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
