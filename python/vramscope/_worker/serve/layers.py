"""Describes a rank's language model. Its kernels' arguments are the whole cache, and so say too little."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import LinearBase

from ..._protocol.work import Attention, Matmul, Precision
from ..._protocol.worker import Heads, Products, Stage, Started

#: What plain and latent attention have, and the other layers with a cache do not.
_OF_ATTENTION = ("num_heads", "num_kv_heads", "head_size", "kv_cache_dtype")
#: What the layer that picks the keys for sparse attention has.
_OF_INDEXERS = ("topk_tokens", "n_head", "head_dim", "k_cache")
#: MXFP4's bits for each weight. Its kernels may hold the weights themselves, and leave the layer nothing.
_FEWEST_BITS = 4.25


def describe(engine: Any) -> Started:
    config = engine.vllm_config
    scheduler, graphs = config.scheduler_config, config.compilation_config
    stages = dict(sorted(engine.collective_rpc(_stage), key=lambda pair: pair[0]))
    largest, mode = graphs.max_cudagraph_capture_size or 0, graphs.cudagraph_mode.name
    return Started(
        length=config.model_config.max_model_len,
        max_sequences=scheduler.max_num_seqs,
        max_batched_tokens=scheduler.max_num_batched_tokens,
        steps_in_flight=engine.engine_core.engine_core.batch_queue_size,
        piecewise_graphs_up_to=largest if "PIECEWISE" in mode or mode == "FULL" else 0,
        full_graphs_up_to=largest if "FULL" in mode else 0,
        tensor_parallel=config.parallel_config.tensor_parallel_size,
        stages=list(stages.values()),
    )


def _stage(rank: Any) -> tuple[int, Stage]:
    """It runs in each rank, and is given the worker's wrapper."""
    model, config, pipeline = rank.worker.get_model(), rank.worker.vllm_config, get_pp_group()
    language = model.get_language_model() if hasattr(model, "get_language_model") else model
    # transformers' backend gives a view of the whole model, whose class has the language part.
    modules = list((getattr(type(language), "model", None) or language).modules())
    indexers = [each for each in modules if _has(each, _OF_INDEXERS)]
    cached = [each for each in modules if isinstance(each, AttentionLayerBase)]
    attention = [each for each in cached if _has(each, _OF_ATTENTION)]
    recurrent = [each for each in cached if hasattr(each, "get_state_shape")]

    products = Counter(product for each in modules for product in _products(each))
    heads = Counter([*map(_attention, attention), *map(_indexer, indexers)])
    width, parallel = config.model_config.get_hidden_size(), config.parallel_config
    words = config.model_config.get_vocab_size() // parallel.tensor_parallel_size
    return pipeline.rank_in_group, Stage(
        layers=config.model_config.get_num_layers(parallel),
        width=width,
        products=[replace(each, count=count) for each, count in products.items()],
        attention=[replace(each, count=count) for each, count in heads.items()],
        head=Matmul(1, 0, words, width, "half") if pipeline.is_last_rank else None,
        state=sum(map(_state, recurrent)),
        has_unpriced_layers=not cached
        or len(cached) > len(attention) + len(indexers)
        or _has_other_weights(modules),
    )


def _has(module: Any, names: tuple[str, ...]) -> bool:
    return all(hasattr(module, name) for name in names)


def _has_other_weights(modules: list[Any]) -> bool:
    """Whether more than norms and the like lie outside the products that are known, and the tables."""
    sizes = {each: sum(it.nbytes for it in each.parameters(recurse=False)) for each in modules}
    others = (each for each in modules if not any(_products(each)) and not hasattr(each, "num_embeddings"))
    return bool(sum(sizes[each] for each in others) > 0.05 * sum(sizes.values()))


def _state(layer: Any) -> int:
    parts = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=False)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in parts)


def _heads(
    precision: Precision, heads: int, kv_heads: int, sizes: tuple[int, int], window: int | None
) -> Attention:
    return Attention("fastest", precision, 0, heads, kv_heads, 0, 0, *sizes, is_causal=True, window=window)


def _attention(layer: Any) -> Heads:
    heads, size = layer.num_heads, layer.head_size
    stored: Precision = "byte" if "fp8" in layer.kv_cache_dtype else "half"
    chunk = getattr(layer, "attention_chunk_size", None)
    picked = getattr(getattr(layer, "indexer", None), "topk_tokens", None)
    window = picked or chunk or getattr(layer, "sliding_window", None)
    if not hasattr(layer, "kv_lora_rank"):
        plain = _heads("half", heads, layer.num_kv_heads, (size, getattr(layer, "head_size_v", size)), window)
        return Heads(1, plain, replace(plain, precision=stored), chunk)
    # Latent attention reads one vector as both the key and the value, and so uses each element twice.
    latent = _heads(stored, 2 * heads, 1, (size // 2, size // 2), window)
    # Unless it is sparse, it expands a prompt to ordinary heads.
    sizes = (layer.qk_nope_head_dim + layer.qk_rope_head_dim, layer.v_head_dim)
    return Heads(1, latent if picked else _heads("half", heads, heads, sizes, window), latent, chunk)


def _indexer(layer: Any) -> Heads:
    """It scores every key, and has no values."""
    scores = _heads("byte", layer.n_head, 1, (layer.head_dim, 0), None)
    return Heads(1, scores, scores, None)


def _products(module: Any) -> Iterator[Products]:
    if isinstance(module, LinearBase) and hasattr(module, "output_size"):
        n = getattr(module, "output_size_per_partition", module.output_size)
        k = getattr(module, "input_size_per_partition", module.input_size)
        precision, bits = _format(module, n * k)
        yield Products(1, Matmul(1, 0, n, k, precision, weight_bits=bits), None)
    elif hasattr(module, "moe_config") and not any(hasattr(each, "moe_config") for each in module.children()):
        config = module.moe_config
        width, inner, own = (
            config.hidden_dim,
            config.intermediate_size_per_partition,
            config.num_local_experts,
        )
        wide = (2 if getattr(config, "is_act_and_mul", True) else 1) * inner
        precision, bits = _format(module, own * width * (wide + inner))
        for n, k in ((wide, width), (width, inner)):
            each = Matmul(own, 0, n, k, precision, weight_bits=bits)
            yield Products(1, each, config.experts_per_token / config.num_experts)


def _format(layer: Any, elements: int) -> tuple[Precision, float]:
    """What a layer multiplies in, and the bits of each weight. Kernels that unpack store wider words."""
    stored = dict(layer.named_parameters(recurse=False))
    bits = round(max(8 * sum(each.nbytes for each in stored.values()) / elements, _FEWEST_BITS), 2)
    dtype = max(stored.values(), key=lambda each: each.nbytes).dtype if stored else None
    if dtype == torch.uint8 and torch.cuda.get_device_capability() >= (10, 0):
        # NVFP4 has scales for its inputs, which it narrows too. MXFP4 multiplies in FP8.
        return "fp4" if any("input" in name for name in stored) else "byte", bits
    narrow: dict[Any, Precision] = {torch.float8_e4m3fn: "byte", torch.int8: "int8", torch.float32: "float32"}
    return narrow.get(dtype, "half"), bits
