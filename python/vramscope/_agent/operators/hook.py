"""Hooks every CUDA operator.

The hook is a kernel at the `BackendSelect` key, just above the device's own. A `TorchDispatchMode` would be
simpler, but under one PyTorch takes other paths and allocates differently.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..tracebacks import call_original, hide_own_frames
from . import lessons
from .signature import Arguments, Run, Signature, as_tensor, tensors

#: Is called in place of an operator. It calls `Run` once, and returns what the program is to get.
Observer = Callable[[Signature, Arguments, Run], Any]

_Function = TypeVar("_Function", bound=Callable[..., Any])

_C: Any = torch._C
_set_eval_frame = _C._dynamo.eval_frame.set_eval_frame

#: Like views, these compute nothing: they look at or change a tensor's shape, storage or stream.
_METADATA_ONLY = {"resize_", "set_", "record_stream", "is_set_to", "_resize_output_", "is_pinned"}
#: `2 ** x` and `isin(2, x)` hand these a number that is on the device, which PyTorch cannot pass to Python.
_UNHOOKABLE = {"aten::pow.Tensor_Tensor_out", "aten::isin.Tensor_Tensor_out"}
#: These take a number to search for.
_SEARCHES = {f"aten::{name}.Scalar{out}" for name in ("searchsorted", "bucketize") for out in ("", "_out")}
#: The only factories that write their results themselves. The rest leave that to other operators.
_WRITING_FACTORIES = ("aten::tril_indices", "aten::triu_indices")
#: These run on CUDA, but have no kernel of their own at the `CUDA` key.
_WITHOUT_CUDA_KERNEL = ("aten::copy_", "aten::_coalesce")

_observers: list[Observer] = []
_routines: list[lessons.Routine] = []
_host_observers: list[Observer] = []
#: For each set of dispatch keys seen: the keys below the hook, and whether they lead to a dense CUDA kernel.
_routes: dict[int, tuple[Any, bool]] = {}
#: PyTorch removes a library's kernels when the library is collected.
_libraries: list[Any] = []
_extensions: list[Any] = []


def observe(observer: Observer, routine: lessons.Routine = lessons.never) -> None:
    """Pass every CUDA operator through `observer`, which wraps the observers that came before it.

    Operators nest: those that a kernel calls, as `index` calls `nonzero`, are observed within its `Run`.
    """
    _hook_all()
    _observers.append(observer)
    _routines.append(routine)
    lessons.forget()


def observe_on_host(observer: Observer) -> None:
    """The same for the calls of those operators that have only dense CPU tensors."""
    _hook_all()
    _host_observers.append(observer)
    lessons.forget()


def observe_operator(name: str, observer: Observer) -> None:
    """Pass one operator of an extension, such as `torchvision::nms`, through this observer and no other."""
    library = _C._dispatch_library("IMPL", name.partition("::")[0], "")
    library.impl(name, "BackendSelect", Hook(name, [observer]), True)
    _extensions.append(library)


def hide_from_dynamo(function: _Function) -> _Function:
    """Keep `torch.compile` from tracing a function that it meets after a graph break."""
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(function.__code__)
    return function


class Hook:
    """The kernel for one operator. The dispatcher calls it for tensors on any device."""

    def __init__(self, name: str, observers: list[Observer]) -> None:
        self.name, self.observers = name, observers

    @functools.cached_property
    def signature(self) -> Signature:
        signature = Signature(self.name)
        if type(self) is Hook and self.observers is _observers:
            lessons.offer(signature)
        return signature

    @hide_from_dynamo
    def __call__(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        # Neither `torch.compile` nor a `__torch_function__` may see what happens here.
        compiler = _set_eval_frame(None)
        try:
            with _C.DisableTorchFunction():
                return self._dispatch(keys, args, kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise
        finally:
            _set_eval_frame(compiler)

    def _dispatch(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_new, signature = lessons.is_wanted(), self.signature
        below, on_cuda = _routes.get(keys.raw_repr()) or _route(keys)
        if on_cuda or (self.name == "aten::_coalesce" and args[0].is_cuda):
            observers = self.observers
        elif _host_observers and below.highestPriorityTypeId() == _C.DispatchKey.CPU:
            observers = _host_observers
        else:
            observers = []
        arguments: Arguments = dict(enumerate(args))
        arguments.update(kwargs)
        run = functools.partial(call_original, signature.bind(below, args, kwargs))
        for observer in observers:
            run = functools.partial(observer, signature, arguments, run)
        result = run()
        if is_new:
            routines = _routines if on_cuda else [lessons.never] * len(observers)
            answers = [each(signature, arguments) for each in routines]
            lessons.give(signature, below, answers, result)
        return result


class FactoryHook(Hook):
    """Replaces PyTorch's own kernel at this key, which picks the device for an operator with no inputs."""

    def _dispatch(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        backend = _C._dispatch_key_for_device(getattr(kwargs.get("device"), "type", "cpu"))
        return super()._dispatch(keys.add(getattr(_C.DispatchKey, backend)), args, kwargs)


class SearchHook(Hook):
    """Puts the number on the device itself. PyTorch would, in a form that it cannot pass to the next hook."""

    def _dispatch(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        (boundaries,) = tensors(args)
        if not boundaries.is_cuda:
            return super()._dispatch(keys, args, kwargs)
        number = next(each for each in args if each is not boundaries)
        on_device = call_original(as_tensor(number, boundaries).to, boundaries.device)
        operands = [each if each is boundaries else on_device for each in args]
        return call_original(getattr(torch, self.signature.name), *operands, **kwargs)


def _route(keys: Any) -> tuple[Any, bool]:
    below = keys.remove(_C.DispatchKey.BackendSelect)
    # The compiler's Python dispatcher leaves its key on top, though it has passed the call down already.
    direct = below.remove(_C.DispatchKey.PythonDispatcher)
    on_cuda = direct.highestPriorityTypeId() == _C.DispatchKey.CUDA
    route = _routes[keys.raw_repr()] = direct if on_cuda else below, on_cuda
    return route


@functools.cache
def _hook_all() -> None:
    library = _hook_namespace("aten", *_WITHOUT_CUDA_KERNEL)
    # PyTorch warns when a kernel is replaced.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in _WRITING_FACTORIES:
            library.impl(name, "BackendSelect", FactoryHook(name, _observers), True)
    lessons.start()


def add_bitsandbytes(_operators: object) -> None:
    if _libraries:
        _hook_namespace("bitsandbytes")


def _hook_namespace(namespace: str, *extra_names: str) -> Any:
    registered = _C._dispatch_get_registrations_for_dispatch_key
    # Factories have a kernel at this key already.
    names = {*extra_names, *registered("CUDA")} - {*registered("BackendSelect")}
    library = _C._dispatch_library("IMPL", namespace, "")
    for name in names:
        if name.startswith(f"{namespace}::") and _needs_hook(name):
            hook = (SearchHook if name in _SEARCHES else Hook)(name, _observers)
            library.impl(name, "BackendSelect", hook, True)
    _libraries.append(library)
    return library


def _needs_hook(name: str) -> bool:
    base, _, overload = name.partition(".")
    if base.removeprefix("aten::") in _METADATA_ONLY or name in _UNHOOKABLE:
        return False
    schema = _C._get_schema(base, overload)
    is_view = any(each.alias_info is not None and not each.alias_info.is_write for each in schema.returns)
    return not is_view and "Dimname" not in str(schema)
