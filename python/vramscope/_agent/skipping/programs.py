"""Shortens the calls of `generate` in a user's program, where nothing of the program's sees each token."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ..._protocol import facts
from .. import probe
from ..files import Owner, owner_of
from ..hooks import Call
from . import decoding

#: The processors and criteria of transformers that keep no state, and that no placeholder can trigger.
_PLAIN = re.compile(
    r"transformers\..*\.((Temperature|Top[KP]|MinP|Typical|Epsilon|Eta)LogitsWarper|LogitNormalization"
    r"|(Min(NewTokens)?Length|RepetitionPenalty|InfNanRemove|SuppressTokens(AtBegin)?)LogitsProcessor"
    r"|(MaxLength|EosToken)Criteria)"
)


def shorten(call: Call) -> Any:
    model, criteria = call.first, call["stopping_criteria"]
    if not (_can_replay(call) and _is_unobserved(call)):
        return call()
    new_tokens = criteria.max_length - call["input_ids"].shape[-1]
    least = call["generation_config"].min_length or 0
    with decoding.shortened(model, new_tokens, lambda _: probe.report(facts.mispredicted()), lengths=[least]):
        return call()


def _can_replay(call: Call) -> bool:
    """A replay needs PyTorch's history of allocations to itself, and a hook that is not compiled."""
    is_compiled = call.first._compiled_call_impl or any(
        getattr(each, "is_compileable", False) for each in call.keywords.values()
    )
    return (
        call["input_ids"].is_cuda
        and call["stopping_criteria"].max_length is not None
        and threading.current_thread() is threading.main_thread()
        and not (decoding.is_active or is_compiled or call["synced_gpus"])
        and torch.cuda.get_allocator_backend() == "native"
        and not torch._C._cuda_isHistoryEnabled()
    )


def _is_unobserved(call: Call) -> bool:
    modes = [each for each in _get_current_function_mode_stack() if not isinstance(each, DeviceContext)]
    if call["streamer"] is not None or torch._C._autograd._profiler_enabled():
        return False
    if modes or torch._C._len_torch_dispatch_stack():
        return False
    kinds = map(type, [*call["logits_processor"], *call["stopping_criteria"]])
    if not all(_PLAIN.fullmatch(f"{kind.__module__}.{kind.__name__}") for kind in kinds):
        return False
    model, everywhere = call.first, torch.nn.modules.module
    functions = [*everywhere._global_forward_pre_hooks.values(), *everywhere._global_forward_hooks.values()]
    functions += [model.prepare_inputs_for_generation, model._update_model_kwargs_for_generation]
    functions += [each.update for each in call.keywords.values() if hasattr(each, "get_seq_length")]
    for module in model.modules():
        functions += [module.forward, *module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return all(
        owner_of(file) is not Owner.USER for file in {it for each in functions for it in _files_of(each)}
    )


def _files_of(function: Any) -> Iterator[str]:
    """Where a function, a `partial` or a callable object was written, and each that it wraps."""
    for each in (function, getattr(function, "func", None), type(function).__call__):
        if code := getattr(each, "__code__", None):
            yield code.co_filename
    if wrapped := getattr(function, "__wrapped__", None):
        yield from _files_of(wrapped)
