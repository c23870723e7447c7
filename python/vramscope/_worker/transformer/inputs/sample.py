"""One image or clip in the form that a model takes, from which a batch of any size is made."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ...subject import Inputs

#: Integers that are made on the host have known values on the virtual GPU, but take RAM.
MAX_HOST_ELEMENTS = 1 << 23


def floats(*shape: int) -> torch.Tensor:
    """Pixels or sound, of which only the shape matters."""
    return torch.empty(shape, device="meta")


@dataclass
class Sample:
    #: Its arguments, as for a batch of one. Those on `meta` are random floats, or masks that hide nothing.
    arguments: Inputs
    #: The tokens that stand for it in the text.
    prompt: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, outputs: Mapping[str, Any], accepted: Container[str]) -> Sample:
        """What a model takes of a processor's `outputs`, less the values that decide nothing."""
        arguments = {}
        for name, tensor in outputs.items():
            if name not in accepted or not isinstance(tensor, torch.Tensor):
                continue
            if name.endswith("mask"):
                arguments[name] = tensor.to("meta") if tensor.all() else tensor
            else:
                is_signal = tensor.is_floating_point() or "pixel_values" in name
                arguments[name] = floats(*tensor.shape) if is_signal else tensor
        return cls(arguments)

    def batch(self, size: int, dtype: torch.dtype, device: str) -> Inputs:
        def repeated(name: str, one: torch.Tensor) -> torch.Tensor:
            shape, repeats = (size * len(one), *one.shape[1:]), (size, *[1] * (one.dim() - 1))
            if one.is_meta and name.endswith("mask"):
                return torch.ones(shape, dtype=one.dtype, device=device)
            if one.is_meta:
                return torch.rand(shape, dtype=dtype, device=device)
            if size * one.numel() <= MAX_HOST_ELEMENTS:
                return one.repeat(repeats).to(device)
            return one.to(device).repeat(repeats)

        return {
            name: repeated(name, value) if isinstance(value, torch.Tensor) else value
            for name, value in self.arguments.items()
        }
