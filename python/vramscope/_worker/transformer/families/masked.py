"""Encoders that fill in masked tokens, such as BERT."""

from ..draft import Draft
from . import speech_ctc
from .base import Family


class Masked(Family):
    auto_class = "AutoModelForMaskedLM"
    table = "MODEL_FOR_MASKED_LM_MAPPING_NAMES"
    priority = 40
    endings = ("ForMaskedLM", "WithLMHeadModel", "ForPreTraining")

    def knows(self, plan: Draft) -> bool:
        # transformers 4 lists wav2vec2 here, which has no tokens to mask.
        return super().knows(plan) and not speech_ctc.FAMILY.knows(plan)


FAMILY = Masked()
