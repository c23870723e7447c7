"""compressed-tensors, which llm-compressor writes: integers, FP8, NVFP4 and MXFP4, alone or mixed."""

from __future__ import annotations

import re
from typing import Any

import torch

from ...._agent.checkpoints.matrices import Matrix
from ...._agent.timing.packing import Arithmetic
from .base import Format, Parts, UnknownFormat, groups, unwritten


class Compressed(Format):
    packages = ("compressed_tensors",)
    skip_setting = "ignore"

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings.get("quantization_config", settings))
        sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
        schemes = (self.settings.get("config_groups") or {}).values()
        self._schemes = [each for each in schemes if each.get("weights") and self._storage(each) != "dense"]
        for storage in map(self._storage, self._schemes):
            if not storage.endswith("-quantized"):
                raise UnknownFormat(f"compressed-tensors, in its {storage} form")
        if sparsity != "dense":
            raise UnknownFormat(f"compressed-tensors, in its {sparsity} form")
        kinds = {self._kind(each["weights"]) for each in self._schemes}
        self.name = " ".join(["compressed-tensors", " and ".join(sorted(kinds))]).strip()

    def _storage(self, scheme: dict[str, Any]) -> str:
        return str(scheme.get("format") or self.settings.get("format") or "dense")

    def _kind(self, weights: dict[str, Any]) -> str:
        bits = self.count("num_bits", 8, weights)
        if weights.get("type") != "float":
            return f"int{bits}"
        return {16: "NVFP", 32: "MXFP"}.get(weights.get("group_size") or 0, "FP") + str(bits)

    def _scheme(self, matrix: Matrix) -> dict[str, Any] | None:
        """A scheme that names the layer comes before one for all linear layers."""
        named = (each for each in self._schemes if _matches(each["targets"], matrix))
        general = (each for each in self._schemes if "Linear" in each["targets"] and not matrix.is_kept_whole)
        return next(named, None) or next(general, None)

    def covers(self, matrix: Matrix) -> bool:
        ignored = self.settings.get("ignore") or []
        is_ignored = _matches(ignored, matrix) or (not matrix.is_kept_whole and not super().covers(matrix))
        return not is_ignored and self._scheme(matrix) is not None

    def pack(self, matrix: Matrix) -> Parts:
        scheme, rows, columns = self._scheme(matrix), matrix.outputs, matrix.inputs
        assert scheme is not None
        weights = scheme["weights"]
        kind, bits, scales = (
            self._kind(weights),
            self.count("num_bits", 8, weights),
            self._scales(weights, matrix),
        )
        if kind == "NVFP4":
            return {
                "weight_packed": unwritten(torch.uint8, rows, groups(columns, 2)),
                "weight_scale": unwritten(torch.float8_e4m3fn, *scales),
                "weight_global_scale": unwritten(torch.float32, 1),
            }
        parts = {"weight_scale": unwritten(torch.uint8 if kind.startswith("MX") else matrix.dtype, *scales)}
        if weights.get("type") == "float" and bits == 8:
            return {**parts, "weight": unwritten(torch.float8_e4m3fn, rows, columns)}
        if weights.get("type") == "float":
            return {**parts, "weight_packed": unwritten(torch.uint8, rows, groups(columns * bits, 8))}
        has_zeros = weights.get("symmetric") is False
        if self._storage(scheme) != "pack-quantized":
            zeros = {"weight_zero_point": unwritten(torch.int8, *scales)} if has_zeros else {}
            return {**parts, **zeros, "weight": unwritten(torch.int8, rows, columns)}
        if has_zeros:
            parts["weight_zero_point"] = unwritten(torch.int32, groups(scales[0] * bits, 32), *scales[1:])
        packed = unwritten(torch.int32, rows, groups(columns * bits, 32))
        return {**parts, "weight_packed": packed, "weight_shape": torch.tensor([rows, columns])}

    def arithmetic(self, matrix: Matrix) -> Arithmetic | None:
        inputs = (self._scheme(matrix) or {}).get("input_activations") or {}
        bits = self.count("num_bits", 8, inputs)
        if not inputs or bits > 8:
            return None
        return "int8" if inputs.get("type") != "float" else "fp4" if bits == 4 else "fp8"

    def _scales(self, weights: dict[str, Any], matrix: Matrix) -> tuple[int, ...]:
        if block := weights.get("block_structure"):
            return groups(matrix.outputs, block[0]), groups(matrix.inputs, block[1])
        if weights.get("strategy") in ("tensor", None) and not weights.get("group_size"):
            return (1,)
        return matrix.outputs, groups(matrix.inputs, self.count("group_size", -1, weights))

    def stand_in_reason(self, device: str, stacks: list[Matrix]) -> str | None:
        if any(stack.is_transposed for stack in stacks):
            return "transformers rebuilds these experts for the format, which is not followed here."
        return super().stand_in_reason(device, stacks)

    def unpacking_reason(self, device: str) -> str | None:
        return "that is its default for the format, which vLLM keeps packed"

    def unpacking_risk(self) -> str | None:
        return "vLLM keeps compressed-tensors weights packed, but transformers unpacks them to run"

    def for_loading(self, left_alone: list[str] | None) -> dict[str, Any]:
        # Older checkpoints say "frozen" of weights that are packed.
        status = {"quantization_status": "compressed"} if self._schemes else {}
        return {**super().for_loading(left_alone), **status, "quant_method": "compressed-tensors"}


def _matches(patterns: list[str], matrix: Matrix) -> bool:
    return any(
        re.match(each[3:], path) if each.startswith("re:") else each == path
        for each in patterns
        for path in matrix.paths
    )
