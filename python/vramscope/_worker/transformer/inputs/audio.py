"""A clip of sound for each sequence, as the model's feature extractor would give it."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch
import transformers

from ...._protocol import facts
from ...._protocol.job import Scale
from ... import Refusal
from ..draft import Draft
from . import processors
from .sample import Sample

_USUAL_SECONDS = 30.0
_MIN_SECONDS, _MAX_SECONDS = 0.1, 24 * 3600
#: A longer clip is not made, which would take RAM. Its shapes follow from those of shorter ones.
_MAX_HOST_SECONDS = 40
#: The longest clip that a whole processor is given.
_MAX_PROCESSED_SECONDS = 600
#: Every extractor makes a whole number of frames from this many seconds.
_PERIOD = 10
#: The model types for which transformers names no extractor, or one that they cannot use.
_EXTRACTORS = {
    "wav2vec2-bert": "SeamlessM4TFeatureExtractor",
    "moonshine_streaming": "Wav2Vec2FeatureExtractor",
    "musicflamingo": "WhisperFeatureExtractor",
    "qwen2_audio": "WhisperFeatureExtractor",
}
#: For language models that listen through Whisper's encoder, the tokens that a window becomes, given how
#: many of the encoder's 1500 positions hold sound.
_TOKENS: dict[str, Callable[[int], int]] = {
    **dict.fromkeys(("qwen2_audio", "audioflamingo3", "musicflamingo"), lambda positions: positions // 2),
    "glmasr": lambda positions: positions // 4,
    "voxtral": lambda _: 1500 // 4,
}


class Clip:
    """The input of a model that takes sound alone. `accepted` has the names that its `forward` takes."""

    def __init__(self, plan: Draft, accepted: Container[str]) -> None:
        self._plan, self._accepted = plan, accepted
        self.seconds = plan.job.media.audio_seconds or _USUAL_SECONDS
        if not _MIN_SECONDS <= self.seconds <= _MAX_SECONDS:
            raise Refusal(f"a clip lasts from {_MIN_SECONDS} to {_MAX_SECONDS} s. Change --audio-seconds.")
        #: The most seconds that the model takes at once, if it has a limit.
        self.window: float | None = None
        self.sample = self._make()
        if not plan.job.media.audio_seconds:
            plan.assume("--audio-seconds", f"{self.seconds:g}", "the default")

    @property
    def scale(self) -> Scale:
        return Scale("audio-seconds", least=1, step=1, most=int(self.window or _MAX_SECONDS))

    def _make(self) -> Sample:
        extractor = _extractor(self._plan)
        self.window = _window(extractor)
        if self.window:
            self.seconds = self._plan.job.media.audio_seconds or min(self.seconds, self.window)
            self._note_window(self.window, batches_windows=hasattr(extractor, "max_audio_clip_s"))
        seconds = min(self.seconds, self.window or math.inf)
        periods = max(math.ceil((seconds - _MAX_HOST_SECONDS) / _PERIOD), 0)
        sample = self._extract(extractor, seconds - periods * _PERIOD)
        if not any(tensor.is_floating_point() for tensor in sample.arguments.values()):
            raise processors.Unavailable(
                f"the model takes nothing that {type(extractor).__name__} makes", "Check its files"
            )
        if periods:
            shorter = self._extract(extractor, seconds - (periods + 1) * _PERIOD).arguments
            for name, tensor in sample.arguments.items():
                sizes = zip(tensor.shape, shorter[name].shape, strict=True)
                shape = [size + periods * (size - before) for size, before in sizes]
                sample.arguments[name] = torch.empty(shape, dtype=tensor.dtype, device="meta")
        return sample

    def _extract(self, extractor: Any, seconds: float) -> Sample:
        with processors.running():
            rate = extractor.sampling_rate
            outputs = extractor(_noise(seconds, rate), sampling_rate=rate, return_tensors="pt")
        return Sample.of(outputs, self._accepted)

    def _note_window(self, window: float, batches_windows: bool) -> None:
        plan, windows = self._plan, math.ceil(self.seconds / window)
        advice = f"To run a clip's {windows} windows side by side, multiply --batch by {windows}."
        if windows == 1:
            if self.seconds < window and not batches_windows:
                plan.assume("audio", f"padded to {window:g} s", "as its processor has it")
        elif batches_windows:
            raise Refusal(f"{plan.source.name} hears {window:g} s at a time. Lower --audio-seconds. {advice}")
        else:
            plan.facts.append(
                facts.clip_cut(window=window, windows=windows, is_generating=plan.mode == "generate")
            )


class ClipPrompt(Clip):
    """A clip that a language model takes among its tokens."""

    def _make(self) -> Sample:
        token = self._plan.token("audio")
        if token is None:
            raise processors.Unavailable("its config names no token for audio", "Use `vramscope run`")
        count = _TOKENS.get(self._plan.config.model_type)
        return self._in_windows(token, count) if count else self._processed(token)

    def _in_windows(self, token: int, count: Callable[[int], int]) -> Sample:
        """Cut the clip into windows, which the encoder takes as one batch."""
        extractor = _extractor(self._plan)
        window, seconds = extractor.chunk_length, self.seconds
        if self._plan.config.model_type == "qwen2_audio":
            self.window, seconds = window, min(seconds, window)
            if self.seconds > window:
                self._plan.facts.append(facts.clip_cut(window=window, windows=None, is_generating=False))
        windows, frames = math.ceil(seconds / window), extractor.nb_max_frames
        heard = math.ceil(seconds * frames / window)
        mask = (torch.arange(windows * frames) < heard).int().view(windows, frames)
        outputs = {
            "input_features": torch.empty(windows, extractor.feature_size, frames, device="meta"),
            **dict.fromkeys(("feature_attention_mask", "input_features_mask"), mask),
        }
        sample = Sample.of(outputs, self._accepted)
        sample.prompt = [token] * sum(count((length + 1) // 2) for length in mask.sum(1).tolist())
        return sample

    def _processed(self, token: int) -> Sample:
        processors.settings(self._plan, "feature_extractor")
        processor = processors.whole(self._plan)
        self.window = _MAX_PROCESSED_SECONDS
        if self.seconds > self.window:
            raise Refusal(
                f"this model's processor is run on at most {self.window} s. Lower --audio-seconds, or use "
                "`vramscope run` with a program of yours."
            )
        with processors.running():
            sound = _noise(self.seconds, processor.feature_extractor.sampling_rate)
            outputs = processor(text=[processor.audio_token], audio=[sound], return_tensors="pt")
        return processors.prompted(outputs, self._accepted, token)


def _noise(seconds: float, rate: int) -> Any:
    return np.random.default_rng(0).standard_normal(max(round(seconds * rate), 1), dtype=np.float32)


def _window(extractor: Any) -> float | None:
    if isinstance(extractor, transformers.ASTFeatureExtractor):
        return float(extractor.max_length / 100)
    return getattr(extractor, "chunk_length", None) or getattr(extractor, "max_audio_clip_s", None)


def _extractor(plan: Draft) -> Any:
    """The model's own feature extractor, or else the usual one for its type, at its config's sizes."""
    parts = (getattr(plan.config, name, None) for name in ("audio_config", "encoder_config", "encoder"))
    encoder = next(filter(None, parts), plan.config)
    try:
        settings = processors.settings(plan, "feature_extractor")
    except processors.Unavailable as problem:
        settings = _settings_for(encoder)
        processors.note_guess(plan, "audio features", "the usual ones for its type", problem)
    usual = {
        **transformers.models.auto.feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES,
        **_EXTRACTORS,
    }
    name = settings.get("feature_extractor_type") or usual.get(plan.config.model_type)
    name = name or usual.get(encoder.model_type)
    if not hasattr(transformers, str(name)):
        raise processors.Unavailable("transformers has no feature extractor for it", "Use `vramscope run`")
    with processors.running():
        return getattr(transformers, str(name)).from_dict(settings)


def _settings_for(encoder: Any) -> dict[str, Any]:
    if encoder.model_type == "audio-spectrogram-transformer":
        return {"num_mel_bins": encoder.num_mel_bins, "max_length": encoder.max_length}
    settings: dict[str, Any] = {}
    if bins := getattr(encoder, "num_mel_bins", None) or getattr(encoder, "input_feat_per_channel", None):
        settings = {"feature_size": bins, "num_mel_bins": bins}
    if encoder.model_type == "whisper":
        settings["chunk_length"] = max(encoder.max_source_positions // 50, 1)
    # Of wav2vec2's kin, those that normalise by layer were trained with a mask.
    if getattr(encoder, "feat_extract_norm", None) == "layer":
        settings["return_attention_mask"] = True
    return settings
