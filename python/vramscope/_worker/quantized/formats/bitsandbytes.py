"""The 4-bit and 8-bit formats of bitsandbytes."""

from __future__ import annotations

import json
from typing import Any

import torch

from ...._agent.checkpoints.matrices import Matrix
from ...._protocol import variables
from .base import Format, Parts, groups, unwritten

_BLOCK, _NESTED_BLOCK = 64, 256


class _BitsAndBytes(Format):
    packages = ("bitsandbytes", "accelerate")
    skip_setting = "llm_int8_skip_modules"

    def covers(self, matrix: Matrix) -> bool:
        return super().covers(matrix) and not matrix.is_special

    def stand_in_reason(self, device: str, stacks: list[Matrix]) -> str | None:
        if stacks:
            return (
                "transformers 5 stacks the experts, and cannot load them in this format; transformers 4 can."
            )
        return super().stand_in_reason(device, stacks)


class NormalFloat4(_BitsAndBytes):
    """Also FP4, which is stored in the same way."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__({**settings, "load_in_4bit": True})
        self._kind = settings.get("bnb_4bit_quant_type") or "fp4"
        self.name = f"bitsandbytes {self._kind}"
        self._storage = getattr(torch, settings.get("bnb_4bit_quant_storage") or "uint8")

    def pack(self, matrix: Matrix) -> Parts:
        size = matrix.outputs * matrix.inputs
        blocks = groups(size, _BLOCK)
        state = {
            "quant_type": self._kind,
            "blocksize": _BLOCK,
            "dtype": str(matrix.dtype).removeprefix("torch."),
            "shape": (matrix.outputs, matrix.inputs),
        }
        parts = {
            "weight": unwritten(self._storage, groups(size, 2 * self._storage.itemsize), 1),
            "weight.absmax": unwritten(torch.float32, blocks),
            "weight.quant_map": unwritten(torch.float32, 16),
        }
        if self.settings.get("bnb_4bit_use_double_quant"):
            state |= {"nested_blocksize": _NESTED_BLOCK, "nested_dtype": "float32", "nested_offset": 0.0}
            parts["weight.absmax"] = unwritten(torch.uint8, blocks)
            parts["weight.nested_absmax"] = unwritten(torch.float32, groups(blocks, _NESTED_BLOCK))
            parts["weight.nested_quant_map"] = unwritten(torch.float32, 256)
        text = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
        return {**parts, f"weight.quant_state.bitsandbytes__{self._kind}": text}


class Int8(_BitsAndBytes):
    name = "bitsandbytes int8"
    multiplies_in = "int8"

    def __init__(self, settings: dict[str, Any]) -> None:
        # Which activations are outliers is not known on the virtual GPU, so there none is.
        no_outliers = {"llm_int8_threshold": 0.0} if variables.is_dry_run() else {}
        super().__init__({**settings, **no_outliers, "load_in_8bit": True})

    def pack(self, matrix: Matrix) -> Parts:
        return {
            "weight": unwritten(torch.int8, matrix.outputs, matrix.inputs),
            "SCB": unwritten(torch.float32, matrix.outputs),
            "weight_format": torch.zeros((), dtype=torch.uint8),
        }
