"""A pipeline of diffusers, with all that is needed to run it."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch

from ..._agent import environment
from ..._protocol.job import Job, Resolved, Weights
from ..._protocol.worker import Method
from .. import Refusal, weights
from ..source import PIPELINE_TASK, Source
from ..subject import Inputs, Subject
from . import components, generation, lora, placement, postponed, quantize
from .call import Call
from .index import Index
from .plan import PipelinePlan


class Pipeline(Subject):
    plan: PipelinePlan
    shared_modules = ("transformers.modeling_utils", "diffusers.pipelines.pipeline_utils")

    def __init__(self, plan: PipelinePlan, parts: components.Models, method: Method | None = None) -> None:
        super().__init__(plan, method)
        self._parts, self._device = parts, "cpu"
        self._stored_format = quantize.stored_format(plan.index)
        self._pipeline = components.assemble(plan.index, parts)
        placement.check(plan, self._pipeline)
        self._call = Call(plan, self._pipeline)
        if plan.mode == "train":
            lora.note_assumptions(plan)
        else:
            generation.note_assumptions(plan, self._call)
        quantize.note_assumptions(plan)
        components.note_assumptions(plan)

    @classmethod
    def build(cls, source: Source, job: Job) -> Pipeline:
        plan = PipelinePlan(Index(source), job)
        if (job.lora or quantize.chosen(plan)) and not environment.missing("bitsandbytes"):
            # Every cell is going to import bitsandbytes, and this is most of that work.
            importlib.import_module("torch._inductor.compile_fx")
        return cls._on_meta(plan)

    @classmethod
    def _on_meta(cls, plan: PipelinePlan) -> Pipeline:
        models = plan.index.models.items()
        return cls(plan, {name: components.build_on_meta(model, plan.dtypes[name]) for name, model in models})

    @classmethod
    def load(cls, source: Source, job: Job, method: Method) -> Pipeline:
        if method.text is not None:
            raise Refusal("--text does not apply to a diffusion pipeline, which gets a long prompt. Drop it.")
        if job.offload and (method.device == "cpu" or not torch.cuda.is_available()):
            raise Refusal("--offload moves models off a CUDA device, and this runs on the CPU. Drop it.")
        plan, parts = PipelinePlan(Index(source), job), {}
        # These are loaded as they are placed.
        quantized = quantize.chosen(plan)
        for name, model in plan.index.models.items():
            if method.random_weights or model in quantized:
                parts[name] = components.build_without_weights(model, plan.dtypes[name])
            else:
                parts[name] = components.load(plan, model)
        return cls(plan, parts, method)

    def for_job(self, job: Job) -> Pipeline:
        plan = PipelinePlan(self.plan.index, job)
        return Pipeline(plan, self._parts) if plan.dtypes == self.plan.dtypes else self._on_meta(plan)

    def describe(self) -> Resolved:
        plan, call = self.plan, self._call
        return self._resolved(
            class_name=plan.index.name,
            parameters=components.parameters(self._parts),
            weights=Weights(0, 0, 0, 0) if self.job.offload else quantize.weights(plan.index, self._parts),
            decoder=None,
            quantization=self._stored_format,
            task=PIPELINE_TASK,
            float32_activations=False,
            attention="sdpa",
            new_tokens=None,
            inference_steps=call.steps if plan.mode == "generate" else None,
            media=call.media,
            scales=call.scales,
            techniques=placement.techniques(plan, self._pipeline),
            added_tokens=0,
            positions=None,
        )

    def place(self, device: str) -> None:
        plan, self._device = self.plan, device
        if plan.optimizer == "adamw-8bit":
            postponed.finish("bitsandbytes")
        for model in quantize.chosen(plan):
            loaded = quantize.load(plan, model, self._parts[model.name], device, self._loads_weights)
            self._parts[model.name] = loaded
            if self._is_real and not self._loads_weights:
                weights.fill_loaded(loaded)
        # The one that was rehearsed may have kept something on `meta`, as in its scheduler.
        self._pipeline = components.assemble(plan.index, self._parts)
        placement.place(plan, self._pipeline, device, fill=self._is_real)

    def modules(self) -> list[Any]:
        return list(self._parts.values())

    def inputs(self, batch: int, length: int | None, device: str) -> Inputs:
        return self._call.inputs(batch)

    def prepare(self, inputs: Inputs) -> Callable[..., Any]:
        work = lora if self.plan.mode == "train" else generation
        once: Callable[..., Any] = work.prepare(self.plan, self._call, self._pipeline, inputs, self._device)
        return once

    def reach_peaks(self, once: Callable[..., Any]) -> None:
        if self.plan.mode == "train":
            super().reach_peaks(once)
        else:
            generation.reach_peaks(self.plan, self._call, self._pipeline, once)
