"""Shortens the calls of `generate` in a user's program, where nothing of the program's sees each token."""

from __future__ import annotations

import gc
import re
import threading
from typing import Any

import torch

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
    try:
        with decoding.shortened(
            model, new_tokens, lambda _: probe.report(facts.mispredicted()), lengths=[least]
        ):
            return call()
    finally:
        gc.unfreeze()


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
    if call["streamer"] is not None or torch.autograd._profiler_enabled():
        return False
    kinds = map(type, [*call["logits_processor"], *call["stopping_criteria"]])
    if not all(_PLAIN.fullmatch(f"{kind.__module__}.{kind.__name__}") for kind in kinds):
        return False
    everywhere = torch.nn.modules.module
    functions = [*everywhere._global_forward_pre_hooks.values(), *everywhere._global_forward_hooks.values()]
    for module in call.first.modules():
        functions += [module.forward, *module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return all(owner_of(file) is not Owner.USER for file in set(map(_file_of, functions)))


def _file_of(function: Any) -> str:
    """Where a function, a `partial` or a callable object was written."""
    function = getattr(function, "func", function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code.co_filename if code else __file__
