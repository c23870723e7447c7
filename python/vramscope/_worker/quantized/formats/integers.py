"""AWQ and GPTQ: integers packed into 32 bits, with a scale and a zero for each group of inputs."""

from __future__ import annotations

import re
from typing import Any

import torch

from ...._agent import environment
from ...._agent.checkpoints.matrices import Matrix
from ...._protocol import variables
from .base import Format, Parts, groups, unwritten

#: Both calibrate on text, and so reach only the language model's numbered layers.
_IN_A_LAYER = re.compile(r"\.\d+\.")
_IN_A_TOWER = re.compile(r"vision|visual|audio|projector|connector|resampler|vpm")


class _Grouped(Format):
    multiplies_in = "float16"

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self._bits = self.count("bits", self.count("w_bit", 4))
        self._group = self.count("group_size", self.count("q_group_size", 128))
        self.name = f"{self._bits}-bit {type(self).__name__.upper()}"

    def covers(self, matrix: Matrix) -> bool:
        is_reached = _IN_A_LAYER.search(matrix.name) and not _IN_A_TOWER.search(matrix.path)
        return bool(is_reached) and super().covers(matrix)

    def stand_in_reason(self, device: str, stacks: list[Matrix]) -> str | None:
        if variables.is_dry_run() and not environment.missing(*self.packages):
            return "gptqmodel would download and compile them for the card, and a dry run does neither."
        no_stacks = "transformers cannot load stacked experts in this format." if stacks else None
        return super().stand_in_reason(device, stacks) or no_stacks


class Awq(_Grouped):
    packages = ("gptqmodel",)

    def covers(self, matrix: Matrix) -> bool:
        # AutoAWQ leaves a layer alone if a name is anywhere in its path.
        names = self.settings.get(self.skip_setting) or ()
        return not any(name in path for name in names for path in matrix.paths) and super().covers(matrix)

    def pack(self, matrix: Matrix) -> Parts:
        packed = unwritten(torch.int32, matrix.inputs, groups(matrix.outputs * self._bits, 32))
        return {"qweight": packed, **_scales(matrix, self._bits, self._group)}


class Gptq(_Grouped):
    packages = ("gptqmodel", "optimum")

    def covers(self, matrix: Matrix) -> bool:
        if matrix.path.endswith("lm_head"):
            return bool(self.settings.get("lm_head"))
        listed = [name for each in self.settings.get("modules_in_block_to_quantize") or () for name in each]
        is_listed = not listed or bool(matrix.experts) or matrix.path.endswith(tuple(listed))
        return is_listed and self._own_settings(matrix) is not None and super().covers(matrix)

    def pack(self, matrix: Matrix) -> Parts:
        own = self._own_settings(matrix) or {}
        bits, group = self.count("bits", self._bits, own), self.count("group_size", self._group, own)
        packed = unwritten(torch.int32, groups(matrix.inputs * bits, 32), matrix.outputs)
        return {
            "qweight": packed,
            "g_idx": unwritten(torch.int32, matrix.inputs),
            **_scales(matrix, bits, group),
        }

    def for_loading(self, left_alone: list[str] | None) -> dict[str, Any]:
        return self.settings

    def _own_settings(self, matrix: Matrix) -> dict[str, Any] | None:
        """A rule of GPTQModel changes the settings of the layers that it matches, or with `-:` skips them."""
        rules = self.settings.get("dynamic") or {}
        for rule in sorted(rules, key=lambda rule: not rule.startswith("-:")):
            if any(re.match(re.sub("^[-+]:", "", rule), path) for path in matrix.paths):
                return None if rule.startswith("-:") else dict(rules[rule])
        return {}


def _scales(matrix: Matrix, bits: int, group: int) -> Parts:
    count = groups(matrix.inputs, group)
    return {
        "qzeros": unwritten(torch.int32, count, groups(matrix.outputs * bits, 32)),
        "scales": unwritten(torch.float16, count, matrix.outputs),
    }
