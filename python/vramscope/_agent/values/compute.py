"""Works out an operator's results on the CPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import memory
from .memory import ASSUMED, KNOWN, PLAUSIBLE, UNKNOWN
from .signature import Arguments, Signature, tensors

#: Random floats beyond this many are weights or noise, whose values decide nothing.
MAX_RANDOM_FLOATS = 4096

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
#: Random draws come from here, which leaves the program's own generators as a real run would.
_generator = torch.Generator().manual_seed(0)


def input_level(signature: Signature, arguments: Arguments, blank: int = ASSUMED) -> int:
    """How far the inputs can be trusted. Small unknown integers are zeros, at the level `blank`.

    That is `UNKNOWN` for an operator that has a placeholder. Only those look at tensors with gradients.
    """
    if memory.signals.capturing or signature.namespace != "aten":
        return UNKNOWN
    lowest = PLAUSIBLE if signature.random else KNOWN
    for key in signature.read:
        for tensor in tensors(arguments.get(key)):
            # Were parameters given values, a small model would really train on the CPU.
            is_learnt = isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and blank != UNKNOWN)
            if is_learnt or not memory.is_small(tensor):
                return UNKNOWN
            if tensor.is_cuda:
                lowest = min(
                    lowest, memory.level(tensor) or (UNKNOWN if tensor.is_floating_point() else blank)
                )
                if lowest == UNKNOWN:
                    return UNKNOWN
    return lowest


def on_host(value: Any, copy: bool = False) -> Any:
    """An argument with its tensors on the CPU."""
    if isinstance(value, Tensor):
        host = memory.view(value) if value.is_cuda else value.detach()
        return host.clone() if copy else host
    if isinstance(value, list | tuple):
        return [on_host(each, copy) for each in value]
    return value


def snapshot(signature: Signature, arguments: Arguments) -> Arguments:
    """The inputs on the CPU, safe from whatever the operator is about to write."""
    return {
        key: on_host(arguments[key], bool(signature.written)) for key in signature.read if key in arguments
    }


def worth_computing(signature: Signature, outputs: list[Tensor]) -> bool:
    if signature.random and (
        "generator" not in signature.keys
        or any(each.is_floating_point() and each.numel() > MAX_RANDOM_FLOATS for each in outputs)
    ):
        return False
    return bool(outputs) and all(memory.is_small(each) and not each.requires_grad for each in outputs)


def _blank(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty(value.shape, dtype=value.dtype)
    return [_blank(each) for each in value]


def evaluate(signature: Signature, arguments: Arguments, inputs: Arguments) -> list[Tensor] | None:
    """The outputs that the operator gives for `inputs`, or None if the CPU cannot say."""
    host = {
        **arguments,
        **{key: _blank(arguments[key]) for key in signature.written if key not in inputs},
        **inputs,
    }
    if "device" in host:
        host["device"] = torch.device("cpu")
    if signature.name == "histc":
        # Routers count their tokens with it, and only CUDA's takes integers.
        host[0] = host[0].double()
    generator = signature.keys.get("generator")
    if isinstance(generator, int):
        for name, key in signature.keys.items():
            if isinstance(key, int) and key < generator:
                host.setdefault(key, signature.defaults[name])
    if generator is not None:
        host[generator] = _generator
    args = tuple(host[key] for key in sorted(key for key in host if isinstance(key, int)))
    kwargs = {key: value for key, value in host.items() if isinstance(key, str)}
    try:
        return signature.outputs(host, signature.call(_CPU, args, kwargs))
    except (RuntimeError, IndexError, ValueError):
        # The CPU lacks the operator or the dtype, or a placeholder is out of range. The outputs stay unknown.
        return None


def commit(outputs: list[Tensor], values: list[Tensor] | None, trust: int) -> bool:
    """Give each output its value, or make them all unknown. Returns whether the values fitted."""
    if values is None or [each.shape for each in outputs] != [each.shape for each in values]:
        forget(outputs)
        return False
    for output, value in zip(outputs, values, strict=True):
        if output.is_cuda:
            memory.write(output, value, trust)
    return True


def forget(outputs: list[Tensor]) -> None:
    for output in outputs:
        if output.is_cuda and memory.is_dense(output):
            memory.forget(output)
