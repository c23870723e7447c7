"""Flags the places where vLLM would take another path here than in its production image, and say nothing."""

from __future__ import annotations

import importlib.util
from typing import Any

import torch

from ...._protocol import facts
from ... import environment, probe


def check(config: Any) -> None:
    from vllm.utils.import_utils import has_deep_gemm

    if importlib.util.find_spec("flashinfer") is None:
        probe.report(
            facts.server_lacks(package="FlashInfer", install=environment.install_command("flashinfer-python"))
        )
    quantization = getattr(config.model_config.hf_config, "quantization_config", None) or {}
    is_hopper_or_later = torch.cuda.get_device_capability()[0] in (9, 10)
    if is_hopper_or_later and "weight_block_size" in quantization and not has_deep_gemm():
        probe.report(facts.server_lacks(package="DeepGEMM"))
