"""An encoder and a decoder, such as T5."""

from collections.abc import Container

from ...subject import Inputs
from ..draft import Draft
from .base import Family


class Seq2Seq(Family):
    auto_class = "AutoModelForSeq2SeqLM"
    table = "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"
    priority = 20
    can_generate = True
    generates_after_input = False

    def matches(self, plan: Draft, architecture: str) -> bool:
        return self.is_default(plan) and "Encoder" not in architecture

    def is_default(self, plan: Draft) -> bool:
        return bool(plan.config.is_encoder_decoder)

    def targets(self, plan: Draft, inputs: Inputs, accepted: Container[str]) -> Inputs:
        if plan.mode in ("train", "generate"):
            return super().targets(plan, inputs, accepted)
        return {"decoder_input_ids": inputs["input_ids"]}

    def note_assumptions(self, plan: Draft, accepted: Container[str]) -> None:
        super().note_assumptions(plan, accepted)
        if plan.mode != "generate":
            plan.assume("target length", "--length", "the same as the input")


FAMILY = Seq2Seq()
