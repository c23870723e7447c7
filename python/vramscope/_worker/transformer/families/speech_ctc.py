"""Speech recognisers that label each frame, such as wav2vec2, HuBERT and Parakeet."""

import math

from ...subject import Inputs
from ..inputs.feed import Feed
from .speech import Speech, sound

#: A vocabulary of up to this many holds letters, and a larger one holds pieces of words.
_MAX_ALPHABET = 256
#: How many of each there are in a second of brisk speech.
_LETTERS, _PIECES = 16, 6


class CtcFeed(Feed):
    @property
    def _labels_per_second(self) -> int:
        return _LETTERS if self._vocabulary() <= _MAX_ALPHABET else _PIECES

    def note_assumptions(self, random_text: bool) -> None:
        super().note_assumptions(random_text)
        if self._plan.mode == "train":
            self._plan.assume("labels", f"{self._labels_per_second} for each second", "as in brisk speech")

    def _targets(self, inputs: Inputs) -> Inputs:
        if self._plan.mode != "train" or self.clip is None:
            return {}
        clips, length = sound(inputs), math.ceil(self.clip.seconds * self._labels_per_second)
        return {"labels": self._random_tokens(len(clips), length, clips.device).to(clips.device)}


class SpeechCtc(Speech):
    auto_class = "AutoModelForCTC"
    table = "MODEL_FOR_CTC_MAPPING_NAMES"
    priority = 32
    endings = ("ForCTC",)
    takes_any_of_its_types = True
    feed_class = CtcFeed


FAMILY = SpeechCtc()
