"""Turns what the user asked for into a model's class and settings, and notes each default."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from .. import environment
from . import Refusal
from .source import Source

#: For each task: the class that picks a model, and the table of the model types that it knows.
_TASKS = {
    "causal": ("AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"),
    "masked": ("AutoModelForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING_NAMES"),
    "seq2seq": ("AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES"),
    "embedding": ("AutoModel", "MODEL_MAPPING_NAMES"),
    "vision": ("AutoModelForImageClassification", "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES"),
    "vision-language": ("AutoModelForImageTextToText", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES"),
}
_DTYPES = ("float32", "float16", "bfloat16")


@dataclass
class Plan:
    source: Source
    #: The runner crate's `Job`.
    job: dict[str, Any]
    assumed: list[dict[str, str]] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.mode: str = self.job["mode"]
        self.config = self._config()
        self._resize_vision_tower()
        self.task = self.job["task"] or self._task()
        self.dtype: torch.dtype = getattr(torch, self.job["dtype"] or self._dtype())
        self.autocast_dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.job["amp"])
        self._check()

    def assume(self, name: str, value: str, reason: str) -> str:
        self.assumed.append({"name": name, "value": value, "reason": reason})
        return value

    @property
    def auto_class(self) -> Any:
        if (
            self.task == "embedding"
            and self.config.is_encoder_decoder
            and self.config.model_type.endswith("t5")
        ):
            return transformers.AutoModelForTextEncoding
        if self.task == "causal" and not self._has("causal"):
            return transformers.AutoModelForImageTextToText
        return getattr(transformers, _TASKS[self.task][0])

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments for `from_config` and `from_pretrained`."""
        renamed = environment.release(transformers.__version__) >= (4, 56)
        options = {"dtype" if renamed else "torch_dtype": self.dtype}
        if self.job["attention"]:
            options["attn_implementation"] = self.job["attention"]
        return {**options, "trust_remote_code": self.job["trust_remote_code"]}

    @property
    def _remote_classes(self) -> dict[str, Any]:
        classes = self.source.config.get("auto_map")
        return classes if isinstance(classes, dict) else {}

    def _has(self, task: str) -> bool:
        auto_class, table = _TASKS[task]
        if auto_class in self._remote_classes and self.job["trust_remote_code"]:
            return True
        return self.config.model_type in getattr(transformers.models.auto.modeling_auto, table)

    def _config(self) -> Any:
        name, model_type = self.source.name, self.source.config["model_type"]
        if self.job["trust_remote_code"] and "AutoConfig" in self._remote_classes:
            from transformers.dynamic_module_utils import get_class_from_dynamic_module

            kind: Any = get_class_from_dynamic_module(self._remote_classes["AutoConfig"], self.source.home)
        elif model_type in transformers.CONFIG_MAPPING:
            kind = transformers.CONFIG_MAPPING[model_type]
        elif "AutoConfig" in self._remote_classes:
            raise Refusal(f"{name} runs code of its own. Read that code, and then add --trust-remote-code.")
        else:
            raise Refusal(
                f"transformers {transformers.__version__} does not know the model type {model_type!r} of "
                f"{name}. Check it, or upgrade: {environment.install_command('--upgrade', 'transformers')}."
            )
        settings = {**self.source.config, "_name_or_path": self.source.home}
        if settings.pop("quantization_config", None):
            weights = f"{self.job['quantize']} weights" if self.job["quantize"] else "unquantized weights"
            self.caveats.append(f"The config is of a quantized model. These figures are for {weights}.")
        if self._remote_classes and not self.job["trust_remote_code"]:
            self.caveats.append(
                f"The model has code of its own, which --trust-remote-code would run. These figures are for "
                f"the {model_type} code in transformers."
            )
        return kind.from_dict(settings)

    def _resize_vision_tower(self) -> None:
        """Most towers have a table of positions, and so take one size. Those that merge patches take any."""
        tower, wanted = getattr(self.config, "vision_config", None), self.job["image_size"]
        made_for = getattr(tower, "image_size", None)
        if tower is None or hasattr(tower, "spatial_merge_size") or self.config.model_type == "mistral3":
            return
        if wanted and made_for and wanted != made_for:
            tower.image_size = wanted
            self.caveats.append(
                f"The vision tower was made for {made_for} pixels, and is built here for {wanted}. Its own "
                "processor would resize or tile such an image."
            )

    def _task(self) -> str:
        architecture = next(iter(self.config.architectures or ()), "")
        sees = hasattr(self.config, "vision_config")
        if self.mode != "generate" and self.source.is_for_embeddings():
            return self.assume("--task", "embedding", "it is a sentence-transformers model")
        endings = {
            "vision-language": ("ForConditionalGeneration", "ForImageTextToText") if sees else (),
            "vision": ("ForImageClassification",),
            "seq2seq": ("",) if self.config.is_encoder_decoder and "Encoder" not in architecture else (),
            "masked": ("ForMaskedLM", "WithLMHeadModel", "ForPreTraining"),
            "causal": ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"),
            "embedding": ("",),
        }
        if not architecture:
            order = ["vision-language"] * sees + ["seq2seq"] * self.config.is_encoder_decoder
            order += ["embedding"] if self._has("masked") or sees else ["causal", "vision", "embedding"]
            task = next(filter(self._has, order), "causal")
            return self.assume("--task", task, "the config names no architecture")
        task = next(
            (t for t, ends in endings.items() if architecture.endswith(ends) and self._has(t)), "embedding"
        )
        if task == "embedding" and "For" in architecture:
            self.caveats.append(
                f"The head of {architecture} is left out. These figures are for its base model."
            )
        return self.assume("--task", task, f"the config's architecture is {architecture}")

    def _dtype(self) -> str:
        if self.mode == "train" and self.job["amp"] and not self.job["lora"]:
            return self.assume("--dtype", "float32", "mixed precision keeps the trained weights in it")
        for settings in (self.source.config, self.source.config.get("text_config") or {}):
            stated = str(settings.get("dtype") or settings.get("torch_dtype")).removeprefix("torch.")
            if stated in _DTYPES:
                return self.assume("--dtype", stated, "the config's")
        return self.assume("--dtype", "float32", "the config names none")

    def _check(self) -> None:
        if not self._has(self.task) and not (self.task == "causal" and self._has("vision-language")):
            others = ", ".join(filter(self._has, _TASKS))
            advice = (
                f"Give --task one of: {others}." if others else "Use `vramscope run` with a program of yours."
            )
            raise Refusal(f"there is no {self.task} model of the type {self.config.model_type}. {advice}")
        is_scaled = self.mode == "train" and self.job["amp"] == "fp16"
        if (
            is_scaled
            and self.dtype != torch.float32
            and (not self.job["lora"] or self.job["strategy"] == "fsdp")
        ):
            raise Refusal("--amp fp16 scales gradients, so it trains float32 weights. Add --dtype float32.")
        if self.mode == "generate" and self.task not in ("causal", "seq2seq", "vision-language"):
            raise Refusal(
                f"{self.source.name} is taken as a model for the task {self.task}, and cannot generate. "
                "Use another --mode, or --task causal."
            )
