"""Image classifiers, such as ViT and ResNet."""

from collections.abc import Container

from ...subject import Inputs
from ..draft import Draft
from . import masked
from .base import Family, one_label_each


class Vision(Family):
    auto_class = "AutoModelForImageClassification"
    table = "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES"
    priority = 60
    endings = ("ForImageClassification",)

    def is_default(self, plan: Draft) -> bool:
        # CLIP and Perceiver can classify too, but that is not what they are mostly used for.
        return not plan.has_vision_tower and not masked.FAMILY.knows(plan)

    def targets(self, plan: Draft, inputs: Inputs, accepted: Container[str]) -> Inputs:
        return one_label_each(plan, inputs["pixel_values"])

    def note_assumptions(self, plan: Draft, accepted: Container[str]) -> None:
        """Its loss leaves nothing to choose."""


FAMILY = Vision()
