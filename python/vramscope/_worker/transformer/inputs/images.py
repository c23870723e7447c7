"""An image for each sequence: from the model's own processor where it can be had, or else from its config."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any

from ...._agent import environment
from ...._protocol import facts
from ...._protocol.job import Scale
from ... import Refusal
from ..draft import Draft
from . import layouts, processors
from .layouts import Layout, Size
from .processors import Unavailable
from .sample import Sample

#: The side of an image for a config that states none: a classifier's, and a vision-language model's.
_USUAL_SIDE, _USUAL_GRID_SIDE = 224, 448
#: The longest side that a processor is given, since its work takes RAM. They scale a larger image down.
_MAX_PROCESSED_SIDE = 4096


def fit_tower(plan: Draft, is_prompt: bool) -> None:
    """Build a tower that takes one size for the size that was asked for, unless a processor will resize."""
    config, media = plan.config, plan.job.media
    tower = getattr(config, "vision_config", None)
    made_for = getattr(tower, "image_size", None)
    if tower is None or not isinstance(made_for, int) or not media.image_size:
        return
    takes_any_size = hasattr(tower, "spatial_merge_size") or tower.model_type == "pixtral"
    if takes_any_size or media.image_size == made_for or media.image_height not in (None, media.image_size):
        return
    if is_prompt and (media.image_size < made_for or layouts.cuts_tiles(config) or _has_settings(plan)):
        return
    tower.image_size = media.image_size
    plan.facts.append(facts.tower_resized(made_for=made_for, pixels=media.image_size))


def _has_settings(plan: Draft) -> bool:
    try:
        return bool(processors.settings(plan, "image_processor"))
    except Unavailable:
        return False


class Image:
    """The input of a model such as a classifier, which gets just the pixels that were asked for."""

    def __init__(self, plan: Draft, accepted: Container[str]) -> None:
        self._plan, self._accepted, self._layout = plan, accepted, Layout(plan.config, accepted)
        media, layout = plan.job.media, self._layout
        width = (
            media.image_size or layout.side or (_USUAL_GRID_SIDE if layout.takes_any_size else _USUAL_SIDE)
        )
        self.size = Size(media.image_height or width, width)
        if min(self.size) < layout.step:
            raise Refusal(
                f"this model cuts an image into squares of {layout.step} pixels. Raise --image-size."
            )
        self.scale = Scale("size", layout.step, layout.step)
        self.sample = self._make()
        if not media.image_size:
            plan.assume("--image-size", str(self.size), "the config's" if layout.side else "a usual size")

    def _make(self) -> Sample:
        plan, size = self._plan, self.size
        is_flexible = self._layout.takes_any_size or "interpolate_pos_encoding" in self._accepted
        if size.height != size.width and plan.has_vision_tower and not is_flexible:
            raise Refusal(f"{plan.source.name} takes square images. Give --image-size one number.")
        return Sample(self._layout.arguments(self._on_the_grid()))

    def _on_the_grid(self) -> Size:
        step = self._layout.step
        if not self._layout.takes_any_size:
            return self.size
        nearest = Size(*(round(side / step) * step for side in self.size))
        return self._resized(nearest, f"the nearest multiple of {step}")

    def _resized(self, size: Size, reason: str) -> Size:
        if size != self.size:
            self._plan.assume("image", f"{size} pixels", f"{reason}, as its processor has it")
        return size


class ImagePrompt(Image):
    """An image that a language model takes among its tokens. A processor resizes or tiles it."""

    def _make(self) -> Sample:
        settings: dict[str, Any] = {}
        token = self._plan.token("image")
        if hasattr(self._plan.config, "image_token_id") and token is None:
            self._plan.facts.append(facts.no_image_token())
        try:
            settings = processors.settings(self._plan, "image_processor")
            if self._layout.has_budget:
                return self._layout.with_prompt(self._guessed(settings), token)
            if environment.missing("PIL"):
                raise _lacks_packages()
            return self._processed(settings)
        except Unavailable as problem:
            advice = problem.advice
            if not settings and environment.missing("PIL", "torchvision"):
                advice += f". {_lacks_packages().advice}"
            what, guess = "image's tiles and tokens", "guessed from the config"
            self._plan.facts.append(
                facts.input_guessed(what=what, guess=guess, cause=problem.cause, advice=advice)
            )
            return self._layout.with_prompt(self._guessed(settings), token)

    def _processed(self, settings: dict[str, Any]) -> Sample:
        plan, token = self._plan, self._plan.token("image")
        self.scale = Scale("size", self._layout.step, self._layout.step, _MAX_PROCESSED_SIDE)
        if max(self.size) > _MAX_PROCESSED_SIDE:
            plan.facts.append(facts.image_scaled_down(pixels=_MAX_PROCESSED_SIDE))
        try:
            if token is not None:
                return self._by_whole_processor(processors.whole(plan), token)
        except Unavailable as problem:
            processors.note_guess(plan, "image tokens", "counted from the config", problem)
        arguments = self._by_image_processor(processors.image_processor(plan, settings))
        with processors.running():
            return self._layout.with_prompt(arguments, token)

    def _by_whole_processor(self, processor: Any, token: int) -> Sample:
        config = self._plan.config
        with processors.running():
            around = (getattr(config, f"vision_{end}_token_id", None) for end in ("start", "end"))
            start, end = ("" if each is None else processor.tokenizer.decode(each) for each in around)
            mark = getattr(processor, "image_token", None) or processor.tokenizer.decode(token)
            # BLIP-2's processor puts the image's tokens in front by itself.
            text = "" if getattr(config, "num_query_tokens", None) else f"{start}{mark}{end}"
            _skip_arithmetic(processor.image_processor)
            outputs = processor(text=[text], images=[[self._blank()]], return_tensors="pt")
        return processors.prompted(outputs, self._accepted, token)

    def _by_image_processor(self, processor: Any) -> dict[str, Any]:
        with processors.running():
            _skip_arithmetic(processor)
            # The whole processor would ask for this.
            if hasattr(processor, "crop_to_patches") and layouts.cuts_tiles(self._plan.config):
                processor.crop_to_patches = True
            options = (
                {"patch_size": self._layout.step} if type(processor).__name__.startswith("Pixtral") else {}
            )
            outputs = processor(images=[self._blank()], return_tensors="pt", **options)
        return Sample.of(outputs, self._accepted).arguments

    def _guessed(self, settings: dict[str, Any]) -> dict[str, Any]:
        layout, size = self._layout, self.size
        if layout.has_budget:
            self._plan.assume(
                "image", "the most tokens", "its processor scales and pads every image to those"
            )
            return layout.filling_budget(settings)
        if layouts.cuts_tiles(self._plan.config):
            return layout.arguments(size, self._default_tiles() or layout.usual_tiles(size, settings))
        if layout.side and not layout.takes_any_size:
            return layout.arguments(self._resized(Size(layout.side, layout.side), "its vision tower's size"))
        return layout.arguments(self._on_the_grid())

    def _default_tiles(self) -> int | None:
        """How many tiles the processor's class would cut, for a model that chooses by the image's shape."""
        side = self._layout.side
        if self._plan.config.model_type not in layouts.MOST_TILES or environment.missing("PIL"):
            return None
        try:
            processor = processors.image_processor(self._plan, {"size": {"height": side, "width": side}})
            return layouts.count_tiles(self._by_image_processor(processor))
        except Unavailable:
            return None

    def _blank(self) -> Any:
        import PIL.Image

        shrink = max(max(self.size) / _MAX_PROCESSED_SIDE, 1)
        height, width = (math.ceil(side / shrink) for side in self.size)
        return PIL.Image.new("RGB", (width, height), "gray")


def _skip_arithmetic(image_processor: Any) -> None:
    """Pixels that stay bytes take a quarter of the RAM, and have the same shapes."""
    image_processor.do_rescale = image_processor.do_normalize = False


def _lacks_packages() -> Unavailable:
    command = environment.install_command("pillow", "torchvision")
    return Unavailable("it needs Pillow", f"Install Pillow and torchvision: {command}")
