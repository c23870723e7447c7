"""Stands in for a format's kernels on the virtual GPU. Weights and time count, and scratch does not."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from ..._agent.adapters.transformers import PACKED_EXPERTS
from ..._agent.timing import packing
from .formats.floats import fp8_integration
from .layout import Layout


def pack(model: Any, layout: Layout) -> None:
    """Replace each packed matrix of a model on `meta` with its parts."""
    for matrix, parts in layout.packed.items():
        module = model.get_submodule(matrix.path)
        delattr(module, matrix.attribute)
        for index, part in enumerate(parts.values()):
            held = torch.empty((matrix.experts or 1) * part.nbytes, dtype=torch.uint8, device="meta")
            module.register_parameter(_part(matrix.attribute, index), torch.nn.Parameter(held, False))
        # As a buffer it keeps the matrix's dtype when the parameters are widened for training.
        if (bias := module._parameters.pop("bias", None)) is not None:
            module.register_buffer("bias", bias.detach())
        elif not matrix.experts:
            module.bias = None


def add_phantoms(model: Any, layout: Layout) -> None:
    """Give the placed model's code the matrices that it expects.

    Each claims its whole size at the address of its first part, and so takes no memory. That is harmless only
    because no kernel of the virtual GPU reads it. The clock is told how it is really stored.
    """
    for matrix in layout.packed:
        module = model.get_submodule(matrix.path)
        held = getattr(module, _part(matrix.attribute, 0))
        size = matrix.size * matrix.dtype.itemsize
        storage = torch._C._construct_storage_from_data_pointer(held.data_ptr(), held.device, size)
        unpacked = held.new_empty(0, dtype=matrix.dtype).set_(storage).view(matrix.shape)
        setattr(module, matrix.attribute, unpacked)
        packing.declare(unpacked, layout.packing_of(matrix))
        if matrix.experts:
            PACKED_EXPERTS.install()
        else:
            module.forward = partial(_computing_in, matrix.dtype, module.forward)
    # The other ways gather the chosen experts' weights, which a format's own kernel reads in place.
    if getattr(model.config, "_experts_implementation", None) in ("auto", "batched_mm"):
        model.set_experts_implementation("grouped_mm")


def _computing_in(dtype: torch.dtype, forward: Callable[..., Any], inputs: torch.Tensor) -> Any:
    """A quantized layer takes any float, and gives the same back. Autocast cannot convert its weights."""
    with torch.autocast("cuda", enabled=False):
        return forward(inputs.to(dtype)).to(inputs.dtype)


def _part(attribute: str, index: int) -> str:
    return f"{attribute}_part{index}"


def replace_fp8_kernels() -> None:
    """transformers' own FP8 layers then run, with kernels that only allocate results and take time."""
    from ..._agent.stubs.fp8 import multiply

    integration = fp8_integration()
    integration._FINEGRAINED_FP8 = SimpleNamespace(
        matmul=multiply, batched_matmul=multiply, grouped_matmul=multiply
    )
    integration.is_deepgemm_loadable = lambda: False
