"""The tensors of a checkpoint, worked out from its config."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..._agent.checkpoints import matrices
from ..._agent.checkpoints.matrices import Matrix
from ..._agent.timing.packing import Packing
from .formats.base import Format, Parts


class Layout:
    """How a format stores a model that is on `meta`, and not quantized."""

    def __init__(self, model: Any, stored_as: Format, has_packed_stacks: bool = True) -> None:
        self._model, self._format = model, stored_as
        self._matrices = matrices.with_saved_paths(model, list(matrices.find(model)))
        self._whole_bytes: int = sum(each.nbytes for each in model.parameters())
        self.packed: dict[Matrix, Parts] = {
            matrix: stored_as.pack(matrix)
            for matrix in self._matrices
            if stored_as.covers(matrix) and (has_packed_stacks or not matrix.experts)
        }

    @property
    def stacks(self) -> list[Matrix]:
        return [matrix for matrix in self._matrices if matrix.experts]

    @property
    def left_alone(self) -> list[str]:
        return sorted({matrix.path for matrix in self._matrices if matrix not in self.packed})

    @property
    def packed_bytes(self) -> int:
        return sum(map(self.bytes_of, self.packed))

    @property
    def total_bytes(self) -> int:
        return self._whole_bytes - self.unpacked_bytes + self.packed_bytes

    def bytes_of(self, matrix: Matrix) -> int:
        if matrix not in self.packed:
            return matrix.size * matrix.dtype.itemsize
        return (matrix.experts or 1) * sum(part.nbytes for part in self.packed[matrix].values())

    def packing_of(self, matrix: Matrix) -> Packing:
        bits = 8 * self.bytes_of(matrix) / matrix.size
        return Packing(bits, self._format.arithmetic(matrix), matrix.is_transposed)

    @property
    def unpacked_bytes(self) -> int:
        """The size that the packed matrices would have in the model's dtype."""
        return sum(matrix.size * matrix.dtype.itemsize for matrix in self.packed)

    def tensors(self, device: str) -> Parts:
        """The checkpoint to give transformers."""
        by_name = {matrix.name: matrix for matrix in self.packed}

        def packed(found: Matrix, experts: Parts) -> Parts | None:
            if (matrix := by_name.get(found.name)) is None:
                return None
            if not experts:
                return _within(matrix.path, self._format.hand_over(matrix, device) or {})
            tensors: Parts = {}
            for name, weight in experts.items():
                one = dataclasses.replace(matrix, outputs=weight.shape[0], inputs=weight.shape[1])
                tensors |= _within(name.removesuffix(".weight"), self._format.pack(one))
            return tensors

        return matrices.saved_tensors(self._model, packed)


def _within(path: str, parts: Parts) -> Parts:
    return {f"{path}.{name}": part for name, part in parts.items()}
