"""An encoder of sound and a decoder of text, such as Whisper and Moonshine."""

from collections.abc import Container
from typing import Any

import torch
import transformers

from ... import Refusal
from ...subject import Inputs
from ..draft import Draft
from ..inputs.feed import Feed, InputRules
from . import seq2seq
from .speech import Speech


class TranscriptFeed(Feed):
    """`--length` is the transcript's, which only the decoder sees."""

    def __init__(self, plan: Draft, model: Any, rules: InputRules) -> None:
        super().__init__(plan, model, rules)
        self.has_text = plan.mode != "generate"
        decoder = plan.config.get_text_config(decoder=True)
        limit = getattr(plan.config, "max_target_positions", None)
        self.positions = self._longest = limit or getattr(decoder, "max_position_embeddings", None)
        if limit and (plan.new_tokens or 0) >= limit:
            raise Refusal(f"{plan.source.name} decodes at most {limit - 1} tokens. Lower --new-tokens.")

    def batch(self, size: int, length: int | None, device: str, text: torch.Tensor | None = None) -> Inputs:
        inputs, clip = super().batch(size, length, device, text), self.clip
        if self._plan.mode == "generate" and clip and clip.window and clip.seconds > clip.window:
            # The first window, as a view that keeps the whole clip on the card.
            *others, frames = inputs.pop("input_features").shape
            whole = (*others, round(frames * clip.seconds / clip.window))
            inputs["input_features"] = torch.rand(whole, dtype=self._plan.dtype, device=device)[..., :frames]
        return inputs

    def _can_feed(self, main_input: str, takes_sound: bool) -> bool:
        return takes_sound and not self.has_text

    def _vocabulary(self) -> int:
        return int(self._plan.config.get_text_config(decoder=True).vocab_size)

    def _text_inputs(self, tokens: torch.Tensor) -> Inputs:
        return {"labels" if self._plan.mode == "train" else "decoder_input_ids": tokens}

    def _targets(self, inputs: Inputs) -> Inputs:
        return {}


class SpeechSeq2Seq(Speech):
    auto_class = "AutoModelForSpeechSeq2Seq"
    table = "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES"
    priority = 15
    endings = ("ForConditionalGeneration", "ForSpeechToText", "Model")
    can_generate = True
    generates_after_input = False
    feed_class = TranscriptFeed

    def knows(self, plan: Draft) -> bool:
        if not super().knows(plan) or not plan.config.is_encoder_decoder:
            return False
        # The table also has models that speak, or write music.
        built = getattr(transformers, self.class_name(plan), None)
        return getattr(built, "main_input_name", None) != "input_ids"

    def matches(self, plan: Draft, architecture: str) -> bool:
        is_for_speech = self.is_default(plan) or architecture.endswith("ForSpeechToText")
        return is_for_speech and super().matches(plan, architecture)

    def is_default(self, plan: Draft) -> bool:
        # SeamlessM4T translates text too.
        return not seq2seq.FAMILY.knows(plan)

    def note_assumptions(self, plan: Draft, accepted: Container[str]) -> None:
        super().note_assumptions(plan, accepted)
        if plan.mode != "generate":
            plan.assume("transcript", "--length tokens", "all given to the decoder at once")


FAMILY = SpeechSeq2Seq()
