"""A step's work in the layers that the clock cannot see: attention, experts and quantized products."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from ..._protocol.work import Attention, Matmul, Precision, Work

#: What plain and latent attention have, and the other layers with a cache do not.
_OF_ATTENTION = ("impl", "num_heads", "num_kv_heads", "head_size", "kv_cache_dtype")


@dataclass(frozen=True)
class Step:
    requests: int
    #: For each request: its new tokens, and its length with those.
    queries: int
    keys: int

    @property
    def tokens(self) -> int:
        return self.requests * self.queries


class Layers:
    """Those of one rank's language model."""

    def __init__(self, model: Any) -> None:
        language = model.get_language_model() if hasattr(model, "get_language_model") else model
        modules = list(language.modules())
        cached = [each for each in modules if isinstance(each, AttentionLayerBase)]
        self._attention = [each for each in cached if all(hasattr(each, name) for name in _OF_ATTENTION)]
        self._experts = [each for each in modules if _holds_experts(each)]
        self._quantized = [each for each in modules if _is_quantized_linear(each)]
        #: Whether some have a state of another kind, as those of Mamba do. Their time is not known.
        self._has_others = len(cached) > len(self._attention) or not cached

    def cover(self, kinds: set[type]) -> bool:
        """Whether the work of every layer is known, and includes these kinds."""
        return not self._has_others and kinds <= set(map(type, self.work(Step(1, 1, 1))))

    def work(self, step: Step) -> Counter[Work]:
        found: Counter[Work] = Counter(_attention(each, step) for each in self._attention)
        found.update(work for each in self._experts for work in _experts(each, step))
        found.update(_linear(each, step) for each in self._quantized)
        return found


def _holds_experts(module: Any) -> bool:
    return hasattr(module, "moe_config") and not any(
        hasattr(each, "moe_config") for each in module.children()
    )


def _is_quantized_linear(module: Any) -> bool:
    method = type(getattr(module, "quant_method", None)).__name__
    return hasattr(module, "output_size") and method not in ("NoneType", "UnquantizedLinearMethod")


def _attention(layer: Any, step: Step) -> Attention:
    heads, kv_heads = layer.num_heads, layer.num_kv_heads
    head_size, value_size = layer.head_size, getattr(layer, "head_size_v", layer.head_size)
    if hasattr(layer, "kv_lora_rank") and step.queries > 1:
        # Latent attention expands a prompt to ordinary heads.
        kv_heads, head_size, value_size = (
            heads,
            layer.qk_nope_head_dim + layer.qk_rope_head_dim,
            layer.v_head_dim,
        )
    elif hasattr(layer, "kv_lora_rank"):
        # To decode, it reads one latent vector as both the key and the value, and so uses each element twice.
        heads, head_size, value_size = 2 * heads, head_size // 2, head_size // 2
    precision: Precision = "byte" if "fp8" in layer.kv_cache_dtype and step.queries == 1 else "half"
    sizes = (step.requests, heads, kv_heads, step.queries, step.keys, head_size, value_size)
    return Attention(
        "fastest", precision, *sizes, is_causal=True, window=getattr(layer, "sliding_window", None)
    )


def _experts(layer: Any, step: Step) -> Iterator[Matmul]:
    """Each token picks its experts at random. One that no token picks does not read its weights."""
    config = layer.moe_config
    hidden, inner, own = config.hidden_dim, config.intermediate_size_per_partition, config.num_local_experts
    share = config.experts_per_token / config.num_experts
    picked = max(round(own * (1 - (1 - share) ** step.tokens)), 1)
    rows = max(round(step.tokens * share * own / picked), 1)
    widths = (2 if getattr(config, "is_act_and_mul", True) else 1) * inner, hidden
    precision, bits = _format(layer, own * hidden * (widths[0] + inner))
    for n, k in zip(widths, (hidden, inner), strict=True):
        yield Matmul(picked, rows, n, k, precision, weight_bits=bits)


def _linear(layer: Any, step: Step) -> Matmul:
    n = getattr(layer, "output_size_per_partition", layer.output_size)
    k = getattr(layer, "input_size_per_partition", layer.input_size)
    precision, bits = _format(layer, n * k)
    return Matmul(1, step.tokens, n, k, precision, weight_bits=bits)


def _format(layer: Any, elements: int) -> tuple[Precision, int]:
    """What a layer multiplies in, and the bits of each weight. Kernels that unpack use wider words."""
    stored = list(layer.parameters(recurse=False))
    bits = 8 * sum(each.nbytes for each in stored) / elements
    largest = max(stored, key=lambda each: each.nbytes, default=None)
    narrow = {
        torch.float8_e4m3fn,
        torch.int8,
        *[torch.uint8] * (torch.cuda.get_device_capability() >= (10, 0)),
    }
    is_narrow = largest is not None and largest.dtype in narrow
    # The kernels for MXFP4 hold its weights themselves, and leave the layer next to nothing.
    return "byte" if is_narrow else "half", min((4, 8, 16), key=lambda width: abs(width - bits))
