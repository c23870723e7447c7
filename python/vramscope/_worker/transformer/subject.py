"""A model of transformers, with all that is needed to run it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ..._agent.checkpoints import matrices
from ..._protocol import facts
from ..._protocol.job import Job, Resolved, Technique, Weights
from ..._protocol.worker import Method
from .. import Misprediction, Refusal, liger, training
from ..quantized import checks, quantization
from ..quantized.formats.base import UnknownFormat
from ..source import Source
from ..subject import Inputs, Subject
from . import anatomy, placement
from . import model as models
from .inputs import text
from .plan import ModelPlan


class Transformer(Subject):
    plan: ModelPlan
    shared_modules = ("transformers.modeling_utils", "transformers.models.llama.modeling_llama")

    def __init__(
        self, plan: ModelPlan, model: Any, method: Method | None = None, tokenizer: Any = None
    ) -> None:
        super().__init__(plan, method)
        self.model, self._tokenizer = model, tokenizer
        self._text = method.text if method else None
        self._feed = plan.family.feed(plan, model)
        self._quantization: quantization.Quantization | None = None
        self._unknown_format: UnknownFormat | None = None
        try:
            if plan.is_quantized:
                self._quantization = quantization.Quantization(plan, model)
                plan.facts += [] if self._loads_weights else checks.of_files(plan, self._quantization)
        except UnknownFormat as error:
            self._unknown_format = error
        placement.check(plan, model)
        self._note_assumptions()

    def _note_assumptions(self) -> None:
        plan = self.plan
        if plan.mode == "train":
            training.note_assumptions(plan)
        elif plan.mode == "generate":
            plan.assume("decoding", "greedy", "no sequence ends early")
        plan.family.note_assumptions(plan, self._feed.accepted)
        self._feed.note_assumptions(random_text=self._text is None)
        if not plan.job.attention:
            plan.assume("--attention", self.model.config._attn_implementation, "the default of transformers")

    @classmethod
    def build(cls, source: Source, job: Job) -> Transformer:
        plan = ModelPlan(source, job)
        return cls(plan, models.build_on_meta(plan))

    @classmethod
    def load(cls, source: Source, job: Job, method: Method) -> Transformer:
        plan = ModelPlan(source, job)
        tokenizer = text.load_tokenizer(plan, method.text) if method.text is not None else None
        if not plan.is_quantized:
            model = models.build_without_weights(plan) if method.random_weights else models.load(plan)
        else:
            if not method.random_weights:
                models.require_weights(plan)
            model = models.build_on_meta(plan)
        return cls(plan, model, method, tokenizer)

    def for_job(self, job: Job) -> Transformer:
        plan = ModelPlan(self.plan.source, job)
        if job.lacks_bfloat16 != self.job.lacks_bfloat16 and plan.amp != self.plan.amp:
            plan.facts.append(facts.float16_for_bfloat16())
        is_same = plan.options == self.plan.options and plan.settings == self.plan.settings
        return Transformer(plan, self.model if is_same else models.build_on_meta(plan))

    def describe(self) -> Resolved:
        plan, model, feed = self.plan, self.model, self._feed
        parameters = sum(parameter.numel() for parameter in model.parameters())
        stored = self._quantization if self._quantization and self._quantization.is_stored else None
        is_widened = self._quantization is not None and self._quantization.is_for_kbit_training
        takes: dict[Technique, bool] = {
            "checkpointing": model.supports_gradient_checkpointing,
            "liger": liger.may_suit(model),
            "quantize": stored is None,
            "cards": True,
            "tensor-parallel": not plan.is_quantized and not anatomy.why_no_tensor_parallel(model, 1),
            "context-parallel": anatomy.takes_context_parallel(model),
        }
        return self._resolved(
            class_name=type(model).__name__,
            parameters=parameters,
            weights=self._weights(parameters, stored),
            decoder=anatomy.decoder(model) if plan.family.task == "causal" else None,
            quantization=stored.format.name if stored else None,
            task=plan.family.task,
            float32_activations=is_widened and not plan.amp and plan.dtype != torch.float32,
            attention=str(model.config._attn_implementation),
            new_tokens=plan.new_tokens,
            inference_steps=None,
            media=feed.media,
            scales=feed.scales,
            techniques=[name for name, is_taken in takes.items() if is_taken],
            added_tokens=feed.added_tokens,
            positions=feed.positions,
        )

    def _weights(self, parameters: int, stored: quantization.Quantization | None) -> Weights:
        if stored:
            plain = parameters - sum(matrix.size for matrix in stored.layout.packed)
            return Weights(plain, quantizable=0, experts=0, packed=stored.layout.packed_bytes)
        found = [matrix for matrix in matrices.find(self.model) if not matrix.is_kept_whole]
        experts = sum(matrix.size for matrix in found if matrix.experts)
        return Weights(parameters, sum(matrix.size for matrix in found) - experts, experts, packed=0)

    def place(self, device: str) -> None:
        if self._unknown_format:
            raise Refusal(
                f"the checkpoint is quantized with {self._unknown_format}, whose layout is not known here. "
                "Use `vramscope run` with a program that loads it, or add --quantize nf4 for a model of "
                "about four bits"
            )
        if not self._quantization:
            self.model = placement.place(self.plan, self.model, device, fill=self._is_real)
            return
        self.plan.facts += checks.of_running(self.plan, self._quantization, device)
        self.model = placement.place_quantized(
            self.plan, self.model, self._quantization, device, self._loads_weights, fill=self._is_real
        )
        if not self._is_real:
            self.plan.facts += checks.of_loading(self.plan, self._quantization)

    def modules(self) -> list[Any]:
        return [self.model]

    def inputs(self, batch: int, length: int | None, device: str) -> Inputs:
        tokens = None
        if self._text is not None and length is not None:
            tokens = text.tokens(self._tokenizer, self._text, batch, length)
        return self._feed.batch(batch, length, device, tokens)

    def prepare(self, inputs: Inputs) -> Callable[..., Any]:
        """Each mode does what a plain script would."""
        plan, model = self.plan, self.model
        models.unpack_if_pending(model)
        model.train(plan.mode == "train")
        if plan.job.compile:
            model.compile()
        device = model.device

        def loss(wrapped: Any) -> Any:
            return plan.family.loss(wrapped(**inputs), inputs)

        def forward() -> Any:
            with torch.set_grad_enabled(plan.mode == "forward-grad"), plan.autocast(device):
                return model(**inputs)

        def generate(**extra: Any) -> Any:
            with plan.autocast(device):
                return model.generate(**inputs, max_new_tokens=plan.new_tokens, do_sample=False, **extra)

        if plan.mode == "train":
            return training.step(plan, model, loss, plan.family.has_unused_parameters)
        if plan.mode == "generate":
            model.generation_config = _without_end_token(model.generation_config)
            return generate
        return forward

    def skipping_tokens(
        self, mistakes: list[int], on_token: Callable[[int], None]
    ) -> AbstractContextManager[None]:
        # A hook would be compiled with the model.
        if self.plan.mode != "generate" or self.job.compile:
            return nullcontext()
        from ..._agent import skipping

        def start_again(token: int) -> None:
            raise Misprediction(token)

        return skipping.shortened(self.model, self.plan.new_tokens or 0, start_again, mistakes, on_token)


def _without_end_token(saved: Any) -> Any:
    """A generation config under which every sequence runs to its full length, whatever tokens come out."""
    start = next((t for t in (saved.decoder_start_token_id, saved.bos_token_id) if t is not None), 0)
    config = type(saved)(pad_token_id=0, decoder_start_token_id=start, use_cache=True)
    config.eos_token_id = None
    return config
