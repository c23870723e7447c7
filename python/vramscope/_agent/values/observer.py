"""What the values layer does with each CUDA operator."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..operators import Arguments, Observer, Run, Signature, tensors
from . import reads
from .computing import cpu, leaning, memory, ones, placeholders
from .computing.memory import ASSUMED, GUESSED, KNOWN, PLAUSIBLE, UNKNOWN, signals

#: A call of one of these can give values, or read them, though its inputs have none.
_NEVER_ROUTINE = {*reads.HANDLERS, *placeholders.RULES, *placeholders.SCATTERS, "_grouped_mm"}


def on_operator(signature: Signature, arguments: Arguments, run: Run) -> Any:
    # The virtual GPU distrusts every value after a kernel that was launched while nothing is watched.
    memory.watch(1)
    try:
        return _HANDLERS.get(signature.name, _run_and_compute)(signature, arguments, run)
    finally:
        memory.watch(-1)


def routine(signature: Signature, arguments: Arguments) -> list[int | str] | None:
    """Nearly every operator of a model reads unknown floats, and only leaves its outputs unknown."""

    def is_floats(tensor: Tensor | None) -> bool:
        return tensor is not None and tensor.is_cuda and tensor.is_floating_point()

    if signature.name in _NEVER_ROUTINE or torch.Tag.dynamic_output_shape in signature.op.tags:
        return None
    written = [each for key in signature.written for each in tensors(arguments.get(key))]
    if not all(map(is_floats, written)):
        return None
    if written and not any(map(memory.is_small, written)):
        return []
    return [key for key in signature.read if is_floats(next(tensors(arguments.get(key)), None))] or None


def _copy(signature: Signature, arguments: Arguments, run: Run) -> Any:
    if arguments[0].is_cuda:
        return _run_and_compute(signature, arguments, run)
    return reads.copy_to_host(arguments, run)


def _grouped_mm(signature: Signature, arguments: Arguments, run: Run) -> Any:
    """Flag none of its reads. A card with no kernel for it reads the offsets, to multiply each group."""
    with reads.private():
        return _run_and_compute(signature, arguments, run)


def _run_and_compute(signature: Signature, arguments: Arguments, run: Run) -> Any:
    """Run an operator, and leave each of its outputs computed, a placeholder, or unknown."""
    rule = placeholders.RULES.get(signature.name)
    trust = cpu.input_level(signature, arguments, exact=rule is not None)
    if signature.name == "isin" and trust < KNOWN:
        # This is how `generate` asks whether a token, itself a placeholder, ends the sequence.
        trust = UNKNOWN
    elif trust == GUESSED and signature.name in placeholders.FINITENESS_TESTS:
        trust = ASSUMED
    elif trust == PLAUSIBLE and placeholders.is_users_test(signature, arguments):
        placeholders.has_compared_single = True
        trust = GUESSED if leaning.IS_USUAL else UNKNOWN
    elif signature.name == "fill_" and torch.are_deterministic_algorithms_enabled() and memory.watch(0) > 1:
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


_HANDLERS: dict[str, Observer] = {**reads.HANDLERS, "copy_": _copy, "_grouped_mm": _grouped_mm}
