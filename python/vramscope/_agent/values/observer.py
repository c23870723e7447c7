"""What the values layer does with each CUDA operator."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..operators import Arguments, Observer, Run, Signature
from . import reads
from .computing import cpu, leaning, memory, ones, placeholders
from .computing.memory import GUESSED, KNOWN, PLAUSIBLE, UNKNOWN, signals


def on_operator(signature: Signature, arguments: Arguments, run: Run) -> Any:
    # The virtual GPU distrusts every value after a kernel that was launched while this count is 0.
    signals.watched += 1
    try:
        return _handler(signature)(signature, arguments, run)
    finally:
        signals.watched -= 1


@functools.cache
def _handler(signature: Signature) -> Observer:
    name = signature.name
    if handler := {**reads.HANDLERS, "copy_": _copy, "_grouped_mm": _grouped_mm}.get(name):
        return handler
    has_placeholder = name in placeholders.RULES or name in placeholders.SCATTERS
    may_count = torch.Tag.dynamic_output_shape in signature.op.tags
    return _run_and_compute if has_placeholder or may_count or not signature.read else _usually_unknown


def _copy(signature: Signature, arguments: Arguments, run: Run) -> Any:
    if arguments[0].is_cuda:
        return _usually_unknown(signature, arguments, run)
    return reads.copy_to_host(arguments, run)


def _grouped_mm(signature: Signature, arguments: Arguments, run: Run) -> Any:
    """Flag none of its reads. A card with no kernel for it reads the offsets, to multiply each group."""
    with reads.private():
        return _run_and_compute(signature, arguments, run)


def _usually_unknown(signature: Signature, arguments: Arguments, run: Run) -> Any:
    """Only run an operator whose first input is unknown floats, as nearly every one of a model's is."""
    first = arguments.get(signature.read[0])
    if not (isinstance(first, Tensor) and memory.is_unknown_float(first)) or ones.storages:
        return _run_and_compute(signature, arguments, run)
    generation = signals.generation
    result = run()
    if signature.written or signals.generation != generation:
        cpu.invalidate(signature.outputs(arguments, result))
    return result


def _run_and_compute(signature: Signature, arguments: Arguments, run: Run) -> Any:
    """Run an operator, and leave each of its outputs computed, a placeholder, or unknown."""
    rule = placeholders.RULES.get(signature.name)
    trust = cpu.input_level(signature, arguments, exact=rule is not None)
    if signature.name == "isin" and trust < KNOWN:
        # This is how `generate` asks whether a token, itself a placeholder, ends the sequence.
        trust = UNKNOWN
    elif trust == PLAUSIBLE and placeholders.is_users_test(signature, arguments):
        placeholders.has_compared_single = True
        trust = GUESSED if leaning.IS_USUAL else UNKNOWN
    elif signature.name == "fill_" and signals.watched > 1 and torch.are_deterministic_algorithms_enabled():
        # That mode fills each new tensor, and the operator around this one may have a kernel overwrite it.
        trust = UNKNOWN
    inputs = None
    if trust != UNKNOWN:
        inputs = cpu.save_inputs(signature, arguments)
    elif substituted := placeholders.with_router_scores(signature, arguments):
        trust = min(cpu.input_level(signature, substituted, exact=True), PLAUSIBLE)
        if trust != UNKNOWN:
            inputs = cpu.save_inputs(signature, substituted)

    generation = signals.generation
    result = run()

    if inputs is not None:
        outputs = signature.outputs(arguments, result)
        values = cpu.evaluate(signature, arguments, inputs) if cpu.is_worth_it(signature, outputs) else None
        cpu.store(outputs, values, trust)
    # A fresh output is unknown already, unless an operator within this one filled it before the kernel ran.
    elif rule or signature.written or signals.generation != generation:
        outputs = signature.outputs(arguments, result)
        cpu.invalidate(outputs)
        if rule and not signals.capturing:
            placeholders.apply(rule, signature, arguments, outputs)
    ones.follow(signature, arguments, result)
    return result
