"""Finds a model's matrices, and works out the names and shapes that a checkpoint gives its tensors."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Matrix:
    """The weight of a linear layer, or those of one layer's experts in a stack."""

    #: Of the module, and of the parameter in it.
    path: str
    attribute: str
    outputs: int
    inputs: int
    dtype: torch.dtype
    #: How many are stacked; None for a linear layer.
    experts: int | None = None
    #: Whether its parameter has a row for each input, and not for each output.
    is_transposed: bool = False
    #: Whether the module is a subclass of `Linear`, which most of transformers' quantizers pass over.
    is_special: bool = False
    #: Whether it is the head, or a layer that the model keeps in float32. Quantizers leave these by default.
    is_kept_whole: bool = False
    #: The module's path in a checkpoint, if transformers renames it as it loads.
    saved_path: str | None = None

    @property
    def paths(self) -> set[str]:
        """What a config may call its module. That depends on the release of transformers that saved it."""
        bare = {path.removeprefix("model.") for path in (self.path, self.saved_path or self.path)}
        if self.experts:
            # A checkpoint has a layer for each expert, so a stack also goes by the name of its first.
            bare |= {f"{path}.0.{self.attribute.replace('gate_up', 'up')}" for path in bare}
        bare |= {path.replace("vision_tower.", "vision_tower.vision_model.") for path in bare}
        return bare | {f"model.{path}" for path in bare}

    @property
    def name(self) -> str:
        return f"{self.path}.{self.attribute}"

    @property
    def shape(self) -> tuple[int, ...]:
        sides = (self.inputs, self.outputs) if self.is_transposed else (self.outputs, self.inputs)
        return (self.experts, *sides) if self.experts else sides

    @property
    def size(self) -> int:
        return math.prod(self.shape)


#: Gives the tensors that store a matrix, or None if it is not packed. If a stack's experts are saved apart,
#: it is given those too.
Pack = Callable[[Matrix, Tensors], Tensors | None]


def find(model: Any) -> Iterator[Matrix]:
    head = getattr(model, "get_output_embeddings", lambda: None)() or getattr(model, "classifier", None)
    kept = getattr(model, "_keep_in_fp32_modules", None) or ()
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            yield replace(
                _describe(path, "weight", module.weight, isinstance(module, Conv1D)),
                is_special=type(module) not in (torch.nn.Linear, Conv1D),
                is_kept_whole=module is head or any(f".{name}." in f".{path}." for name in kept),
            )
        elif "experts" in path:
            # These two multiply from the other side, and older releases of transformers do not say so.
            is_known_to_be = type(module).__name__.startswith(("GptOss", "Llama4"))
            for attribute, stack in module.named_parameters(recurse=False):
                if stack.dim() == 3:
                    yield _describe(path, attribute, stack, getattr(module, "is_transposed", is_known_to_be))


def saved_tensors(model: Any, packed: Pack = lambda _matrix, _apart: None) -> Tensors:
    """The tensors of a model's checkpoint, on `meta`. A tied weight is under its first name alone.

    A checkpoint has a matrix for each expert, and transformers needs room to stack them. The last layer
    shows that room, so the others come stacked: DeepSeek-V3 has 90,000 tensors, which take a minute.
    """
    state = model.state_dict(keep_vars=True).items()
    first = {id(tensor): name for name, tensor in reversed(state)}
    tensors = {name: tensor.detach().to("meta") for name, tensor in state if first[id(tensor)] == name}
    found = list(find(model))
    last = next((matrix.path for matrix in reversed(found) if matrix.experts), None)
    for matrix in found:
        apart = _apart(model, matrix.name, tensors[matrix.name]) if matrix.path == last else {}
        if replacement := packed(matrix, apart) or apart:
            tensors.pop(matrix.name, None)
            tensors.update(replacement)
    return tensors


def _apart(model: Any, name: str, stack: torch.Tensor) -> Tensors:
    """A matrix for each expert of a stack, or nothing if a checkpoint has them stacked too."""
    each = _as_saved(model, {name: stack})
    return each if all(weight.dim() == 2 for weight in each.values()) else {}


def _as_saved(model: Any, weights: Tensors) -> Tensors:
    """Weights with the names and shapes that a checkpoint has, which transformers 5 changes as it loads."""
    converting = sys.modules.get("transformers.core_model_loading")
    return dict(converting.revert_weight_conversion(model, weights)) if converting else weights


def were_experts_linear(model: Any) -> bool:
    """Whether checkpoints have a linear layer for each expert. Llama 4's do once they are quantized."""
    stack = next((each for each in find(model) if each.experts), None)
    if stack is None or type(model).__name__.startswith("Llama4"):
        return True
    return bool(_apart(model, stack.name, model.get_parameter(stack.name)))


def with_saved_paths(model: Any, found: list[Matrix]) -> list[Matrix]:
    """Fill in each `saved_path`. Only a model of several parts, such as a tower and a decoder, needs it."""
    if not getattr(getattr(model, "config", None), "sub_configs", None):
        return found
    weights = {each.name: model.get_parameter(each.name).detach() for each in found if not each.experts}
    saved = _as_saved(model, weights).items()
    paths = {id(weight): name.removesuffix(".weight") for name, weight in saved}
    return [replace(each, saved_path=paths.get(id(weights.get(each.name)))) for each in found]


def _describe(path: str, attribute: str, weight: torch.Tensor, is_transposed: bool) -> Matrix:
    outputs, inputs = weight.shape[-2:][:: -1 if is_transposed else 1]
    experts = len(weight) if weight.dim() == 3 else None
    return Matrix(path, attribute, outputs, inputs, weight.dtype, experts, is_transposed)
