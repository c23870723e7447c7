"""Stands in for DeepSpeed's compiled optimizers, which would need nvcc and minutes to build.

Their state is made in Python. In `csrc`, only LAMB's kernel allocates anything of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from ..._protocol import facts
from ..._protocol.work import Traffic
from .. import environment, probe
from ..hooks import Call
from ..operators import tensors
from . import Launch, stub

_LAMB_PARTIAL_SUMS = 512


def _update(*state: object, gradients: object) -> Launch:
    """One kernel, which reads all the tensors and writes all but the gradients."""
    written = [each for each in tensors(state) if each.is_cuda]
    size = 2 * sum(each.nbytes for each in written) + sum(each.nbytes for each in tensors(gradients))
    return Launch("DeepSpeed's optimizer", Traffic("lists", size, 0), writes=written)


@stub
def _update_lists(_chunk_size: int, _overflow: torch.Tensor, lists: list[Any], *_: object) -> Launch:
    return _update(lists[1:], gradients=lists[0])


@stub
def _lamb(weights: torch.Tensor, *others: object) -> Launch:
    """The others are a copy of the weights, two moments and the gradients. It reads some of them twice."""
    dtype = torch.float32 if weights.dtype == torch.float16 else weights.dtype
    sizes = (_LAMB_PARTIAL_SUMS, _LAMB_PARTIAL_SUMS, 1)
    *_norms, coefficient = [weights.new_empty(size, dtype=dtype) for size in sizes]
    return replace(
        _update(weights, *others[:3], gradients=others[3]), result=coefficient, is_lower_bound=True
    )


def _can_write_bfloat16() -> bool:
    probe.report(facts.cpu_adam_in_float32())
    return False


def _on_host(name: str, *others: str) -> dict[str, Callable[..., Any]]:
    """These launch nothing, and the clock leaves out work on the CPU."""
    return dict.fromkeys((f"create_{name}", f"destroy_{name}", f"{name}_update", *others), lambda *_: None)


_OPERATORS: dict[str, dict[str, Callable[..., Any]]] = {
    "fused_adam": {"multi_tensor_adam": _update_lists},
    "fused_lion": {"multi_tensor_lion": _update_lists},
    "fused_lamb": {"lamb": _lamb},
    "cpu_adagrad": _on_host("adagrad"),
    "cpu_lion": _on_host("lion"),
    "cpu_adam": {
        **_on_host("adam", "adam_update_scaled", "adam_rollback"),
        "adam_grad_scale_supported": lambda: True,
        "adam_copy_supported": _can_write_bfloat16,
    },
}


def load(call: Call) -> Any:
    functions = _OPERATORS.get(call["self"].name)
    return call() if functions is None else SimpleNamespace(**functions)


def cuda_version(_call: Call) -> tuple[int, ...]:
    """Older releases ask nvcc for this as they are imported."""
    return environment.release(str(torch.version.cuda))
