"""Decoders that take images among their tokens, such as LLaVA and Qwen-VL."""

from ..draft import Draft
from .base import Family


class VisionLanguage(Family):
    auto_class = "AutoModelForImageTextToText"
    table = "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"
    priority = 10
    endings = ("ForConditionalGeneration", "ForImageTextToText")
    can_generate = True

    def matches(self, plan: Draft, architecture: str) -> bool:
        return plan.has_vision_tower and super().matches(plan, architecture)

    def is_default(self, plan: Draft) -> bool:
        return plan.has_vision_tower

    def prompts_with_image(self, plan: Draft) -> bool:
        return True


FAMILY = VisionLanguage()
