"""Builds a model, with or without its weights."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.utils import cached_file

from .. import Refusal, limits, weights
from .plan import ModelPlan

_WEIGHTS = (
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
)


def build_on_meta(plan: ModelPlan) -> Any:
    with torch.device("meta"):
        return _from_config(plan)


def build_without_weights(plan: ModelPlan) -> Any:
    with weights.parameters_on_meta():
        return _from_config(plan)


def load(plan: ModelPlan) -> Any:
    """The model with its real weights, on the host."""
    with _needing_weights(plan):
        return plan.family.model_class(plan).from_pretrained(
            plan.source.home, config=plan.config, revision=plan.source.revision, **plan.options
        )


def require_weights(plan: ModelPlan) -> None:
    """Check that there are weights, for a model that only a child can load as it goes straight to a card."""
    source = plan.source
    with _needing_weights(plan):
        options = {"revision": source.revision, "_raise_exceptions_for_missing_entries": False}
        if not any(cached_file(source.home, name, **options) for name in _WEIGHTS):
            raise OSError("it has no file of weights")


@contextmanager
def _needing_weights(plan: ModelPlan) -> Iterator[None]:
    if plan.source.is_lone_config:
        raise Refusal(f"{plan.source.name} is a config, and has no weights. {weights.ADVICE}")
    try:
        yield
    except OSError as error:
        raise weights.cannot_load(plan.source.name, error) from None


def _from_config(plan: ModelPlan) -> Any:
    with limits.building(plan.source.name):
        model = plan.family.model_class(plan).from_config(plan.config, **plan.options)
    weights.keep_precision(model, plan.dtype)
    return model
