"""The operators through which a value reaches the host or decides a shape. What is not known is flagged."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from .. import native, stack
from ..contexts import setting
from ..operators import Arguments, Observer, Run, Signature
from . import reports
from .computing import cpu, leaning, memory, placeholders
from .computing.memory import GUESSED, KNOWN, PLAUSIBLE, UNKNOWN
from .loops import watch
from .sites import site_of
from .tracing.flow import Kind

#: The count that the running operator is going to read back from the device.
_count: ContextVar[int | None] = ContextVar("count", default=None)
_is_private = ContextVar("is_private", default=False)
_are_masks_unknown = ContextVar("are_masks_unknown", default=False)


@contextmanager
def _answering(count: int | None) -> Iterator[None]:
    """Stop the virtual GPU from flagging this thread's reads. A kernel's read of a count gets `count`."""
    outer = _count.set(count)
    native.vgpu_answer_reads(True, count or 0)
    try:
        yield
    finally:
        _count.reset(outer)
        native.vgpu_answer_reads(_count.get() is not None, _count.get() or 0)


def private() -> AbstractContextManager[None]:
    """Flag no copies to the host. It is for an operator whose own reads decide no size, and go no further."""
    return setting(_is_private, True)


def of_unknown_masks() -> AbstractContextManager[None]:
    """Take every mask that is counted as unknown. It is for an extension whose kernel writes one."""
    return setting(_are_masks_unknown, True)


def _kind(dtype: torch.dtype) -> Kind:
    if dtype.is_floating_point or dtype.is_complex:
        return Kind.FLOAT
    return Kind.TRUTH if dtype == torch.bool else Kind.INTEGER


def _report(kind: Kind, trust: int, value: Any, operator: str = "", is_single: bool = False) -> Any:
    """Flag a read of the placeholder `value`. Returns what to give in its place, or None to leave it."""
    frames = list(stack.frames())
    site = site_of(frames, kind)
    reports.flag_read(site, kind, trust, operator, not value, is_single, placeholders.has_compared_single)
    if kind is Kind.FLOAT and trust < PLAUSIBLE and not site.is_harmless:
        reports.flag_early_stopping(site)
    other = None
    if (is_single and site.is_compared) or (isinstance(value, float) and trust == UNKNOWN):
        other = leaning.number(value, site.improvements)
        # A loop that only a placeholder can end is ended once its values stop changing.
        site.improvements += all(
            wait.loop.is_finite or wait.loop.turns < watch.MAX_IDLE_TURNS for wait in site.waits
        )
    other = None if other is value else other
    to_end_loop = watch.on_read(site, frames, value if other is None else other)
    return other if to_end_loop is None else to_end_loop


def _hand_over(kind: Kind, trust: int, value: Any) -> Any:
    """Flag a placeholder, and return what the program gets."""
    replacement = _report(kind, trust, value, is_single=True)
    return value if replacement is None else replacement


def item(_signature: Signature, arguments: Arguments, run: Run) -> Any:
    """The operator behind `item()`, `float()` and `bool()`."""
    tensor, count = arguments[0], _count.get()
    with _answering(None):
        number_type = type(run())
    trust = memory.level(tensor) if memory.is_small(tensor) else UNKNOWN
    kind = _kind(tensor.dtype)
    if trust == KNOWN:
        return memory.view(tensor).item()
    if count is not None:
        # The operator around this one is reading its count, and has flagged it.
        return number_type(count)
    if trust == UNKNOWN:
        return _hand_over(kind, trust, number_type(leaning.FLOAT if kind is Kind.FLOAT else 0))
    value = memory.view(tensor).item()
    if value is True and placeholders.is_needless_redraw():
        value = False
    return _hand_over(kind, trust, value)


def copy_to_host(arguments: Arguments, run: Run) -> Any:
    target, source = arguments[0], arguments[1]
    # A copy that a CUDA graph captures is made at each replay, when the source has other values.
    trust = UNKNOWN if memory.signals.capturing else memory.level(source)
    with _answering(None):
        result = run()
    # A weight that is offloaded has none, and writing placeholders for a whole model would fill the RAM.
    is_weight = trust == UNKNOWN and isinstance(source, torch.nn.Parameter) and source.nbytes > 1 << 20
    has_values = memory.is_small(source) and source.numel() > 0 and not is_weight
    if has_values and trust == UNKNOWN and source.is_floating_point():
        target.detach().copy_(torch.scalar_tensor(leaning.FLOAT))
    elif has_values:
        target.detach().copy_(memory.view(source))
    if trust != KNOWN and not _is_private.get():
        # `torch.save` reads whole storages as bytes. Those are weights, and are flagged as floats are.
        is_storage = trust == UNKNOWN and source.dtype == torch.uint8 and source.dim() == 1
        kind = _kind(target.dtype if source.is_floating_point() else source.dtype)
        first = memory.view(source)[(0,) * source.dim()].item() if has_values else 0.0
        replacement = _report(Kind.FLOAT if is_storage else kind, trust, first, is_single=source.numel() == 1)
        if replacement is not None and replacement != first and has_values:
            target.detach().fill_(replacement)
    return result


def equal(signature: Signature, arguments: Arguments, run: Run) -> Any:
    """`torch.equal` has a handler because its kernel calls others directly, where no hook sees them."""
    first, second = arguments[0], arguments[1]
    trust = cpu.input_level(signature, arguments, exact=True)
    with _answering(1):
        # With that answer, it is false only if the shapes differ.
        may_be_equal = run()
    if not may_be_equal or not first.numel():
        return may_be_equal
    if trust == UNKNOWN:
        return _hand_over(Kind.TRUTH, trust, first is second)
    value = torch.equal(*cpu.save_inputs(signature, arguments).values())
    return value if trust == KNOWN else _hand_over(Kind.TRUTH, trust, value)


def counted(signature: Signature, arguments: Arguments, run: Run) -> Any:
    """An operator such as `nonzero` or `unique`, which reads a count from the device to size its outputs."""
    source, dim = arguments[0], signature.get(arguments, "dim")
    if signature.name == "nonzero" and (count := _count_broadcast(source)) is not None:
        with _answering(count):
            result = run()
        cpu.invalidate([result])
        return result

    values, trust = _count_on_cpu(signature, arguments)
    count = largest = source.numel() if dim is None else source.shape[dim]
    if values:
        count = values[0].shape[dim or 0] if values[0].dim() else 1
    elif leaning.IS_SPARSE:
        count = math.ceil(largest / leaning.SPARSENESS)
    # `_unique2` is `unique` to the user.
    name = signature.name.strip("_2")
    if trust != KNOWN:
        is_loop_waiting = _report(Kind.SHAPE, trust, count, name) is not None
        if name == "nonzero" and (is_loop_waiting or (leaning.IS_HIGH and trust == GUESSED and not count)):
            # It gets the opposite: nothing is selected, or everything.
            count = 0 if count else largest
            values = None

    with _answering(count):
        result = run()
    outputs = signature.outputs(arguments, result)
    cpu.store(outputs, values if all(map(memory.is_small, outputs)) else None, max(trust, GUESSED))
    # The inputs were known, but the CUDA kernel may not have taken the count that it was given.
    if trust == KNOWN and values and values[0].shape != outputs[0].shape:
        _report(Kind.SHAPE, UNKNOWN, count, name)
    return result


def _count_on_cpu(signature: Signature, arguments: Arguments) -> tuple[list[Tensor] | None, int]:
    """The outputs and their level. An unknown input is made up."""
    trust = UNKNOWN if _are_masks_unknown.get() else cpu.input_level(signature, arguments, exact=True)
    inputs = _made_up(arguments[0]) if trust == UNKNOWN else cpu.save_inputs(signature, arguments)
    values = cpu.evaluate(signature, _with_empty_outputs(signature, arguments), inputs) if inputs else None
    return values, trust if values else UNKNOWN


def coalesce(_signature: Signature, arguments: Arguments, run: Run) -> Any:
    """`coalesce` counts the distinct indices of a sparse tensor, such as the gradient of an embedding."""
    indices = arguments[0]._indices()
    trust = memory.level(indices) if memory.is_small(indices) else UNKNOWN
    distinct = memory.view(indices).unique(dim=1) if trust != UNKNOWN and indices.numel() else None
    count = (indices if distinct is None else distinct).shape[1]
    if trust != KNOWN:
        _report(Kind.SHAPE, trust, count, "coalesce")
    with _answering(count):
        result = run()
    cpu.store([result._indices()], None if distinct is None else [distinct], trust)
    cpu.invalidate([result._values()])
    return result


def _count_broadcast(mask: Tensor) -> int | None:
    """How many elements a large mask selects, if it is a small, known mask that has been broadcast."""
    if memory.is_small(mask) or memory.signals.capturing or not mask.numel():
        return None
    shape = [size if stride else 1 for size, stride in zip(mask.shape, mask.stride(), strict=True)]
    core = mask.as_strided(shape, mask.stride())
    if not memory.is_small(core) or memory.level(core) != KNOWN:
        return None
    return int(memory.view(core).count_nonzero()) * (mask.numel() // core.numel())


def _made_up(source: Tensor) -> Arguments | None:
    """An input with no zeros and no repeats, or in the sparse run one that is nearly all zeros."""
    if source.numel() > memory.MAX_ELEMENTS[torch.int64] or memory.signals.capturing:
        return None
    if leaning.IS_SPARSE:
        return {0: leaning.sparse_mask(source.shape).long()}
    return {0: torch.arange(1, source.numel() + 1, device="cpu").reshape(source.shape)}


def _with_empty_outputs(signature: Signature, arguments: Arguments) -> Arguments:
    """PyTorch warns when it resizes an `out` tensor, unless that is empty."""
    return {
        **arguments,
        **{key: torch.empty(0, dtype=arguments[key].dtype, device="cpu") for key in signature.written},
    }


#: By the operator's name. Copies to the host are recognised by their arguments.
HANDLERS: dict[str, Observer] = {
    "_local_scalar_dense": item,
    "equal": equal,
    "_coalesce": coalesce,
    **dict.fromkeys(("nonzero", "_unique", "_unique2", "unique_consecutive"), counted),
    **dict.fromkeys(("unique_dim", "unique_dim_consecutive"), counted),
}
