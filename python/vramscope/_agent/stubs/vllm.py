"""Stands in for vLLM's kernels that are compiled on first use. That would take minutes, and most need nvcc.

What a kernel needs is allocated by the code that calls it, which still runs.

The work of attention, of quantized products and of experts does not show in a kernel's arguments, which are
the whole cache or all the weights, and a graph replays them at other lengths. So `serve` prices it from
the model's layers. Under `run`, the report names those kernels as lower bounds.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._protocol import facts
from ..._protocol.work import AllReduce, Spin, Traffic, Work
from .. import probe
from ..hooks import Call
from ..scratch import SCRATCH
from ..timing.call import stored_bytes
from . import Launch, stub

#: The packages whose Triton kernels are skipped. The user's own are compiled as ever.
_PACKAGES = ("vllm.", "triton_kernels.", "flashinfer.")
#: FlashInfer's plan for attention is a list of numbers, which only its kernels read.
_PLAN_LENGTH = 16
#: The names of the kernels of products and of attention.
_ARITHMETIC = re.compile("gemm|_mm|matmul|fused_moe_kernel|attention|attn|_fwd")
#: What a kernel that has no activations is taken to touch of each of its tables.
_BOOKKEEPING_BYTES = 64 << 10

_NVCC = """#!/bin/sh
# vramscope's stand-in. It writes a file that only the virtual GPU would load.
[ "$1" = --version ] && echo "Cuda compilation tools, release {version}, V{version}.0"
while [ $# -gt 1 ]; do
    case $1 in -o | --output-file) echo stub > "$2" ;; esac
    shift
done
exit 0
"""


def _work(name: str, arguments: Iterable[object]) -> Work:
    """A kernel touches no more of a cache or a table than of its activations, which have the fewest rows."""
    if _ARITHMETIC.search(name):
        return Spin(0)
    given = [each for each in arguments if isinstance(each, Tensor)]
    matrices = [each for each in given if each.dim() > 1 and each.is_floating_point()]
    rows = min(map(len, matrices), default=0)
    most = max((stored_bytes(each) for each in matrices if len(each) == rows), default=_BOOKKEEPING_BYTES)
    return Traffic("fused", sum(min(stored_bytes(each), most) for each in given), 0)


@stub
def _triton(name: str, arguments: Iterable[object]) -> Launch:
    work = _work(name, arguments)
    return Launch(name, work, writes=None, is_lower_bound=isinstance(work, Spin))


@stub
def _native(name: str, /, *_: object, **__: object) -> Launch:
    """Its arguments do not say what it does, so it has only the latency of a kernel."""
    return Launch(name, Traffic("contiguous", 0, 0), writes=None, is_lower_bound=True)


@stub
def all_reduce(call: Call) -> Launch:
    """vLLM's own all-reduces are taken to be as fast as NCCL's."""
    is_method = call["self"] is not None
    group, tensor = (call["self"], call["inp"]) if is_method else (call["workspace"], call["input"])
    return Launch("all-reduce", AllReduce(group.world_size, tensor.nbytes), call())


def run_triton(call: Call) -> Any:
    kernel = call["self"].fn
    if not kernel.__module__.startswith(_PACKAGES):
        return call()
    return None if call["warmup"] else _triton(kernel.__name__, call.values)


class _Module:
    """One of FlashInfer's native modules, or an object that it made. Most of their functions are kernels."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        answers = {"init": self, "plan": (0,) * _PLAN_LENGTH, "workspace_size": 0, "tactic": 1}
        kernel = functools.partial(_native, f"{self._name}.{name}")
        return next((lambda *_, it=answers[word]: it for word in answers if word in name), kernel)

    __getitem__ = __getattr__

    def __call__(self, *_: object, **__: object) -> None:
        """A kernel of CuTe's is cached as a module."""
        _native(self._name)


def load_module(call: Call) -> _Module:
    name = call["self"].name
    # The others are given their workspaces by Python.
    if "fused_moe" in name:
        probe.report(facts.flash_infer_workspace(kernel=name))
    return _Module(name)


class Compiler:
    """`cute.compile`, which may be given options in brackets."""

    def __init__(self, _original: object) -> None:
        pass

    def __call__(self, *_: object, **__: object) -> Callable[..., None]:
        return functools.partial(_native, "kernels of CuTe")

    def __getitem__(self, _options: object) -> Compiler:
        return self


def provide_nvcc(_deep_gemm: ModuleType) -> None:
    """DeepGEMM allocates in its native code, so that runs, and only its compiler is replaced."""
    nvcc = SCRATCH / f"cuda-{os.getpid()}" / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True, exist_ok=True)
    nvcc.write_text(_NVCC.format(version=torch.version.cuda))
    nvcc.chmod(0o700)
    os.environ["DG_JIT_NVCC_COMPILER"] = str(nvcc)
    os.environ.setdefault("CUDA_HOME", str(nvcc.parent.parent))
    # This would compile thousands of kernels ahead of their use.
    os.environ["VLLM_DEEP_GEMM_WARMUP"] = "skip"
