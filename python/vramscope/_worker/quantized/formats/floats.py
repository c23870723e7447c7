"""FP8 and MXFP4. transformers runs both with kernels from the Hub, or unpacks them for an older card."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from ...._agent import environment
from ...._agent.checkpoints.matrices import Matrix
from ...._protocol import variables
from .base import Format, Parts, capability, groups, unwritten

_FROM_THE_HUB = "transformers fetches them from the Hub through the package `kernels`, and this does not."


def fp8_integration() -> Any:
    return importlib.import_module("transformers.integrations.finegrained_fp8")


class Fp8(Format):
    """With a scale for each block, as in DeepSeek-V3, or for each matrix."""

    name = "FP8"
    multiplies_in = "fp8"
    packages = ("kernels",)

    def __init__(self, settings: dict[str, Any]) -> None:
        # Tools that write for vLLM call the list by another name.
        skipped = [*(settings.get(self.skip_setting) or ()), *(settings.get("ignored_layers") or ())]
        super().__init__({"weight_block_size": None, **settings, self.skip_setting: skipped})
        #: As in DeepSeek-V4.
        self._has_fp4_experts = settings.get("expert_dtype") == "fp4"

    def covers(self, matrix: Matrix) -> bool:
        is_plain_linear = not matrix.is_special and not matrix.is_transposed
        return super().covers(matrix) and (is_plain_linear or bool(matrix.experts))

    def pack(self, matrix: Matrix) -> Parts:
        if matrix.experts and self._has_fp4_experts:
            return {
                "weight": unwritten(torch.int8, matrix.outputs, groups(matrix.inputs, 2)),
                "weight_scale_inv": unwritten(torch.uint8, matrix.outputs, groups(matrix.inputs, 32)),
            }
        block = self.settings["weight_block_size"]
        blocks = (groups(matrix.outputs, block[0]), groups(matrix.inputs, block[1])) if block else ()
        parts = {
            "weight": unwritten(torch.float8_e4m3fn, matrix.outputs, matrix.inputs),
            "weight_scale_inv": unwritten(torch.float32, *blocks),
        }
        is_static = self.settings.get("activation_scheme") == "static"
        return parts | ({"activation_scale": unwritten(torch.float32)} if is_static else {})

    def unpacking_reason(self, device: str) -> str | None:
        if self.settings.get("dequantize") or capability(device) < (8, 9):
            return "FP8 needs compute capability 8.9, as an RTX 4090 or an H100 has"
        return None

    def stand_in_reason(self, device: str, stacks: list[Matrix]) -> str | None:
        if self.unpacking_reason(device):
            return None
        is_plain = not stacks or (self.settings["weight_block_size"] and not self._has_fp4_experts)
        can_replace_kernels = variables.is_dry_run() and hasattr(fp8_integration(), "_FINEGRAINED_FP8")
        return None if is_plain and can_replace_kernels else _FROM_THE_HUB

    def hand_over(self, matrix: Matrix, device: str) -> Parts | None:
        if self.unpacking_reason(device):
            # transformers fails on a matrix whose last block is short, which any unpacking makes as large.
            rows, columns = self.settings["weight_block_size"] or (1, 1)
            is_ragged = matrix.outputs % rows or matrix.inputs % columns
            return None if is_ragged else super().hand_over(matrix, device)
        if not matrix.experts:
            return self.pack(matrix)
        names = {"weight": "", "weight_scale_inv": "_scale_inv", "activation_scale": "_activation_scale"}
        parts = self.pack(matrix).items()
        return {matrix.attribute + names[name]: _stack(part, matrix) for name, part in parts}


class RowFp8(Format):
    """FBGEMM's, with a scale for each row, as in Llama 3.1 405B."""

    name = "FP8"
    multiplies_in = "fp8"
    packages = ("fbgemm_gpu",)

    def pack(self, matrix: Matrix) -> Parts:
        return {
            "weight": unwritten(torch.float8_e4m3fn, matrix.outputs, matrix.inputs),
            "weight_scale": unwritten(torch.float32, matrix.outputs, 1),
        }

    def stand_in_reason(self, device: str, stacks: list[Matrix]) -> str | None:
        return "transformers needs `pip install fbgemm-gpu-genai` for it, and an H100 or later."


class Mxfp4(Format):
    """The experts of gpt-oss: two values to a byte, and a byte of scale for each block of 32."""

    name = "MXFP4"
    packages = ("kernels",)

    def covers(self, matrix: Matrix) -> bool:
        return bool(matrix.experts) and super().covers(matrix)

    def pack(self, matrix: Matrix) -> Parts:
        blocks = groups(matrix.inputs, 32)
        return {
            "blocks": unwritten(torch.uint8, matrix.outputs, blocks, 16),
            "scales": unwritten(torch.uint8, matrix.outputs, blocks),
        }

    def unpacking_reason(self, device: str) -> str | None:
        if self.settings.get("dequantize"):
            return "MXFP4 cannot be trained through"
        return "MXFP4 needs compute capability 7.5, as a T4 has" if capability(device) < (7, 5) else None

    def stand_in_reason(self, device: str, stacks: list[Matrix]) -> str | None:
        return None if self.unpacking_reason(device) else _FROM_THE_HUB

    def unpacking_risk(self) -> str | None:
        if environment.missing(*self.packages):
            return "Run `pip install kernels`: without it, transformers unpacks the MXFP4 weights"
        return None

    def hand_over(self, matrix: Matrix, device: str) -> Parts | None:
        parts = self.pack(matrix).items()
        return {f"{matrix.attribute}_{name}": _stack(part, matrix) for name, part in parts}

    def for_loading(self, left_alone: list[str] | None) -> dict[str, Any]:
        return {**self.settings, "dequantize": True}


def _stack(part: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    return unwritten(part.dtype, matrix.experts or 1, *part.shape)
