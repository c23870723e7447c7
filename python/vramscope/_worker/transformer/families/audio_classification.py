"""Models that give a clip one label, such as the Audio Spectrogram Transformer."""

from collections.abc import Container

from ...subject import Inputs
from ..draft import Draft
from .base import one_label_each
from .speech import Speech, sound


class AudioClassification(Speech):
    auto_class = "AutoModelForAudioClassification"
    table = "MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES"
    priority = 34
    endings = ("ForAudioClassification", "ForSequenceClassification")
    takes_any_of_its_types = True

    def targets(self, plan: Draft, inputs: Inputs, accepted: Container[str]) -> Inputs:
        return one_label_each(plan, sound(inputs))


FAMILY = AudioClassification()
