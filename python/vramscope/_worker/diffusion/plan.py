"""Turns what the user asked of a pipeline into settings, and notes each default."""

from __future__ import annotations

import torch

from ..._protocol.job import Amp, Job
from .. import Refusal
from ..plan import AMP_DTYPES, Plan, dtype_name, first_given
from ..source import PIPELINE_TASK
from .index import Index

#: The pipelines whose VAE diffusers' own examples load in float32, by how their names begin.
_WIDE_VAES = {"generate": ("Wan",), "train": ("Wan", "Sana", "StableDiffusionXL", "StableDiffusion3")}


class PipelinePlan(Plan):
    def __init__(self, index: Index, job: Job) -> None:
        super().__init__(index.source, job, "generate", "one call of the pipeline")
        self.index = index
        self._check()
        self.dtype = getattr(torch, job.dtype or self._dtype())
        #: For each model.
        self.dtypes = dict.fromkeys(self.index.models, self.dtype)
        if self._has_wide_vae():
            self.dtypes["vae"] = torch.float32
            self.assume("vae", "float32", "as in diffusers' examples for this pipeline")
        self.amp = None if self.job.amp == "off" else self.job.amp or self._amp()

    def _dtype(self) -> str:
        if self.job.amp in AMP_DTYPES:
            return self.assume("--dtype", dtype_name(AMP_DTYPES[self.job.amp]), "that of --amp")
        if "unet" in self.index.models:
            return self.assume("--dtype", "float16", "usual for a UNet")
        return self.assume("--dtype", "bfloat16", "usual for a diffusion transformer")

    def _has_wide_vae(self) -> bool:
        is_ours_to_choose = self.mode == "train" or not self.job.dtype
        is_narrow = self.dtypes.get("vae", torch.float32) != torch.float32
        return is_ours_to_choose and is_narrow and self.index.name.startswith(_WIDE_VAES[self.mode])

    def _amp(self) -> Amp | None:
        for amp, dtype in AMP_DTYPES.items():
            if self.mode == "train" and dtype == self.dtype:
                self.assume("--amp", amp, "diffusers' scripts always use it with such weights")
                return amp
        return None

    def _check(self) -> None:
        job, trains = self.job, self.job.mode == "train"
        unsuited = {
            f"--task {job.task}": job.task not in (None, PIPELINE_TASK),
            f"--attention {job.attention}": job.attention not in (None, "sdpa"),
            f"--quantize {job.quantize}": job.quantize not in (None, "nf4", "int8"),
            "--new-tokens": job.new_tokens,
            "--liger": job.liger,
            "--trainer": job.trainer,
        }
        if flag := first_given(unsuited):
            raise Refusal(f"{flag} does not apply to a diffusion pipeline. Drop it.")
        if job.mode not in (None, "generate", "train"):
            raise Refusal(f"a diffusion pipeline has no --mode {job.mode}. Give generate or train.")
        if trains and not job.lora:
            raise Refusal("a diffusion pipeline is trained through adapters. Add --lora 16.")
        if job.strategy and not (trains and job.strategy == "ddp"):
            raise Refusal(
                "a diffusion pipeline uses several cards only to train, with --strategy ddp. To generate "
                "with less memory, try --offload model in place of --count."
            )
        for_generating = {"--inference-steps": job.inference_steps, "--vae-slicing": job.vae_slicing}
        if trains and (flag := first_given({**for_generating, "--vae-tiling": job.vae_tiling})):
            raise Refusal(f"{flag} is for generating. Drop it, or use --mode generate.")
