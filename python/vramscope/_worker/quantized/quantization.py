"""How one job's weights are quantized, and how they get to the card."""

from __future__ import annotations

import re
from typing import Any

import transformers

from ..._agent import environment
from ..._agent.checkpoints import matrices
from ..._protocol import facts
from .. import Refusal
from ..plan import Plan, dtype_name
from . import formats
from .formats.base import Format
from .formats.bitsandbytes import Int8, NormalFloat4
from .formats.floats import Fp8, Mxfp4
from .formats.integers import Awq
from .formats.torchao import TorchAo
from .layout import Layout


class Quantization:
    """The format and layout for a `model` that is on `meta` and not quantized. Raises `UnknownFormat`."""

    def __init__(self, plan: Plan, model: Any) -> None:
        self._plan, stored = plan, formats.settings_in(plan.source.config)
        self._compute_dtype = dtype_name(plan.autocast_dtype or plan.dtype)
        #: Whether the checkpoint is quantized already, and not by `--quantize`.
        self.is_stored = not plan.job.quantize
        try:
            self.format = self._choose_format(stored)
            self.layout = Layout(model, self.format, self._packs_stacks(model))
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, re.error) as error:
            raise Refusal(
                f"cannot read the quantization_config of {plan.source.name} "
                f"({type(error).__name__}: {error}). Fetch the config again."
            ) from None
        if stored and not self.is_stored:
            plan.facts.append(facts.requantized(format=str(plan.job.quantize)))
        self._check()
        self._note_assumptions()

    def _choose_format(self, settings: dict[str, Any]) -> Format:
        job, dtype = self._plan.job, self._compute_dtype
        if job.quantize:
            # FSDP shards floats alone, and wants one dtype in a layer.
            return formats.asked_for(job.quantize, dtype, dtype if job.strategy == "fsdp" else "uint8")
        found = formats.choose(settings)
        if isinstance(found, Fp8) and (kind := self._plan.source.config.get("expert_dtype")):
            return Fp8({"expert_dtype": kind, **settings})
        if isinstance(found, Mxfp4) and self._plan.mode in ("train", "forward-grad"):
            return Mxfp4({**settings, "dequantize": True})
        is_mixed = self._plan.mode == "train" and self._plan.amp
        if isinstance(found, NormalFloat4) and is_mixed:
            # Autocast does not reach these products, so a script gives them its dtype.
            if settings.get("bnb_4bit_compute_dtype") != dtype:
                self._plan.assume("4-bit products", dtype, "that of --amp, not the checkpoint's")
            return NormalFloat4({**settings, "bnb_4bit_compute_dtype": dtype})
        return found

    def _packs_stacks(self, model: Any) -> bool:
        """Whether experts are packed. bitsandbytes takes only linear layers, as in transformers 4."""
        if not isinstance(self.format, Int8 | NormalFloat4):
            return True
        saved_by = environment.release(str(self._plan.source.config.get("transformers_version")))
        return self.is_stored and saved_by < (5, 0) and matrices.were_experts_linear(model)

    @property
    def is_packed_on_disk(self) -> bool:
        """Whether the sparse checkpoint is packed already. If not, transformers packs it as it loads."""
        if isinstance(self.format, TorchAo):
            # Its files describe its tensor subclasses, and quantizing makes the same ones.
            return False
        # For int8, transformers would convert each matrix on the host, which takes a minute for 8B.
        return self.is_stored or self.is_loaded_on_host or isinstance(self.format, Int8)

    @property
    def is_loaded_on_host(self) -> bool:
        """Whether it loads on the host, so that no card holds the whole model or all unquantized experts."""
        return self._plan.job.strategy == "fsdp" or self._plan.job.quantize == "nf4-experts"

    @property
    def is_for_kbit_training(self) -> bool:
        """Whether `prepare_model_for_kbit_training` widens its other weights. FSDP and TRL skip it."""
        is_widened = isinstance(self.format, NormalFloat4 | Int8 | Awq) and self._plan.job.trainer != "trl"
        return self._plan.mode == "train" and self._plan.job.strategy != "fsdp" and is_widened

    def stand_in_reason(self, device: str) -> str | None:
        return self.format.stand_in_reason(device, [each for each in self.layout.packed if each.experts])

    def _check(self) -> None:
        plan, job = self._plan, self._plan.job
        if plan.mode == "train" and not job.lora and not self.format.settings.get("dequantize"):
            raise Refusal(
                f"{plan.source.name} has {self.format.name} weights, which cannot be trained. Add --lora 16."
            )
        storage = self.format.settings.get("bnb_4bit_quant_storage")
        if job.strategy == "fsdp" and storage != self._compute_dtype:
            if storage in ("float32", "float16", "bfloat16"):
                raise Refusal(
                    f"the weights of {plan.source.name} are packed into {storage}, which FSDP cannot "
                    f"gather as {self._compute_dtype}. Use --dtype {storage}, with no --amp."
                )
            raise Refusal(
                f"FSDP cannot shard the {self.format.name} weights of {plan.source.name}. Add --quantize "
                "nf4, which stands for quantizing the original model, or use --strategy ddp or split."
            )
        if job.quantize == "fp8" and not hasattr(transformers, "FineGrainedFP8Config"):
            raise Refusal(f"transformers {transformers.__version__} has no FP8. Upgrade it.")

    def _note_assumptions(self) -> None:
        plan = self._plan
        if isinstance(self.format, NormalFloat4) and not self.is_stored:
            plan.assume(
                "nf4", "blocks of 64", f"with no double quantization, computing in {self._compute_dtype}"
            )
        formats.note_outliers(plan, self.format)
        if self.is_for_kbit_training:
            plan.assume("other weights", "float32", "as prepare_model_for_kbit_training leaves them")
            is_left_whole = any(stack not in self.layout.packed for stack in self.layout.stacks)
            if plan.amp and is_left_whole and plan.job.quantize != "nf4-experts":
                plan.facts.append(facts.experts_in_float32())
        if plan.job.quantize == "nf4-experts":
            plan.assume(
                "experts", "replace_parameter_4bit", "of bitsandbytes; BitsAndBytesConfig alone leaves them"
            )
        elif plan.job.quantize in ("nf4", "int8") and self.layout.stacks:
            plan.facts.append(facts.experts_left_whole())
