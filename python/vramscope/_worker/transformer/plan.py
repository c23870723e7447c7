"""Completes the plan for a model of transformers, with its family and its precision."""

from __future__ import annotations

from typing import Any

import torch

from ..._protocol.job import Amp, Job
from .. import Refusal, weights
from ..plan import dtype_name, first_given
from ..quantized import formats
from ..source import Source
from . import families
from .draft import Draft

_DTYPES = ("float32", "float16", "bfloat16")


class ModelPlan(Draft):
    def __init__(self, source: Source, job: Job) -> None:
        super().__init__(source, job)
        self.family = families.choose(self)
        self.family.adjust_config(self)
        #: The config before a model is built from it, which changes it.
        self.settings = self.config.to_dict()
        self.is_quantized = bool(self.job.quantize or formats.settings_in(self.source.config))
        self.amp = self._amp()
        self.dtype = getattr(torch, job.dtype or self._dtype())
        self._check()

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments for `from_config`. `from_pretrained` also needs the source's `revision`."""
        options = weights.dtype_option(self.dtype)
        if self.job.attention:
            options["attn_implementation"] = self.job.attention
        # Code that is named as `repository--module.Class` is another repository's, and has its own revisions.
        code = self.remote_classes.get(self.family.auto_class) if self.job.trust_remote_code else None
        if code and "--" not in code and self.source.revision:
            options["code_revision"] = self.source.revision
        return {**options, "trust_remote_code": self.job.trust_remote_code}

    @property
    def _reason_for_amp(self) -> str | None:
        """Why trainers would run this job in mixed precision, if they would."""
        if self.mode != "train":
            return None
        if self.job.strategy == "fsdp":
            return "trainers keep float32 master weights; --amp off drops them"
        if self.is_quantized and self.job.lora:
            return "trainers run QLoRA under autocast; --amp off drops it"
        return None

    def _amp(self) -> Amp | None:
        job, reason = self.job, self._reason_for_amp
        if job.amp or job.dtype == "float32" or not reason:
            return None if job.amp == "off" else job.amp
        is_float16 = (
            job.dtype == "float16" if job.dtype else job.lacks_bfloat16 or self._stated_dtype() == "float16"
        )
        amp: Amp = "fp16" if is_float16 else "bf16"
        self.assume("--amp", amp, reason)
        return amp

    def _stated_dtype(self) -> str | None:
        for settings in (self.source.config, self.source.config.get("text_config") or {}):
            stated = dtype_name(settings.get("dtype") or settings.get("torch_dtype"))
            if stated in _DTYPES:
                return stated
        return None

    def _dtype(self) -> str:
        stated = self._stated_dtype()
        if self.amp and self._reason_for_amp:
            narrow = dtype_name(self.autocast_dtype)
            if narrow != stated:
                is_forced = self.job.lacks_bfloat16 and not self.job.amp
                return self.assume(
                    "--dtype", narrow, "the card has no bfloat16" if is_forced else "that of --amp"
                )
        elif self.mode == "train" and self.amp and not self.job.lora:
            return self.assume("--dtype", "float32", "mixed precision keeps the trained weights in it")
        if stated:
            return self.assume("--dtype", stated, "the config's")
        if "quantization_config" in self.source.config:
            return self.assume("--dtype", "bfloat16", "usual beside quantized weights; the config names none")
        return self.assume("--dtype", "float32", "the config names none")

    def _check(self) -> None:
        job = self.job
        for_pipelines = {
            "--offload": job.offload,
            "--vae-tiling": job.vae_tiling,
            "--vae-slicing": job.vae_slicing,
            "--inference-steps": job.inference_steps,
        }
        if flag := first_given(for_pipelines):
            raise Refusal(f"{flag} is for diffusion pipelines, and {self.source.name} is none. Drop it.")
        is_scaled = self.mode == "train" and self.amp == "fp16"
        if is_scaled and self.dtype != torch.float32 and not job.lora and job.strategy != "fsdp":
            raise Refusal("--amp fp16 scales gradients, so it trains float32 weights. Add --dtype float32.")
        if self.mode == "generate" and not self.family.can_generate:
            other = ", or --task causal" if families.by_task()["causal"].can_build(self) else ""
            raise Refusal(
                f"{self.source.name} is taken as a model for the task {self.family.task}, and cannot "
                f"generate. Use another --mode{other}."
            )
