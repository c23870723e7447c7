"""A model's weights: leaves them out as it is built, and gives them memory and values on a device."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import transformers

from .._agent import environment
from . import Refusal, first_line

#: The device for a module or a tensor, by its path.
DeviceOf = Callable[[str], str]
ADVICE = "Give a Hub id or a folder with weights, or add --random-weights."


def cannot_load(name: str, error: OSError) -> Refusal:
    return Refusal(f"cannot load the weights of {name} ({first_line(error)}). {ADVICE}")


def dtype_option(dtype: torch.dtype) -> dict[str, Any]:
    """The keyword argument by which this version of transformers takes a dtype."""
    return {"dtype" if environment.release(transformers.__version__) >= (4, 56) else "torch_dtype": dtype}


def parameters_on_meta() -> AbstractContextManager[Any]:
    """Put new parameters on `meta`. Buffers stay on the host, since a real device needs true positions."""

    def to_meta(_module: object, _name: str, parameter: torch.nn.Parameter) -> Any:
        if parameter.is_meta:
            return parameter
        return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    return torch.nn.modules.module.register_module_parameter_registration_hook(to_meta)


def keep_precision(model: Any, dtype: torch.dtype) -> None:
    """Widen the modules that `from_pretrained` would load in float32."""
    names = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        names.update(getattr(model, "_keep_in_fp32_modules", None) or ())
    for path, parameter in model.named_parameters():
        if any(f".{name}." in f".{path}." for name in names):
            parameter.data = parameter.data.float()


def size(model: Any) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def put(model: Any, fill: bool, device_of: DeviceOf) -> None:
    """Move each tensor once, in the order of `Module.to`. `to_empty` would untie tied weights.

    A tensor on `meta` gets memory, and with `fill` also values that keep the arithmetic ordinary.
    """
    moved: dict[torch.Tensor, torch.Tensor] = {}

    def move(path: str, tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor).__module__.startswith("bitsandbytes"):
            return tensor.to(device_of(path))
        if tensor.is_meta:
            placed = torch.empty_like(tensor, device=device_of(path))
            if fill:
                _fill(placed)
        else:
            placed = tensor.detach().to(device_of(path))
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return torch.nn.Parameter(placed, tensor.requires_grad) if is_parameter else placed

    def visit(path: str, module: torch.nn.Module) -> None:
        for name, child in module.named_children():
            visit(f"{path}.{name}".lstrip("."), child)
        owned: Any
        for owned in (module._parameters, module._buffers):
            for name, tensor in owned.items():
                if tensor is None:
                    continue
                if tensor not in moved:
                    placed = move(f"{path}.{name}".lstrip("."), tensor)
                    # A module that is shared is visited again, and then holds the placed tensor.
                    moved[tensor] = moved[placed] = placed
                owned[name] = moved[tensor]

    visit("", model)


def _fill(tensor: torch.Tensor) -> None:
    if tensor.dim() > 1 and tensor.is_floating_point():
        tensor.normal_(std=0.02)
    else:
        tensor.fill_(1)


def fill_loaded(model: Any) -> None:
    """Replace the zeros of a sparse file, on which a card would draw less power and so run faster."""
    for parameter in model.parameters():
        if type(parameter) is torch.nn.Parameter and parameter.dtype in (torch.float32, model.dtype):
            _fill(parameter.data)
        elif state := getattr(parameter, "quant_state", None):
            parameter.data.view(torch.uint8).random_()
            (state.state2 if state.nested else state).absmax.fill_(0.05)
        elif getattr(parameter, "SCB", None) is not None:
            parameter.data.random_(-127, 128)
            parameter.SCB.fill_(0.05)
