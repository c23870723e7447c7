"""The operators through which a value reaches the host or decides a shape. What is not known is flagged."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import probe
from . import compute, memory, stand_ins
from .memory import ASSUMED, KNOWN, UNKNOWN
from .signature import Arguments, Signature

#: Runs the CUDA operator.
Run = Callable[[], Any]

_READ = (
    "An integer or a boolean that no kernel computed reached the host. The program went on with a stand-in."
)
_SHAPE = "Values that no kernel computed decided the size of a tensor, in {}. A stand-in was used."
_FLOAT = "The program read floats that no kernel computed, such as a loss. They were stand-ins, mostly 1.0."


class _Thread(threading.local):
    #: The count that the running operator is going to read back from the device.
    count: int | None = None


_thread = _Thread()


@contextmanager
def _answering(count: int | None) -> Iterator[None]:
    """Take charge of this thread's reads, so that the virtual GPU does not flag them too."""
    outer, _thread.count = _thread.count, count
    memory.answer_reads(True, count or 0)
    try:
        yield
    finally:
        _thread.count = outer
        memory.answer_reads(outer is not None, outer or 0)


def _flag_read(is_float: bool) -> None:
    probe.caveat(*(("unknown_float", _FLOAT) if is_float else ("unknown_value", _READ)))


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def item(_signature: Signature, arguments: Arguments, run: Run) -> Any:
    tensor, count = arguments[0], _thread.count
    with _answering(None):
        zero = run()
    trust = memory.level(tensor) if memory.is_small(tensor) else UNKNOWN
    if trust != KNOWN and count is not None:
        return type(zero)(count)
    if trust != KNOWN:
        _flag_read(_is_float(tensor))
    if trust == UNKNOWN:
        return type(zero)(stand_ins.FLOAT if _is_float(tensor) else 0)
    return memory.view(tensor).item()


def copy_to_host(arguments: Arguments, run: Run) -> Any:
    target, source = arguments[0], arguments[1]
    trust = memory.level(source)
    with _answering(None):
        result = run()
    if trust != KNOWN:
        # `torch.save` reads whole storages as bytes.
        is_storage = trust == UNKNOWN and source.dtype == torch.uint8 and source.dim() == 1
        _flag_read(is_storage or (_is_float(source) and _is_float(target)))
    if memory.is_small(source) and source.numel():
        made_up = trust == UNKNOWN and source.is_floating_point()
        target.detach().copy_(torch.scalar_tensor(stand_ins.FLOAT) if made_up else memory.view(source))
    return result


def equal(signature: Signature, arguments: Arguments, run: Run) -> Any:
    """Its kernel calls others directly, where no hook hears them."""
    if compute.input_level(signature, arguments, blank=UNKNOWN) != KNOWN:
        return run()
    with _answering(1):
        run()
    return torch.equal(*compute.snapshot(signature, arguments).values())


def counted(signature: Signature, arguments: Arguments, run: Run) -> Any:
    """An operator that counts on the device, and reads the count back to size its outputs."""
    source, dim = arguments[0], signature.get(arguments, "dim")
    if signature.name == "nonzero" and (count := _count_broadcast(source)) is not None:
        with _answering(count):
            result = run()
        compute.forget([result])
        return result
    trust = compute.input_level(signature, arguments, blank=UNKNOWN)
    inputs = compute.snapshot(signature, arguments) if trust else _largest_case(source)
    values = compute.evaluate(signature, _without_outputs(signature, arguments), inputs) if inputs else None
    if values:
        count = values[0].shape[dim or 0] if values[0].dim() else 1
    else:
        count = source.numel() if dim is None else source.shape[dim]
    with _answering(count):
        result = run()
    outputs = signature.outputs(arguments, result)
    small = values if all(map(memory.is_small, outputs)) else None
    compute.commit(outputs, small, trust or ASSUMED)
    if trust != KNOWN or not values or values[0].shape != outputs[0].shape:
        probe.caveat("unknown_value", _SHAPE.format(signature.name.strip("_2")))
    return result


def _count_broadcast(mask: Tensor) -> int | None:
    """What a large mask selects, if it is a small and known one that is broadcast, as over a hidden size."""
    if memory.is_small(mask) or memory.signals.capturing or not mask.numel():
        return None
    sizes = [size if stride else 1 for size, stride in zip(mask.shape, mask.stride(), strict=True)]
    core = mask.as_strided(sizes, mask.stride())
    if not memory.is_small(core) or memory.level(core) != KNOWN:
        return None
    return int(memory.view(core).count_nonzero()) * (mask.numel() // core.numel())


def _largest_case(source: Tensor) -> Arguments | None:
    """An input with no zeros and no repeats."""
    if source.numel() > memory.MAX_ELEMENTS[torch.int64] or memory.signals.capturing:
        return None
    return {0: torch.arange(1, source.numel() + 1).reshape(source.shape)}


def _without_outputs(signature: Signature, arguments: Arguments) -> Arguments:
    return {**arguments, **{key: torch.empty(0, dtype=arguments[key].dtype) for key in signature.written}}


HANDLERS: dict[str, Callable[[Signature, Arguments, Run], Any]] = {
    "_local_scalar_dense": item,
    "equal": equal,
    **dict.fromkeys(("nonzero", "_unique", "_unique2", "unique_consecutive"), counted),
    **dict.fromkeys(("unique_dim", "unique_dim_consecutive"), counted),
}
