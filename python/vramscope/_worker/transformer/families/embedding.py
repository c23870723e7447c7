"""Any model without its head, such as a sentence encoder or CLIP."""

from collections.abc import Container
from typing import Any

import transformers

from ...subject import Inputs
from ..draft import Draft
from . import causal
from .base import Family

_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")


class Embedding(Family):
    auto_class = "AutoModel"
    table = "MODEL_MAPPING_NAMES"
    priority = 100

    def matches(self, plan: Draft, architecture: str) -> bool:
        """It takes a base model, and any head that is known to go on one."""
        # For the likes of Moshi and MusicGen, the base model is the decoder alone.
        if architecture.endswith("ForConditionalGeneration") and causal.FAMILY.knows(plan):
            return False
        # A model with code of its own may call itself anything.
        return (
            bool(plan.remote_classes) or hasattr(transformers, architecture) or architecture.endswith(_HEADS)
        )

    def is_default(self, plan: Draft) -> bool:
        return not (plan.config.is_encoder_decoder and causal.FAMILY.knows(plan))

    def model_class(self, plan: Draft) -> Any:
        if plan.config.is_encoder_decoder and plan.config.model_type.endswith("t5"):
            return transformers.AutoModelForTextEncoding
        return super().model_class(plan)

    def wants_image(self, plan: Draft) -> bool:
        # A vision-language model embeds text alone, unless an image is asked for.
        return bool(plan.job.media.image_size) or plan.token("image") is None

    def targets(self, plan: Draft, inputs: Inputs, accepted: Container[str]) -> Inputs:
        return {"return_loss": True} if plan.mode == "train" and "return_loss" in accepted else {}

    def note_assumptions(self, plan: Draft, accepted: Container[str]) -> None:
        if plan.mode == "train" and "return_loss" not in accepted:
            plan.assume("loss", "the mean output", "the model has no head")

    def loss(self, outputs: Any, inputs: Inputs) -> Any:
        return outputs.loss if "return_loss" in inputs else outputs[0].mean()


FAMILY = Embedding()
