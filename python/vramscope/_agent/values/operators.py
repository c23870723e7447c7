"""Hooks every CUDA operator.

The hook is a kernel at the `BackendSelect` key, just above the device's own. Under a `TorchDispatchMode`
PyTorch would take other paths, and allocate differently.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch

from ..imports import when_imported
from . import compute, memory, placeholders, reads, sizes
from .memory import ASSUMED, KNOWN, PLAUSIBLE, UNKNOWN, signals
from .signature import Arguments, Signature, as_tensor, tensors

_C: Any = torch._C
_set_eval_frame = _C._dynamo.eval_frame.set_eval_frame

#: Operators that change a tensor's shape or owner, and none of its values.
_NO_VALUES = {"resize_", "set_", "record_stream", "is_set_to", "_resize_output_", "is_pinned"}
#: `2 ** x` and `isin(2, x)` hand these a number that is on the device, which PyTorch cannot pass to Python.
_UNHOOKABLE = {"aten::pow.Tensor_Tensor_out", "aten::isin.Tensor_Tensor_out"}
#: These take a number to search for.
_SEARCHES = {f"aten::{name}.Scalar{out}" for name in ("searchsorted", "bucketize") for out in ("", "_out")}
#: The only factories that write their results themselves.
_WRITING_FACTORIES = ("aten::tril_indices", "aten::triu_indices")

#: For each set of keys seen: the keys below the hook, and whether they lead to a dense CUDA kernel.
_routes: dict[int, tuple[Any, bool]] = {}
#: The hooks last as long as this does.
_libraries: list[Any] = []


def _route(keys: Any) -> tuple[Any, bool]:
    below = keys.remove(_C.DispatchKey.BackendSelect)
    route = _routes[keys.raw_repr()] = below, below.highestPriorityTypeId() == _C.DispatchKey.CUDA
    return route


class Hook:
    def __init__(self, name: str) -> None:
        self.name = name

    @functools.cached_property
    def signature(self) -> Signature:
        return Signature(self.name)

    def __call__(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        # Neither `torch.compile` nor a `__torch_function__` may see what happens here.
        compiler = _set_eval_frame(None)
        try:
            with _C.DisableTorchFunction():
                below, on_cuda = _routes.get(keys.raw_repr()) or _route(keys)
                if not (on_cuda or (self.name == "aten::_coalesce" and args[0].is_cuda)):
                    return self.signature.call(below, args, kwargs)
                signals.watched += 1
                try:
                    return _on_cuda(self.signature, below, args, kwargs)
                finally:
                    signals.watched -= 1
        finally:
            _set_eval_frame(compiler)


class FactoryHook(Hook):
    """It takes the place of the kernel that picks a device for an operator with no tensor to go by."""

    def __call__(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        backend = _C._dispatch_key_for_device(getattr(kwargs.get("device"), "type", "cpu"))
        return super().__call__(keys.add(getattr(_C.DispatchKey, backend)), *args, **kwargs)


class SearchHook(Hook):
    """PyTorch would put the number on the device in a form that it cannot pass to the hooks."""

    def __call__(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        (boundaries,) = tensors(args)
        if not boundaries.is_cuda:
            return super().__call__(keys, *args, **kwargs)
        number = next(each for each in args if each is not boundaries)
        on_device = as_tensor(number, boundaries).to(boundaries.device)
        return getattr(torch, self.signature.name)(
            *(each if each is boundaries else on_device for each in args), **kwargs
        )


def _on_cuda(signature: Signature, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arguments: Arguments = dict(enumerate(args))
    arguments.update(kwargs)
    run = functools.partial(signature.call, keys, args, kwargs)
    if handler := reads.HANDLERS.get(signature.name):
        return handler(signature, arguments, run)
    if signature.name == "copy_" and not args[0].is_cuda:
        return reads.copy_to_host(arguments, run)

    rule = placeholders.RULES.get(signature.name)
    trust = compute.input_level(signature, arguments, blank=UNKNOWN if rule else ASSUMED)
    if signature.name == "isin" and trust < KNOWN:
        # This is how `generate` asks whether a token, itself a placeholder, ends the sequence.
        trust = UNKNOWN
    inputs = compute.snapshot(signature, arguments) if trust else None
    if not trust and (gates := placeholders.gates(signature, arguments)):
        trust = min(compute.input_level(signature, gates, blank=UNKNOWN), PLAUSIBLE)
        inputs = compute.snapshot(signature, gates) if trust else None

    generation = signals.generation
    result = sizes.run(arguments, run)

    if inputs is not None:
        outputs = signature.outputs(arguments, result)
        worth_it = compute.worth_computing(signature, outputs)
        compute.commit(outputs, compute.evaluate(signature, arguments, inputs) if worth_it else None, trust)
    # A fresh output is unknown already, unless an operator within this one filled it before the kernel ran.
    elif rule or signature.written or signals.generation != generation:
        outputs = signature.outputs(arguments, result)
        compute.forget(outputs)
        if rule and not memory.signals.capturing:
            placeholders.apply(rule, signature, arguments, outputs)
    return result


def _needs_hook(name: str) -> bool:
    base, _, overload = name.partition(".")
    if base.removeprefix("aten::") in _NO_VALUES or name in _UNHOOKABLE:
        return False
    schema = _C._get_schema(base, overload)
    is_view = any(each.alias_info is not None and not each.alias_info.is_write for each in schema.returns)
    return not is_view and "Dimname" not in str(schema)


def _hook(namespace: str, *others: str) -> Any:
    registered = _C._dispatch_get_registrations_for_dispatch_key
    # Factories have a kernel at this key already. Most allocate, and leave the writing to other operators.
    names = {*others, *registered("CUDA")} - {*registered("BackendSelect")}
    library = _C._dispatch_library("IMPL", namespace, "")
    for name in names:
        if name.startswith(f"{namespace}::") and _needs_hook(name):
            library.impl(name, "BackendSelect", (SearchHook if name in _SEARCHES else Hook)(name), True)
    _libraries.append(library)
    return library


def hook_all() -> None:
    library = _hook("aten", "aten::copy_", "aten::_coalesce")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in _WRITING_FACTORIES:
            library.impl(name, "BackendSelect", FactoryHook(name), True)
    # Its operators declare what they write, so its kernels need not invalidate every other value.
    when_imported("bitsandbytes.backends.cuda.ops", lambda _: _hook("bitsandbytes"))
