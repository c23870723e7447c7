"""NVIDIA's ModelOpt: FP8 and NVFP4, alone or mixed. vLLM and TensorRT-LLM run these, and transformers not."""

from __future__ import annotations

from typing import Any

import torch

from ...._agent.checkpoints.matrices import Matrix
from ...._agent.timing.packing import Arithmetic
from .base import Format, Parts, UnknownFormat, groups, unwritten

#: For each `quant_algo`, what its kernel multiplies in. With None, only the weights are quantized.
_ALGORITHMS: dict[str, Arithmetic | None] = {"FP8": "fp8", "NVFP4": "fp4", "W4A16_NVFP4": None}


class ModelOpt(Format):
    skip_setting = "ignore"

    def __init__(self, settings: dict[str, Any]) -> None:
        settings = settings.get("quantization", settings)
        super().__init__({**settings, "ignore": settings.get("ignore") or settings.get("exclude_modules")})
        #: A checkpoint of mixed precision names each layer that is quantized.
        self._layers: dict[str, dict[str, Any]] = settings.get("quantized_layers") or {}
        used = sorted({str(each.get("quant_algo")) for each in self._layers.values() or [settings]})
        if unknown := [each for each in used if each not in _ALGORITHMS]:
            raise UnknownFormat(f"ModelOpt's {unknown[0]}")
        self.name = f"ModelOpt {' and '.join(used)}"

    def _scheme(self, matrix: Matrix) -> dict[str, Any] | None:
        if not self._layers:
            return self.settings if super().covers(matrix) else None
        return next((self._layers[path] for path in matrix.paths if path in self._layers), None)

    def covers(self, matrix: Matrix) -> bool:
        return self._scheme(matrix) is not None

    def pack(self, matrix: Matrix) -> Parts:
        scheme, rows, columns = self._scheme(matrix) or {}, matrix.outputs, matrix.inputs
        inputs = {"input_scale": unwritten(torch.float32, 1)} if self.arithmetic(matrix) else {}
        if scheme["quant_algo"] == "FP8":
            weight = unwritten(torch.float8_e4m3fn, rows, columns)
            return {"weight": weight, "weight_scale": unwritten(torch.float32, 1), **inputs}
        blocks = groups(columns, self.count("group_size", 16, scheme))
        return {
            "weight": unwritten(torch.uint8, rows, groups(columns, 2)),
            "weight_scale": unwritten(torch.float8_e4m3fn, rows, blocks),
            "weight_scale_2": unwritten(torch.float32, 1),
            **inputs,
        }

    def arithmetic(self, matrix: Matrix) -> Arithmetic | None:
        return _ALGORITHMS.get((self._scheme(matrix) or {}).get("quant_algo", ""))

    def stand_in_reason(self, device: str, stacks: list[Matrix]) -> str | None:
        return "transformers cannot load this format. For what vLLM takes with it, use `vramscope serve`."
