"""What the families that take sound alone have in common."""

from collections.abc import Container
from typing import Any

import transformers

from ...subject import Inputs
from ..draft import Draft
from .base import Family


def sound(inputs: Inputs) -> Any:
    return inputs["input_values"] if "input_values" in inputs else inputs["input_features"]


class Speech(Family):
    def adjust_config(self, plan: Draft) -> None:
        """Training skips layers at random. Sooner or later a step skips none, and that one is the peak."""
        parts = [
            each for each in vars(plan.config).values() if isinstance(each, transformers.PretrainedConfig)
        ]
        rates = [
            (config, name)
            for config in (plan.config, *parts)
            for name, rate in vars(config).items()
            if name.endswith("layerdrop") and rate
        ]
        if plan.mode == "train" and rates:
            plan.assume("layerdrop", "0", "the peak comes in a step that drops no layer")
            for config, name in rates:
                setattr(config, name, 0.0)

    def note_assumptions(self, plan: Draft, accepted: Container[str]) -> None:
        if plan.mode == "train" and not plan.job.lora and hasattr(plan.config, "conv_stride"):
            plan.assume("feature encoder", "trained", "`freeze_feature_encoder` would take less")
