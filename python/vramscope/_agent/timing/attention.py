"""The rule for fused attention."""

from __future__ import annotations

from torch import Tensor

from ..._protocol.work import Attention, Backend
from .call import Call, precision


def of_tensors(
    backend: Backend,
    tensors: tuple[Tensor, Tensor, Tensor],
    sequences: int = 0,
    is_causal: bool = False,
    is_backward: bool = False,
    window: int | None = None,
    changes_scores: bool = False,
) -> Attention:
    """For q, k and v with their heads next to last.

    `sequences` is for those of varying lengths, laid end to end. The lengths are taken to be equal.
    """
    q, k, v = tensors
    batch = sequences or len(q)
    queries, keys = (-(-each.shape[:-2].numel() // max(batch, 1)) for each in (q, k))
    heads, sizes = (q.shape[-2], k.shape[-2]), (q.shape[-1], v.shape[-1])
    window = window + 1 if window is not None and window >= 0 else None
    return Attention(
        backend,
        precision(q),
        batch,
        *heads,
        queries,
        keys,
        *sizes,
        is_causal,
        is_backward,
        window,
        changes_scores,
    )


def fused(call: Call) -> Attention:
    q, k, v = call["query"], call["key"], call["value"]
    backend: Backend = "flash" if "flash" in call.name else "cudnn" if "cudnn" in call.name else "efficient"
    if q.dim() == 4 and (backend == "cudnn" or call.name.startswith("_scaled")):
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    offsets = call["cu_seqlens_q"] if backend == "efficient" else call["cum_seq_q"] if q.dim() == 3 else None
    has_mask = any(call[name] is not None and call[name].numel() for name in ("attn_bias", "bias"))
    return of_tensors(
        backend,
        (q, k, v),
        sequences=0 if offsets is None else len(offsets) - 1,
        is_causal=bool(call["is_causal"] or call["custom_mask_type"]),
        is_backward="backward" in call.name,
        window=call["window_size_left"],
        changes_scores=has_mask or bool(call["dropout_p"]),
    )
