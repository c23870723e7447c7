"""Makes a batch of a model's inputs."""

from __future__ import annotations

import inspect
from collections.abc import Container
from typing import Any

import torch

from ...._protocol import facts
from ...._protocol.job import Media, Scale
from ... import USE_RUN, Refusal
from ...subject import Inputs
from ..draft import Draft
from . import audio, images, layouts, processors
from .sample import MAX_HOST_ELEMENTS, Sample

_POSITION_TABLES = ("wpe", "position_embedding", "position_embeddings", "embed_positions")
_OTHER_TOWERS = ("vis", "image", "audio")
_SOUND = ("input_values", "input_features", "audio_input_features", "audio_input_ids")
_PICTURES = ("pixel_values", "image_pixel_values", "image_patches", "flattened_patches")
_MARKS = ("vision_start_token_id", "video_token_id")


class InputRules:
    """The part of a family that says which inputs its models get. The defaults suit a model of text."""

    #: Whether generated tokens follow the input in one sequence, and so use up its positions.
    generates_after_input = True
    #: Whether a model of text that can also take audio gets it unasked.
    wants_audio = False

    @property
    def task(self) -> str:
        return type(self).__module__.rpartition(".")[2].replace("_", "-")

    def wants_image(self, plan: Draft) -> bool:
        """Whether a model that can take an image gets one."""
        return True

    def prompts_with_image(self, plan: Draft) -> bool:
        """Whether an image goes through a processor to a language model."""
        return plan.token("image") is not None

    def targets(self, plan: Draft, inputs: Inputs, accepted: Container[str]) -> Inputs:
        """What the mode needs beside `inputs`, such as labels. `forward` takes the names in `accepted`."""
        return {"labels": inputs["input_ids"]} if plan.mode == "train" else {}


class Feed:
    def __init__(self, plan: Draft, model: Any, rules: InputRules) -> None:
        self._plan, self._rules, self._class_name = plan, rules, type(model).__name__
        #: The names that the model's `forward` takes.
        self.accepted = inspect.signature(model.forward).parameters
        main_input = getattr(model, "main_input_name", "input_ids")
        takes_sound = any(name in self.accepted for name in _SOUND)
        self.has_text = main_input == "input_ids" or "input_ids" in self.accepted
        if not self._can_feed(main_input, takes_sound):
            raise Refusal(
                f"{plan.architecture or self._class_name} takes {main_input}, which the task "
                f"{rules.task} does not feed. {USE_RUN}, or another --task."
            )
        with processors.single_threaded():
            self.image = self._image()
            self.clip = self._clip() if takes_sound else None
        self._samples: list[Sample] = [each.sample for each in (self.image, self.clip) if each]
        self._prompt = [token for sample in self._samples for token in sample.prompt]
        new_tokens = plan.new_tokens if self._rules.generates_after_input else None
        #: The tokens that a sequence has beyond its `--length`.
        self.added_tokens = len(self._prompt) + (new_tokens or 0)
        self._longest = _longest(model) if self.has_text else None
        #: The longest sequence that the model was made for.
        self.positions: int | None = self._longest or getattr(
            model.config.get_text_config(), "max_position_embeddings", None
        )

    @property
    def media(self) -> Media:
        height, width = self.image.size if self.image else (None, None)
        return Media(
            image_size=width,
            image_height=height if height != width else None,
            audio_seconds=self.clip.seconds if self.clip else None,
        )

    @property
    def scales(self) -> list[Scale]:
        most = self._longest and max(self._longest - self.added_tokens, 1)
        scales = [Scale("length", least=1, step=1, most=most)] if self.has_text else []
        return scales + [each.scale for each in (self.image, self.clip) if each]

    def _can_feed(self, main_input: str, takes_sound: bool) -> bool:
        if main_input in ("input_ids", "pixel_values"):
            return True
        return takes_sound and "decoder_input_ids" not in self.accepted

    def _image(self) -> images.Image | None:
        plan = self._plan
        can_see = getattr(plan.config, "vision_config", True) is not None
        if can_see and "pixel_values" in self.accepted and self._rules.wants_image(plan):
            kind = images.ImagePrompt if self._rules.prompts_with_image(plan) else images.Image
            return kind(plan, self.accepted)
        if plan.job.media.image_size:
            raise Refusal(
                f"{plan.source.name} takes no images for the task {self._rules.task}. Drop --image-size."
            )
        if can_see and not plan.job.task and any(name in self.accepted for name in _PICTURES):
            plan.facts.append(facts.images_not_fed(class_name=self._class_name))
        return None

    def _clip(self) -> audio.Clip | None:
        plan, advice = self._plan, "Add --audio-seconds to feed it"
        if getattr(plan.config, "audio_config", True) is None:
            return None
        is_needed = bool(plan.job.media.audio_seconds) or not self.has_text
        if is_needed or self._rules.wants_audio:
            try:
                return (audio.ClipPrompt if self.has_text else audio.Clip)(plan, self.accepted)
            except processors.Unavailable as problem:
                advice = f"Its audio cannot be made here: {problem.cause}. {problem.advice}"
        if is_needed:
            raise Refusal(f"{self._class_name} takes audio. {advice}.")
        plan.facts.append(facts.audio_not_fed(class_name=self._class_name, advice=advice))
        return None

    def note_assumptions(self, random_text: bool) -> None:
        plan = self._plan
        if self.has_text and random_text:
            plan.assume("inputs", "random tokens", "with no padding")
        if self.image and (prompt := self.image.sample.prompt):
            tiles = layouts.count_tiles(self.image.sample.arguments)
            tokens = prompt.count(plan.token("image") or 0)
            reason = f"{tiles} tiles, " * (tiles > 1) + f"{tokens} tokens ahead of --length"
            if marks := len(prompt) - tokens:
                reason += f", and {marks} around them"
            plan.assume("images", "one for each sequence", f"{reason}; --task causal feeds none")
        if self.clip and (tokens := len(self.clip.sample.prompt)):
            plan.assume("audio", "one clip for each sequence", f"{tokens} tokens ahead of --length")

    def batch(self, size: int, length: int | None, device: str, text: torch.Tensor | None = None) -> Inputs:
        """Make a batch. With no `text`, its tokens are random."""
        inputs: Inputs = {}
        if length is not None:
            tokens = self._random_tokens(size, length, device) if text is None else text
            inputs = self._text_inputs(self._with_prompt(tokens, device).to(device))
        for sample in self._samples:
            inputs |= sample.batch(size, self._plan.dtype, device)
        if "cross_attention_mask" in self.accepted and "aspect_ratio_mask" in inputs:
            # Each token attends to each tile that is not padding.
            tokens = inputs["input_ids"].shape[1]
            inputs["cross_attention_mask"] = inputs["aspect_ratio_mask"][:, None].repeat(1, tokens, 1, 1)
        return inputs | self._targets(inputs)

    def _targets(self, inputs: Inputs) -> Inputs:
        return self._rules.targets(self._plan, inputs, self.accepted)

    def _random_tokens(self, size: int, length: int, device: str) -> torch.Tensor:
        """Tokens from the middle of the vocabulary, since the special ones are at its ends."""
        vocabulary = self._vocabulary()
        drawn_on = "cpu" if size * length <= MAX_HOST_ELEMENTS else device
        return torch.randint(vocabulary // 4, max(vocabulary * 3 // 4, 1), (size, length), device=drawn_on)

    def _vocabulary(self) -> int:
        return int(self._plan.config.get_text_config().vocab_size)

    def _with_prompt(self, tokens: torch.Tensor, device: str) -> torch.Tensor:
        config = self._plan.config
        placeholders = map(self._plan.token, ("image", "audio"))
        for special in (*placeholders, *(getattr(config, name, None) for name in _MARKS)):
            if special is not None:
                tokens.masked_fill_(tokens == special, 0)
        if not self._prompt:
            return tokens
        if len(tokens) * len(self._prompt) > MAX_HOST_ELEMENTS:
            tokens = tokens.to(device)
        return torch.cat([tokens.new_tensor(self._prompt).expand(len(tokens), -1), tokens], dim=1)

    def _text_inputs(self, tokens: torch.Tensor) -> Inputs:
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        placeholder = self._plan.token("image")
        for name in ("token_type_ids", "mm_token_type_ids"):
            if placeholder is not None and name in self.accepted:
                inputs[name] = (tokens == placeholder).long()
        return inputs


def _longest(model: Any) -> int | None:
    """The tokens that a learnt table of positions has room for. Past its end a real card fails."""
    for path, table in model.named_modules():
        is_for_text = path.endswith(_POSITION_TABLES) and not any(word in path for word in _OTHER_TOWERS)
        if is_for_text and isinstance(table, torch.nn.Embedding) and "Sinusoidal" not in type(table).__name__:
            skipped = getattr(table, "offset", 0) if table.padding_idx is None else table.padding_idx + 1
            return table.num_embeddings - skipped
    return None
