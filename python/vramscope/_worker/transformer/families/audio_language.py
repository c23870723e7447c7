"""Decoders that take sound among their tokens, such as Qwen2-Audio and Voxtral."""

from typing import Any

import transformers

from ..draft import Draft
from .base import Family, model_types

#: transformers has no class for these alone, and files each under one of two others.
_AUTO_CLASSES = {
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES": "AutoModelForSeq2SeqLM",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES": "AutoModelForSpeechSeq2Seq",
}


class AudioLanguage(Family):
    auto_class = "AutoModelForSeq2SeqLM"
    priority = 12
    endings = ("ForConditionalGeneration",)
    takes_any_of_its_types = True
    can_generate = True
    wants_audio = True

    def knows(self, plan: Draft) -> bool:
        listens = any(hasattr(plan.config, name) for name in ("audio_token_id", "audio_token_index"))
        return listens and self.model_class(plan) is not None

    def model_class(self, plan: Draft) -> Any:
        names = (
            name for table, name in _AUTO_CLASSES.items() if plan.config.model_type in model_types(table)
        )
        return next((getattr(transformers, name) for name in names), None)


FAMILY = AudioLanguage()
