"""`--liger`: the head and the loss as one operation, which never holds all the logits."""

from __future__ import annotations

import inspect
from typing import Any

from .._protocol import variables
from . import Refusal


def may_suit(model: Any) -> bool:
    """As far as can be told without importing Liger, which takes time."""
    return bool(model.can_generate()) and not model.config.is_encoder_decoder


def check(model: Any) -> None:
    _patcher(model)


def fuse_loss(model: Any) -> None:
    patch = _patcher(model)
    switches = [name for name, each in inspect.signature(patch).parameters.items() if each.default is True]
    forward = model.forward
    patch(model=model, **{name: name == "fused_linear_cross_entropy" for name in switches})
    if model.forward == forward:
        raise Refusal(f"Liger leaves the loss of {type(model).__name__} as it is. Drop --liger")


def stand_in() -> None:
    if variables.is_dry_run():
        from .._agent.stubs import liger

        liger.install()


def _patcher(model: Any) -> Any:
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    patch = MODEL_TYPE_TO_APPLY_LIGER_FN.get(model.config.model_type)
    if (
        not may_suit(model)
        or not patch
        or "fused_linear_cross_entropy" not in inspect.signature(patch).parameters
    ):
        raise Refusal(f"Liger has no fused loss for {type(model).__name__}. Drop --liger.")
    return patch
