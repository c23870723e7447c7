"""What is in doubt about quantized weights, and how much."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ..doubts import Doubt, size
from ..plan import Plan
from .formats.floats import Fp8
from .quantization import Quantization

#: A checkpoint may hold a little that transformers does not load, such as DeepSeek's layer for drafting.
_TOLERANCE = 0.05
#: Those kernels may keep an FP8 copy of one layer's input, which seldom comes to this.
_FP8_SCRATCH = 256 << 20


def of_files(plan: Plan, quantization: Quantization) -> Iterator[Doubt]:
    """Whether the checkpoint is as its config describes it."""
    if quantization.is_stored and plan.source.repository and plan.source.repository.listing is None:
        yield Doubt("The Hub did not list the checkpoint's files, so its size is from its config alone.")
    ours = quantization.layout.total_bytes
    theirs = quantization.is_stored and plan.source.checkpoint_bytes()
    if theirs and abs(theirs - ours) > _TOLERANCE * theirs:
        message = (
            f"The checkpoint's files hold {size(theirs)}, and its config describes {size(ours)}, which is "
            "what was counted. The files may have another dtype, or other layers quantized."
        )
        yield Doubt(message, max(theirs - ours, 0))


def of_loading(plan: Plan, quantization: Quantization) -> Iterator[Doubt]:
    """Whether all of the checkpoint has reached the cards. transformers drops what it cannot place."""
    loaded = sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))
    expected, job = quantization.layout.total_bytes, plan.job
    if quantization.is_stored and job.strategy != "fsdp" and loaded < (1 - _TOLERANCE) * expected:
        message = f"transformers loaded {size(loaded)} of a checkpoint of {size(expected)}."
        yield Doubt(f"{message} It may not take this model in this format.", expected - loaded)


def of_running(plan: Plan, quantization: Quantization, device: str) -> Iterator[Doubt]:
    stored_as, layout, is_split = quantization.format, quantization.layout, plan.job.strategy == "split"
    growth = layout.unpacked_bytes - layout.packed_bytes
    if reason := quantization.stand_in_reason(device):
        largest = max((each.outputs * each.inputs * each.dtype.itemsize for each in layout.packed), default=0)
        message = (
            f"The weights are counted from the layout of {stored_as.name}. Its kernels did not run, so their "
            f"scratch space is not counted: perhaps {size(largest)}, which is one unpacked matrix. {reason}"
        )
        yield Doubt(message, largest)
        if risk := stored_as.unpacking_risk():
            yield Doubt(f"{risk}, which adds {size(growth)}.", growth // (plan.job.cards if is_split else 1))
        return
    reason = stored_as.unpacking_reason(device)
    if reason and layout.packed:
        yield Doubt(
            f"transformers unpacks the {stored_as.name} weights, which adds {size(growth)}: {reason}."
        )
    elif isinstance(stored_as, Fp8):
        message = (
            "The FP8 kernels did not run, so their scratch space is not counted. transformers fetches them "
            "from the Hub, and needs `pip install kernels` for that."
        )
        yield Doubt(message, _FP8_SCRATCH)
    if layout.stacks and is_split:
        room = max(
            stack.size * stack.dtype.itemsize if reason else layout.bytes_of(stack) for stack in layout.stacks
        )
        message = (
            f"Loading needs {size(room)} more on each card, to stack experts. The figures include it only "
            "for the last card."
        )
        yield Doubt(message, room)
