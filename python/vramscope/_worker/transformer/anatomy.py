"""What a model's structure says of the layouts that it takes, and of its work."""

from __future__ import annotations

from collections import Counter
from typing import Any

import transformers

from ..._agent.checkpoints import matrices
from ..._protocol.job import Decoder, Product


def why_no_tensor_parallel(model: Any, size: int) -> str | None:
    if not hasattr(model, "maybe_distribute_model"):
        return f"transformers {transformers.__version__} is too old to split a model that has no weights"
    if not model.tp_plan:
        return f"transformers has no plan to split {type(model).__name__}"
    heads = _kv_heads(model.config.get_text_config())
    return f"{size} cards cannot share {heads} heads of keys and values" if heads % size else None


def takes_context_parallel(model: Any) -> bool:
    return getattr(model, "supports_context_parallel", True) and model.config._attn_implementation == "sdpa"


def _kv_heads(config: Any) -> int:
    return getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", None) or 1


def decoder(model: Any) -> Decoder:
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    shapes: Counter[tuple[int, int, bool]] = Counter()
    for matrix in matrices.find(model):
        if "vis" not in matrix.path and "audio" not in matrix.path:
            met = (getattr(config, "num_experts_per_tok", None) or 1) if matrix.experts else 1
            shapes[matrix.inputs, matrix.outputs, model.get_submodule(matrix.path) is head] += met
    return Decoder(
        layers=getattr(config, "num_hidden_layers", None) or 1,
        width=getattr(config, "hidden_size", None) or 1,
        vocabulary=getattr(config, "vocab_size", None) or 1,
        kv_heads=_kv_heads(config),
        products=[Product(rows, columns, n, is_head) for (rows, columns, is_head), n in shapes.items()],
    )
