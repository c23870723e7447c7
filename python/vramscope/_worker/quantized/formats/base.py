"""The interface of a quantized format."""

from __future__ import annotations

import copy
import re
from abc import ABC, abstractmethod
from functools import cached_property
from textwrap import shorten
from typing import Any

import torch
from transformers.quantizers.auto import AutoQuantizationConfig

from ...._agent import environment
from ...._agent.checkpoints.matrices import Matrix
from ...._agent.timing.packing import Arithmetic

#: The tensors that store one matrix, by their names in its module. Those on `meta` may hold anything.
Parts = dict[str, torch.Tensor]


class UnknownFormat(Exception):
    """The checkpoint's size cannot be worked out. The message says what it is quantized with."""


class Format(ABC):
    #: As a report shows it.
    name: str
    #: What transformers needs in order to run it.
    packages: tuple[str, ...] = ()
    #: The setting that lists the modules to leave alone.
    skip_setting = "modules_to_not_convert"
    #: What its kernel multiplies in, on a card that can. With None, that is the model's dtype.
    multiplies_in: Arithmetic | None = None

    def __init__(self, settings: dict[str, Any]) -> None:
        #: The config's `quantization_config`.
        self.settings = settings

    @abstractmethod
    def pack(self, matrix: Matrix) -> Parts:
        """How the matrix is stored; or each one, if it is a stack."""

    def arithmetic(self, matrix: Matrix) -> Arithmetic | None:
        """For a format in which `multiplies_in` differs between layers."""
        return self.multiplies_in

    def covers(self, matrix: Matrix) -> bool:
        return not matrix.is_kept_whole and not any(
            self._skipped.search(_dotted(each)) for each in matrix.paths
        )

    def stand_in_reason(self, device: str, stacks: list[Matrix]) -> str | None:
        """Why transformers cannot run it here, with the fix. `stacks` are the experts that it packs."""
        if absent := environment.missing(*self.packages):
            return f"transformers needs `pip install {' '.join(absent).replace('_', '-')}` for it."
        try:
            AutoQuantizationConfig.from_dict(copy.deepcopy(self.for_loading([])))
        except Exception as error:
            return f"The installed {self.packages[0]} cannot read the config: {shorten(str(error), 120)}"
        return None

    def unpacking_reason(self, device: str) -> str | None:
        """Why transformers would unpack all the weights, though it has the packages."""
        return None

    def unpacking_risk(self) -> str | None:
        """When the user's code would unpack all the weights, though a stand-in keeps them packed."""
        return None

    def hand_over(self, matrix: Matrix, device: str) -> Parts | None:
        """What transformers is given for a packed matrix, or a stack as one; with None, it is given whole."""
        return None if matrix.experts else self.pack(matrix)

    def for_loading(self, left_alone: list[str] | None) -> dict[str, Any]:
        """The settings with which transformers converts all layers but these; with None, its own choice."""
        return {**self.settings, self.skip_setting: left_alone}

    def count(self, setting: str, default: int, within: dict[str, Any] | None = None) -> int:
        value = (self.settings if within is None else within).get(setting)
        if value is not None and (type(value) is not int or value == 0 or value < -1):
            raise ValueError(f'"{setting}" is {value!r}')
        return value or default

    @cached_property
    def _skipped(self) -> re.Pattern[str]:
        """Matches the modules to leave alone. Tools differ, but all mean a run of whole parts of a path."""
        names = (re.escape(_dotted(name)) for name in self.settings.get(self.skip_setting) or ())
        return re.compile("|".join(name.replace(r"\*", ".*") for name in names) or "(?!)")


def _dotted(path: str) -> str:
    """A path between dots, with no `model` or `vision_model`, which releases put in different places."""
    parts = [
        part for part in path.removesuffix(".weight").split(".") if part not in ("", "model", "vision_model")
    ]
    return f".{'.'.join(parts) or path}."


def unwritten(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """A tensor whose values do not matter, and are left out of the sparse file."""
    return torch.empty(shape, dtype=dtype, device="meta")


def groups(size: int, group: int) -> int:
    """How many groups cover `size`. A group of -1 is all of it."""
    return 1 if group < 0 else -(-size // group)


def capability(device: str) -> tuple[int, int]:
    return (0, 0) if device == "cpu" else torch.cuda.get_device_capability(device)
