"""`flash_attn`, which is version 2."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...stubs import Launch, stub
from ..metadata import RELEASES
from . import common
from .common import Call, Settings, blocks, floats, require, round_up

__version__ = RELEASES[2][1]
__all__ = [
    "__version__",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


class _Options(NamedTuple):
    dropout_p: float = 0.0
    softmax_scale: float | None = None
    causal: bool = False
    window_size: tuple[int, int] = (-1, -1)
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    deterministic: bool = False
    return_attn_probs: bool = False
    block_table: Tensor | None = None


def _padded(tensor: Tensor) -> Tensor:
    """The kernels take heads whose size is a multiple of 8."""
    missing = -tensor.shape[-1] % 8
    return torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor


def _kernel_head_size(q: Tensor) -> int:
    return round_up(q.shape[-1], 32 if q.shape[-1] <= 128 else 64)


def _split_scratch(call: Call, heads: int, queries: int) -> list[Tensor]:
    """With few queries, the keys are split among multiprocessors, and each part has a result of its own."""
    q, splits = call.q, call.settings.splits
    if splits < 1:
        count = blocks(call.keys, 256 if q.shape[-1] <= 64 else 128 if q.shape[-1] <= 128 else 64)
        choices = (n for n in range(1, count + 1) if n == 1 or blocks(count, n) != blocks(count, n - 1))
        tiles = call.batch * heads * blocks(queries, 64)
        splits = common.fewest_good_splits(tiles, 2 * common.multiprocessors(q), choices)
    require(splits <= common.MOST_SPLITS, "FlashAttention 2 takes at most 128 splits")
    rows = splits * call.batch * heads * queries
    return [floats(q, rows), floats(q, rows, _kernel_head_size(q))] if splits > 1 else []


def _check(call: Call) -> None:
    call.check()
    require(call.k.shape == call.v.shape, "FlashAttention 2 needs heads of the same size in k and v")
    has_both = call.settings.has_dropout and call.settings.has_softcap
    require(not has_both, "FlashAttention 2 takes dropout or softcap, not both")


def _results(call: Call, q: Tensor) -> list[Tensor]:
    """The output, the log-sum-exp, the probabilities, and the state of the random generator."""
    shape = [0]
    if call.settings.has_dropout and call.settings.keeps_probabilities:
        shape = [call.batch, q.shape[-2], round_up(call.queries, 128), round_up(call.keys, 128)]
    return [torch.empty_like(q), common.log_sum_exp(q), q.new_empty(shape), q.new_empty(2, dtype=torch.int64)]


def _forward(call: Call) -> Launch:
    _check(call)
    (q, k, _v), settings = common.dense_rows(call.q, call.k, call.v), call.settings
    heads, queries, groups = q.shape[-2], call.queries, q.shape[-2] // k.shape[-2]
    # A window counts for nothing if it is at least as long as the keys.
    sees_all = all(
        side < 0 or (not call.sequences and side >= call.keys) for side in (settings.left, settings.right)
    )
    # In decoding, the heads that share their keys are treated as so many queries of one head.
    is_regrouped = (
        queries == 1 and groups > 1 and sees_all and not (settings.has_alibi or settings.has_dropout)
    )
    if is_regrouped:
        heads, queries = k.shape[-2], groups
    # With variable lengths, that takes a copy of q, and another of the output.
    is_copied = is_regrouped and call.sequences and heads > 1
    scratch = [torch.empty_like(q)] if is_copied else []
    out, *others = _results(call, q)
    if not settings.has_dropout and (not call.sequences or is_regrouped):
        scratch += _split_scratch(call, heads, queries)
    return call.launch([torch.empty_like(q) if is_copied else out, *others], scratch)


def _gradients(call: Call) -> list[Tensor]:
    """One for each tensor that was passed: q, k and v; q and kv; or qkv."""
    q, k, inputs = call.q, call.k, call.settings.inputs
    if inputs == 3:
        return [torch.empty_like(each) for each in (q, k, call.v)]
    separate = [torch.empty_like(q)] if inputs == 2 else []
    return [*separate, k.new_empty(*k.shape[:-2], 4 - inputs, *k.shape[-2:])]


def _backward(call: Call) -> Launch:
    gradients = _gradients(call)
    _gradient, q, k, _v = common.dense_rows(_padded(call.others[-1]), call.q, call.k, call.v)
    heads = q.shape[-2]
    rows = len(q) + 128 * call.sequences if call.sequences else len(q) * round_up(q.shape[1], 128)
    copies = blocks(common.multiprocessors(q), call.batch * heads) if call.settings.is_deterministic else 1
    # The softmax's row sums, and q's gradient in float32.
    scratch = [floats(q, rows, heads), floats(q, copies, rows, heads, _kernel_head_size(q))]
    if heads != k.shape[-2]:
        # The gradients of k and v are made for each of q's heads, and then summed.
        scratch += [k.new_empty(*k.shape[:-2], heads, k.shape[-1]) for _ in "kv"]
    return call.launch(gradients, scratch, is_backward=True)


_FORWARD = common.operator(2, _forward, lambda call: _results(call, *common.dense_rows(call.q)))
_BACKWARD = common.operator(2, _backward, _gradients)


class _Attention(torch.autograd.Function):
    """Takes q, k and v; or q, kv and None; or qkv, None and None."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Any, v: Any, cu_q: Any, cu_k: Any, longest: Any, given: _Options
    ) -> Any:
        settings = Settings(
            given.causal,
            *given.window_size,
            has_softcap=given.softcap > 0,
            has_dropout=given.dropout_p > 0,
            has_alibi=given.alibi_slopes is not None,
            is_deterministic=given.deterministic,
            keeps_probabilities=given.return_attn_probs,
            inputs=1 if k is None else 2 if v is None else 3,
        )
        if k is None:
            q, k, v = q.detach().unbind(-3)
        elif v is None:
            k, v = k.detach().unbind(-3)
        size, offsets = q.shape[-1], [] if cu_q is None else [cu_q, cu_k]
        q, k, v = _padded(q), _padded(k), _padded(v)
        ctx.sizes, ctx.settings = common.sizes(q, k, cu_q, longest), common.integers(settings)
        out, lse, probabilities, state = _FORWARD([q, k, v, *offsets], ctx.sizes, ctx.settings)
        ctx.save_for_backward(q, k, v, out, lse, state, *offsets)
        out = out[..., :size]
        return (out, lse, probabilities) if given.return_attn_probs else out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> Any:
        gradients = _BACKWARD([*ctx.saved_tensors, gradient], ctx.sizes, ctx.settings)
        return *(each[..., : gradient.shape[-1]] for each in gradients), *[None] * (7 - len(gradients))


@common.takes(_Options)
def flash_attn_func(q: Tensor, k: Tensor | None, v: Tensor | None, *args: Any, **kwargs: Any) -> Any:
    return _Attention.apply(q, k, v, None, None, None, _Options(*args, **kwargs))


@common.takes(_Options)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    longest = common.length(max_seqlen_q), common.length(max_seqlen_k)
    return _Attention.apply(q, k, v, cu_seqlens_q, cu_seqlens_k, longest, _Options(*args, **kwargs))


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(q, kv, None, *args, **kwargs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(qkv, None, None, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_varlen_func(q, kv, None, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    return flash_attn_varlen_func(
        qkv, None, None, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
@stub
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Launch:
    _, queries, heads, size = q.shape
    keys, settings = (
        common.cache_capacity(k_cache, block_table),
        Settings(causal, *window_size, splits=num_splits),
    )
    call = Call(2, q, k_cache, v_cache, [], 0, queries, keys, settings)
    _check(call)
    has_whole_pages = block_table is None or k_cache.shape[1] % 256 == 0
    require(has_whole_pages, "FlashAttention 2 needs pages of 256 keys or a multiple")
    _lengths = common.cache_lengths(cache_seqlens, k_cache)
    if queries == 1 and size % 8 == 0 and alibi_slopes is None and max(window_size) < 0:
        heads, queries = k_cache.shape[-2], heads // k_cache.shape[-2]
    q, *_held = map(
        _padded, common.dense_rows(*(each for each in (q, k_cache, v_cache, k, v) if each is not None))
    )
    call, out, lse = replace(call, q=q), torch.empty_like(q)[..., :size], common.log_sum_exp(q)
    launch = call.launch((out, lse) if return_softmax_lse else out, _split_scratch(call, heads, queries))
    return launch if k is None else replace(launch, writes=(k_cache, v_cache))
