"""Decoders that predict the next token, such as Llama; and the text half of a model that sees or hears."""

from typing import Any

import transformers

from ..draft import Draft
from . import audio_language, masked, vision_language
from .base import Family


class Causal(Family):
    auto_class = "AutoModelForCausalLM"
    table = "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"
    priority = 50
    endings = ("ForCausalLM", "LMHeadModel")
    can_generate = True
    has_unused_parameters = False

    def matches(self, plan: Draft, architecture: str) -> bool:
        return super().matches(plan, architecture) or architecture == self.class_name(plan)

    def is_default(self, plan: Draft) -> bool:
        # BERT and its kin have a causal head too, which hardly anyone uses.
        is_whole = not plan.has_vision_tower and not plan.config.is_encoder_decoder
        return is_whole and not masked.FAMILY.knows(plan)

    def is_part(self, plan: Draft) -> bool:
        whole = self.class_name(plan).removesuffix("ForCausalLM") + "ForConditionalGeneration"
        return bool(plan.config.sub_configs) and hasattr(transformers, whole)

    def can_build(self, plan: Draft) -> bool:
        return self._builder(plan).knows(plan)

    def model_class(self, plan: Draft) -> Any:
        builder = self._builder(plan)
        return super().model_class(plan) if builder is self else builder.model_class(plan)

    def _builder(self, plan: Draft) -> Family:
        families = (self, vision_language.FAMILY, audio_language.FAMILY)
        return next((family for family in families if family.knows(plan)), self)

    def wants_image(self, plan: Draft) -> bool:
        return False


FAMILY = Causal()
