"""The formats of quantized checkpoints. To add one, subclass `Format` and list it here."""

from __future__ import annotations

from typing import Any

from ...._protocol import variables
from ...._protocol.job import Quantization
from ...plan import Plan
from .base import Format, UnknownFormat
from .bitsandbytes import Int8, NormalFloat4
from .compressed import Compressed
from .floats import Fp8, Mxfp4, RowFp8
from .integers import Awq, Gptq
from .modelopt import ModelOpt
from .torchao import TorchAo

#: By the config's `quant_method`.
_FORMATS: dict[str, type[Format]] = {
    "awq": Awq,
    "compressed-tensors": Compressed,
    "fbgemm_fp8": RowFp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
    "torchao": TorchAo,
}


def settings_in(config: dict[str, Any]) -> Any:
    """A config's `quantization_config`, wherever it keeps that; None if its weights are not quantized."""
    for each in (config, config.get("text_config"), config.get("llm_config")):
        # MLX has only the last of these.
        for key in ("quantization_config", "compression_config", "quantization"):
            if isinstance(each, dict) and each.get(key):
                return each[key]
    return None


def choose(settings: dict[str, Any]) -> Format:
    # Old checkpoints of bitsandbytes name no method.
    if settings.get("load_in_4bit") or settings.get("_load_in_4bit"):
        return NormalFloat4(settings)
    if settings.get("load_in_8bit") or settings.get("_load_in_8bit"):
        return Int8(settings)
    method = str(settings.get("quant_method") or "a method that its config does not name")
    if method.lower() not in _FORMATS:
        raise UnknownFormat(method)
    return _FORMATS[method.lower()](settings)


def asked_for(quantize: Quantization, compute_dtype: str, storage: str = "uint8") -> Format:
    """The format that `--quantize` names."""
    if quantize == "fp8":
        return Fp8({"quant_method": "fp8", "weight_block_size": (128, 128)})
    if quantize == "int8":
        return Int8({"quant_method": "bitsandbytes"})
    settings = {
        "quant_method": "bitsandbytes",
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_compute_dtype": compute_dtype,
        "bnb_4bit_quant_storage": storage,
    }
    return NormalFloat4(settings)


def note_outliers(plan: Plan, *used: Format) -> None:
    if variables.is_dry_run() and any(isinstance(each, Int8) for each in used):
        plan.assume("int8", "no outliers", "their columns would take a little more")
