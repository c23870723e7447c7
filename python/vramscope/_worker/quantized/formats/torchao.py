"""torchao's formats of 4 and 8 bits."""

from __future__ import annotations

import re
from typing import Any

import torch

from ...._agent.checkpoints.matrices import Matrix
from .base import Format, Parts, UnknownFormat, groups, unwritten


class TorchAo(Format):
    packages = ("torchao",)

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        kind, self._options = settings["quant_type"], settings.get("quant_type_kwargs") or {}
        if not isinstance(kind, str):
            recipe = kind["default"]
            by_module = recipe["_data"].get("fqn_to_config") or recipe["_data"].get("module_fqn_to_config")
            if by_module and set(by_module) == {"_default"}:
                recipe = by_module["_default"]
            kind, self._options = recipe["_type"], recipe["_data"]
        found = re.search(r"(int4|int8|float8)_?weight", kind.lower())
        # With 8-bit integers as activations, a weight of 4 bits is laid out in one of several ways.
        if not found or (found[1] == "int4" and kind.lower().startswith("int8")):
            raise UnknownFormat(f"torchao's {kind}")
        self._type = found[1]
        if inputs := re.match(r"(int8|float8)_?(dynamic|static)_?activation", kind.lower()):
            self.multiplies_in = "int8" if inputs[1] == "int8" else "fp8"
        self.name = f"torchao {self._type}"

    def covers(self, matrix: Matrix) -> bool:
        return not matrix.experts and super().covers(matrix)

    def pack(self, matrix: Matrix) -> Parts:
        rows, columns = matrix.outputs, matrix.inputs
        if self._type == "int4":
            count = groups(columns, self.count("group_size", 128, self._options))
            return {
                "qdata": unwritten(torch.uint8, rows, groups(columns, 2)),
                "scale": unwritten(matrix.dtype, 2, count, rows),
            }
        count = groups(columns, self.count("group_size", -1, self._options))
        return {"qdata": unwritten(torch.int8, rows, columns), "scale": unwritten(torch.float32, rows, count)}
