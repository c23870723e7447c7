"""Labels the keys and values of each of transformers' kinds of cache."""

import sys
from typing import Any

import torch

from ...._protocol.journal import Category
from ... import labels
from ...hooks import Call, answered_eagerly_by


def watch_all(_update: object) -> None:
    cache_utils = sys.modules["transformers.cache_utils"]
    for kind in vars(cache_utils).values():
        if cache_utils.Cache in getattr(kind, "__mro__", ()) and "update" in vars(kind):
            kind.update = answered_eagerly_by(_label, kind.update)


def _label(call: Call) -> Any:
    keys_and_values = call()
    # With gradients on, autograd holds these for the backward pass, as it does any activation.
    if not torch.is_grad_enabled() and labels.is_recording:
        labels.label([keys_and_values], Category.KV_CACHE)
    return keys_and_values
