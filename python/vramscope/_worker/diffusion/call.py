"""The arguments for a pipeline's `__call__`, worked out from its signature."""

from __future__ import annotations

import inspect
import re
from typing import Any

from PIL import Image

from ..._protocol import facts
from ..._protocol.job import Media, Scale
from .. import USE_RUN, Refusal
from ..subject import Inputs
from . import prompts, rehearsal, scales
from .plan import PipelinePlan

_FRAMES = ("num_frames", "frames", "video_length")
#: For a pipeline that takes no prompts, whose number would set the batch.
_BATCH = ("batch_size", "num_images_per_prompt", "num_videos_per_prompt")
#: The pictures that a pipeline may start from. Their default is None even where they are needed, so the
#: name of the pipeline has to tell.
_PICTURES = {
    "image": "Img2Img|Inpaint|Image(2|To)|I2V|ToWorld|Edit|Layered|Kontext|Fill|Pix2Pix|Depth|Control|"
    "Adapter|Upscale|SuperResolution|Refiner",
    "mask_image": "Inpaint|Fill",
    "control_image": "Control",
    "video": "VideoToVideo",
}
#: The size of an input image, and the length of an input video, where the pipeline suggests none.
_USUAL_SIZE, _USUAL_FRAMES = 1024, 49
#: Pipelines prepare positions, pictures and prompts in RAM, however little of it the weights take.
MAX_PIXELS, MAX_INPUT_PIXELS, MAX_TOKENS = 1 << 30, 1 << 26, 1 << 22


class Call:
    def __init__(self, plan: PipelinePlan, pipeline: Any) -> None:
        self._plan, self._name = plan, plan.index.name
        parameters = inspect.signature(pipeline.__call__).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.defaults = {each.name: None if each.default is each.empty else each.default for each in named}
        required = {each.name for each in named if each.default is each.empty}
        self.pictures = [
            name
            for name, needed_by in _PICTURES.items()
            if name in required or (name in self.defaults and re.search(needed_by, self._name))
        ]
        self._frames_name = next((name for name in _FRAMES if name in self.defaults), None)
        self._check(required)
        self._tokens = self._longest_prompt()

        denoiser = getattr(pipeline, plan.index.denoisers[0])
        self.scales: list[Scale] = []
        if "height" in self.defaults or self.pictures:
            self.scales.append(scales.sizes(pipeline, denoiser))
        if self._frames_name or "video" in self.pictures:
            self.scales.append(scales.frames(pipeline, denoiser))

        side = scales.native_size(pipeline, denoiser) or _USUAL_SIZE
        own = rehearsal.variables(pipeline, self._basics(1, (side, side), _USUAL_FRAMES))
        self.size = self._size(own, side) if self._has("size") else None
        self.frames = self._frames(own) if self._has("frames") else None
        self.steps = plan.job.inference_steps or _number(own.get("num_inference_steps"))
        #: Whether it uses classifier-free guidance. Some models take the guidance as an input instead.
        self.is_guided = _is_guided(pipeline, own)
        self._note_rounding(rehearsal.variables(pipeline, self.inputs(1)))
        self._note_inputs()

    @property
    def media(self) -> Media:
        width, height = self.size or (None, None)
        return Media(image_size=width, image_height=height if height != width else None, frames=self.frames)

    def inputs(self, batch: int) -> Inputs:
        width, height = self.size or (0, 0)
        self._check_limits(batch, width * height, self.frames or 1)
        wanted = {
            "width": width,
            "height": height,
            self._frames_name: self.frames,
            "num_inference_steps": self.steps,
            # Each of these would bring any size back to about the default.
            "use_resolution_binning": False,
            "max_area": width * height,
        }
        sizes = {name: value for name, value in wanted.items() if name in self.defaults and value is not None}
        return {**self._basics(batch, (width, height), self.frames or 1), **sizes}

    @staticmethod
    def batch_of(inputs: Inputs) -> int:
        listed = inputs.get("prompt") or inputs.get("class_labels")
        return len(listed) if listed else int(next((inputs[name] for name in _BATCH if name in inputs), 1))

    def _basics(self, batch: int, size: tuple[int, int], frames: int) -> Inputs:
        """All that the pipeline cannot do without."""
        inputs: Inputs = {"output_type": "pt"}
        # Some pipelines ignore `num_videos_per_prompt`, but none ignores a prompt.
        if "prompt" in self.defaults:
            inputs["prompt"] = [prompts.text(self._tokens)] * batch
        elif "class_labels" in self.defaults and "batch_size" not in self.defaults:
            inputs["class_labels"] = [0] * batch
        elif name := next((name for name in _BATCH if name in self.defaults), None):
            inputs[name] = batch
        if (_number(self.defaults.get("true_cfg_scale")) or 0) > 1:
            # Without it, the guidance that is on by default would be skipped.
            inputs["negative_prompt"] = inputs.get("prompt")
        for name in self.pictures:
            picture = Image.new("RGB", size, "white")
            inputs[name] = [picture] * frames if name == "video" else picture
        return {name: value for name, value in inputs.items() if name in self.defaults}

    def _has(self, axis: str) -> bool:
        return any(scale.axis == axis for scale in self.scales)

    def _check(self, required: set[str]) -> None:
        if lacking := sorted(required - {"prompt", "class_labels", *self.pictures}):
            raise Refusal(f"{self._name} needs `{lacking[0]}`, which is no prompt or picture. {USE_RUN}.")
        if not (self.pictures or self.defaults.keys() & {"height", "class_labels", "batch_size"}):
            raise Refusal(f"{self._name} makes neither images nor video. {USE_RUN}.")
        if self._plan.job.inference_steps and "num_inference_steps" not in self.defaults:
            raise Refusal(f"{self._name} has a fixed number of steps. Drop --inference-steps.")

    def _check_limits(self, batch: int, area: int, frames: int) -> None:
        given = area * (frames if "video" in self.pictures else bool(self.pictures))
        for count, limit, what, flags in (
            (area * frames, MAX_PIXELS, "pixels in one output", "--image-size or --frames"),
            (given, MAX_INPUT_PIXELS, "pixels in the input", "--image-size or --frames"),
            (batch * self._tokens * ("prompt" in self.defaults), MAX_TOKENS, "tokens of prompts", "--batch"),
        ):
            if count > limit:
                raise Refusal(f"that makes {count} {what}, and the limit is {limit}. Lower {flags}.")

    def _longest_prompt(self) -> int:
        index = self._plan.index
        limits = [prompts.limit(index, name) for name in index.helpers if "tokenizer" in name]
        return int(_number(self.defaults.get("max_sequence_length")) or max(limits, default=512))

    def _size(self, own: dict[str, Any], side: int) -> tuple[int, int]:
        media = self._plan.job.media
        if media.image_size:
            return media.image_size, media.image_height or media.image_size
        width, height = (int(_number(own.get(name)) or side) for name in ("width", "height"))
        reason = "the pipeline's default" if own.get("width") else "usual for this model"
        self._plan.assume("--image-size", width if width == height else f"{width}x{height}", reason)
        return width, height

    def _frames(self, own: dict[str, Any]) -> int:
        if given := self._plan.job.media.frames:
            return given
        default = _number(own.get(self._frames_name or ""))
        reason = "the pipeline's default" if default else "the pipeline has no default"
        return int(self._plan.assume("--frames", default or _USUAL_FRAMES, reason))

    def _note_rounding(self, used: dict[str, Any]) -> None:
        width, height = self.size or (None, None)
        for name, asked in (("width", width), ("height", height), (self._frames_name or "", self.frames)):
            if asked and (value := _number(used.get(name))) and value != asked:
                self._plan.facts.append(facts.size_rounded(name=name, asked=asked, used=int(value)))

    def _note_inputs(self) -> None:
        assume = self._plan.assume
        if "prompt" in self.defaults:
            assume(
                "prompt", f"{self._tokens} tokens", "the longest by default, and one for each of the batch"
            )
        if self.pictures:
            assume("input", ", ".join(self.pictures), "of the same size, and shared by the batch")
        elif "image" in self.defaults:
            assume("input", "no image", "this pipeline can take some, and then needs more")
        if self.defaults.get("use_resolution_binning"):
            assume("resolution binning", "off", "so that it works at the size that is given")


def _is_guided(pipeline: Any, variables: dict[str, Any]) -> bool:
    names = ("do_classifier_free_guidance", "do_true_cfg")
    return any(variables.get(name) or getattr(pipeline, name, False) for name in names)


def _number(value: Any) -> Any:
    return value if isinstance(value, int | float) else None
