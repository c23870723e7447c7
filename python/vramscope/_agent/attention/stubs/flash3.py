"""`flash_attn_interface`, which is version 3. vLLM's build of it, on the Hub, adds the argument `s_aux`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...stubs import Launch, stub
from . import common
from .common import Call, Settings, blocks, floats, require, round_up

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

_FP8 = torch.float8_e4m3fn
#: For each size of head that has a kernel, the queries and keys in a tile of the forward pass on Hopper. They
#: only decide the number of splits. Where the mask changes a tile, this has the one that gives more splits.
_FORWARD_TILES = {64: (192, 128), 96: (192, 128), 128: (128, 128), 192: (128, 96), 256: (128, 64)}
#: The same for the backward pass, where they pad the scratch space. On Hopper, these are for a causal mask.
_BACKWARD_TILES = {
    (9, 0): {64: (128, 128), 96: (64, 128), 128: (64, 128), 192: (64, 96), 256: (64, 80)},
    (8, 0): {64: (128, 128), 96: (64, 128), 128: (64, 128), 192: (64, 80), 256: (64, 64)},
    (8, 6): {64: (64, 128), 96: (64, 128), 128: (64, 96), 192: (64, 64), 256: (32, 64)},
}


class _Options(NamedTuple):
    softmax_scale: float | None = None
    causal: bool = False
    qv: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    window_size: tuple[int, int] = (-1, -1)
    attention_chunk: int = 0
    softcap: float = 0.0
    num_splits: int = 1
    pack_gqa: bool | None = None
    deterministic: bool = False
    sm_margin: int = 0
    return_attn_probs: bool = False
    s_aux: Tensor | None = None


def _kernel_head_size(q: Tensor) -> int:
    return min(size for size in _FORWARD_TILES if size >= q.shape[-1])


def _check(call: Call) -> None:
    q, v = call.q, call.v
    major = torch.cuda.get_device_capability(q.device)[0] if q.is_cuda else 0
    call.check((*common.HALVES, _FP8) if major == 9 else common.HALVES)
    require(major <= 9, "FlashAttention 3 has no kernels for GPUs newer than Hopper")
    size, v_size, multiple = q.shape[-1], v.shape[-1], 16 if q.dtype == _FP8 else 8
    require(
        size % multiple == v_size % multiple == 0, f"FlashAttention 3 takes heads in multiples of {multiple}"
    )
    may_differ = major == 9 and ((128 < size <= 192 and 96 < v_size <= 128) or (size <= 64 and v_size <= 512))
    require(size == v_size or may_differ, f"FlashAttention 3 has no kernel for heads of {size} and {v_size}")


def _results(call: Call) -> list[Tensor]:
    q, dtype = call.q, torch.bfloat16 if call.q.dtype == _FP8 else call.q.dtype
    return [q.new_empty(*q.shape[:-1], call.v.shape[-1], dtype=dtype), common.log_sum_exp(q)]


def _splits(q: Tensor, k: Tensor, batch: int, queries: int, keys: int) -> int:
    tile_queries, tile_keys = _FORWARD_TILES[_kernel_head_size(q)]
    tiles = batch * k.shape[-2] * blocks(queries * q.shape[-2] // k.shape[-2], tile_queries)
    count = blocks(keys, tile_keys)
    return (
        common.fewest_good_splits(tiles, common.multiprocessors(q), range(1, count + 1)) if count > 4 else 1
    )


def _forward(call: Call) -> Launch:
    _check(call)
    q, k, _v = common.dense_rows(call.q, call.k, call.v)
    out, lse = _results(call)
    splits, is_varlen = call.settings.splits, bool(call.others)
    if splits < 1:
        # With variable lengths it allows for one long sequence among short ones.
        splits = _splits(q, k, 1 if is_varlen else call.batch, call.queries, call.keys)
    scratch = [floats(q, splits, out.numel()), floats(q, splits, lse.numel())] if splits > 1 else []
    # The scheduler's counters.
    scratch.append(q.new_empty(1 + 3 * call.batch * is_varlen, dtype=torch.int32))
    return call.launch([out, lse], scratch)


def _backward_tile(q: Tensor, settings: Settings) -> tuple[int, int]:
    is_masked, has_softcap = (
        settings.is_causal or max(settings.left, settings.right) >= 0,
        settings.has_softcap,
    )
    capability, size = torch.cuda.get_device_capability(q.device), _kernel_head_size(q)
    queries, keys = _BACKWARD_TILES.get(capability, _BACKWARD_TILES[8, 6])[size]
    if capability == (9, 0) and size == 64 and is_masked and has_softcap:
        queries = 96
    if capability == (9, 0) and size == 128 and not (is_masked or has_softcap):
        queries = 80
    return queries, keys


def _gradients(call: Call) -> list[Tensor]:
    return [torch.empty_like(each) for each in (call.q, call.k, call.v)]


def _backward(call: Call) -> Launch:
    require(call.q.dtype in common.HALVES, "FlashAttention 3 has a backward pass only for fp16 and bf16")
    gradients = _gradients(call)
    _gradient, q, k, _v = common.dense_rows(call.others[-1], call.q, call.k, call.v)
    tile_queries, tile_keys = _backward_tile(q, call.settings)

    def rows(tensor: Tensor, tile: int) -> int:
        if call.sequences:
            return round_up(len(tensor) + call.sequences * tile, tile) * tensor.shape[-2]
        return len(tensor) * round_up(tensor.shape[1], tile) * tensor.shape[-2]

    # Two floats for each row of the softmax, and q's gradient in float32.
    size = _kernel_head_size(q)
    scratch = [floats(q, rows(q, tile_queries), width) for width in (1, 1, size)]
    if q.shape[-2] != k.shape[-2]:
        # The heads that share k and v add to their gradients in float32.
        scratch += [floats(k, rows(k, tile_keys), size) for _ in "kv"]
    semaphores = blocks(call.queries, tile_queries) * call.batch * q.shape[-2]
    scratch.append(q.new_empty(semaphores, dtype=torch.int32))
    return call.launch(gradients, scratch, is_backward=True)


_FORWARD, _BACKWARD = common.operator(3, _forward, _results), common.operator(3, _backward, _gradients)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, cu_q: Any, cu_k: Any, longest: Any, given: _Options
    ) -> Any:
        settings = Settings(given.causal, *given.window_size, given.softcap > 0, given.num_splits)
        ctx.sizes, ctx.settings = common.sizes(q, k, cu_q, longest), common.integers(settings)
        offsets = [] if cu_q is None else [cu_q, cu_k]
        out, lse = _FORWARD([q, k, v, *offsets], ctx.sizes, ctx.settings)
        ctx.save_for_backward(q, k, v, out, lse, *offsets)
        return (out, lse) if given.return_attn_probs else out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> Any:
        return *_BACKWARD([*ctx.saved_tensors, gradient], ctx.sizes, ctx.settings), None, None, None, None


@common.takes(_Options)
def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _Attention.apply(q, k, v, None, None, None, _Options(*args, **kwargs))


@common.takes(_Options)
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    longest = common.length(max_seqlen_q), common.length(max_seqlen_k)
    return _Attention.apply(q, k, v, cu_seqlens_q, cu_seqlens_k, longest, _Options(*args, **kwargs))


@torch.compiler.disable  # type: ignore[untyped-decorator]
@stub
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    cache_seqlens: int | Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    **_: Any,
) -> Launch:
    others, sequences, queries = common.cache_lengths(cache_seqlens, k_cache), 0, q.shape[1]
    if cu_seqlens_q is not None:
        others, sequences, queries = (
            [*others, cu_seqlens_q],
            len(cu_seqlens_q) - 1,
            common.length(max_seqlen_q),
        )
    keys, settings = (
        common.cache_capacity(k_cache, page_table),
        Settings(causal, *window_size, splits=num_splits),
    )
    launch = _forward(Call(3, q, k_cache, v_cache, others, sequences, queries, keys, settings))
    result = tuple(launch.result) if return_softmax_lse else launch.result[0]
    return replace(launch, result=result, writes=() if k is None else (k_cache, v_cache))
