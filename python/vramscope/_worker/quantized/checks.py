"""What may be missing from the figures of quantized weights, and how much."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ..._protocol import facts
from ..plan import Plan
from .formats.floats import Fp8
from .quantization import Quantization

#: A checkpoint may hold a little that transformers does not load, such as DeepSeek's layer for drafting.
_TOLERANCE = 0.05


def of_files(plan: Plan, quantization: Quantization) -> Iterator[facts.Fact]:
    """Whether the checkpoint is as its config describes it."""
    if quantization.is_stored and plan.source.repository and plan.source.repository.listing is None:
        yield facts.checkpoint_unlisted()
    ours = quantization.layout.total_bytes
    theirs = quantization.is_stored and plan.source.checkpoint_bytes()
    if theirs and abs(theirs - ours) > _TOLERANCE * theirs:
        yield facts.checkpoint_differs(stored=theirs, counted=ours, cards=_sharing(plan))


def of_loading(plan: Plan, quantization: Quantization) -> Iterator[facts.Fact]:
    """Whether all of the checkpoint has reached the cards. transformers drops what it cannot place."""
    loaded = sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))
    expected, job = quantization.layout.total_bytes, plan.job
    if quantization.is_stored and job.strategy != "fsdp" and loaded < (1 - _TOLERANCE) * expected:
        yield facts.checkpoint_partly_loaded(loaded=loaded, expected=expected, cards=_sharing(plan))


def of_running(plan: Plan, quantization: Quantization, device: str) -> Iterator[facts.Fact]:
    stored_as, layout, is_split = quantization.format, quantization.layout, plan.job.strategy == "split"
    growth = max(layout.unpacked_bytes - layout.packed_bytes, 0)
    if reason := quantization.stand_in_reason(device):
        largest = max((each.outputs * each.inputs * each.dtype.itemsize for each in layout.packed), default=0)
        yield facts.format_kernels_absent(format=stored_as.name, largest_matrix=largest, reason=reason)
        if risk := stored_as.unpacking_risk():
            yield facts.weights_may_unpack(risk=risk, growth=growth, cards=plan.job.cards if is_split else 1)
        return
    reason = stored_as.unpacking_reason(device)
    if reason and layout.packed:
        yield facts.weights_unpacked(format=stored_as.name, growth=growth, reason=reason)
    elif isinstance(stored_as, Fp8):
        yield facts.fp8_kernels_absent()
    if layout.stacks and is_split:
        room = max(
            stack.size * stack.dtype.itemsize if reason else layout.bytes_of(stack) for stack in layout.stacks
        )
        yield facts.experts_stacked(bytes=room)


def _sharing(plan: Plan) -> int:
    """How many cards the weights are spread over."""
    return plan.job.cards if plan.job.strategy in ("split", "fsdp") else 1
