"""Single operators on large tensors. It prints the memory that each takes and its time, as a line of JSON.

Usage: operators.py GROUP...
"""

import itertools
import json
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from common import seconds
from torch import Tensor, linalg, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Calls = Iterator[tuple[str, Callable[[], object]]]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "tf32": torch.float32}
#: The card spins for so many cycles while the host queues the calls, so that the time is the card's alone.
HEAD_START = 4_000_000


def normal(dtype: str, *shape: int) -> Tensor:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = dtype == "tf32"
    return torch.randn(shape, dtype=DTYPES[dtype], device="cuda")


def both_ways(name: str, function: Callable[..., Tensor], *inputs: Tensor) -> Calls:
    leaves = [each.detach().requires_grad_() for each in inputs]
    yield f"{name} forward", partial(function, *leaves)
    output = function(*leaves)
    gradient = torch.randn_like(output)
    yield f"{name} backward", partial(torch.autograd.grad, output, leaves, gradient, retain_graph=True)


def convolution(
    dtype: str, is_last: bool, shape: list[int], out: int, taps: int, stride: int, groups: int
) -> Calls:
    rank = len(shape) - 2
    x, w = normal(dtype, *shape), normal(dtype, out, shape[1] // groups, *[taps] * rank)
    if is_last:
        x, w = (each.movedim(1, -1).contiguous().movedim(-1, 1) for each in (x, w))
    settings = [stride] * rank, [taps // 2] * rank, [1] * rank, False, [0] * rank, groups
    name = f"{dtype} {'last' if is_last else 'first'} {shape} to {out}, {taps=} {stride=} {groups=}"
    yield f"{name} forward", partial(torch.convolution, x, w, None, *settings)
    dy = torch.randn_like(torch.convolution(x, w, None, *settings))
    backward = partial(torch.ops.aten.convolution_backward, dy, x, w, None, *settings)
    yield f"{name} input", partial(backward, [True, False, False])
    yield f"{name} weight", partial(backward, [False, True, False])


def convolutions(seed: int = 0) -> Calls:
    pick = random.Random(seed).choice
    for _ in range(160):
        rank, channels = pick([1, 2, 2, 2, 2, 3]), pick([3, 32, 64, 96, 128, 256, 320, 512, 1024])
        side = pick({1: [500, 3000], 2: [14, 28, 56, 64, 128, 256], 3: [8, 16, 32]}[rank])
        batch = min(max(pick([1 << 22, 1 << 24, 1 << 26]) // (max(channels, 64) * side**rank), 1), 256)
        groups = pick([1, 1, 1, 1, 1, 1, channels, 8]) if channels > 3 else 1
        out = channels if groups > 1 else pick([channels, channels, 2 * channels, 64]) if channels > 3 else 64
        dtype, is_last = (
            pick(["bf16", "fp16", "tf32", "tf32", "fp32"]),
            rank > 1 and pick([False, False, True]),
        )
        taps = pick([1, 3, 3, 3, 7 if rank < 3 and (channels == 3 or groups > 8) else 3])
        yield from convolution(
            dtype, is_last, [batch, channels, *[side] * rank], out, taps, pick([1, 1, 2]), groups
        )


def more_convolutions() -> Calls:
    """The rule for workspaces was not chosen with these in view."""
    return convolutions(seed=1)


def attention() -> Calls:
    shapes = [(4, 32, 8, 2048, 64), (2, 32, 8, 4096, 128), (32, 16, 16, 512, 64), (1, 8, 8, 16_384, 128)]
    for backend, (batch, heads, kv, length, size), causal in itertools.product(
        ["cudnn", "flash", "efficient"], [*shapes, (128, 12, 12, 197, 64)], [False, True]
    ):
        kv = heads if backend == "efficient" else kv
        inputs = [normal("bf16", batch, length, each, size).transpose(1, 2) for each in (heads, kv, kv)]
        call = partial(functional.scaled_dot_product_attention, is_causal=causal, enable_gqa=kv < heads)
        with sdpa_kernel(getattr(SDPBackend, f"{backend.upper()}_ATTENTION")):
            yield from both_ways(
                f"{backend} {batch=} {heads=} {kv=} {length=} {size=} {causal=}", call, *inputs
            )
    yield from attention_with("plain", "mask")


def dropout() -> Calls:
    """Later versions of PyTorch do not give this to cuDNN."""
    return attention_with("dropout")


def attention_with(*extras: str) -> Calls:
    for (backend, dtype), (batch, heads, length, size), extra in itertools.product(
        [("cudnn", "bf16"), ("flash", "bf16"), ("efficient", "bf16"), ("efficient", "fp32")],
        [(32, 12, 256, 64), (8, 12, 1024, 64), (2, 32, 2048, 128)],
        extras,
    ):
        if (backend, extra) == ("flash", "mask"):
            continue
        inputs = [normal(dtype, batch, length, heads, size).transpose(1, 2) for _ in range(3)]
        settings = {
            "dropout": {"dropout_p": 0.1},
            "mask": {"attn_mask": normal(dtype, batch, 1, length, length)},
        }
        call = partial(functional.scaled_dot_product_attention, **settings.get(extra, {}))
        with sdpa_kernel(getattr(SDPBackend, f"{backend.upper()}_ATTENTION")):
            yield from both_ways(
                f"{backend} {dtype} {extra} {batch=} {heads=} {length=} {size=}", call, *inputs
            )


def products() -> Calls:
    shapes = [
        (8192, 8192, 8192),
        (4096, 14_336, 4096),
        (8192, 768, 768),
        (512, 4096, 4096),
        (16, 14_336, 4096),
    ]
    shapes += [
        (1, 14_336, 4096),
        (4096, 16, 4096),
        (4096, 4096, 16),
        (8192, 50_257, 768),
        (8192, 30_522, 768),
    ]
    for dtype, (m, n, k) in itertools.product(["bf16", "tf32", "fp32"], [*shapes, (8192, 1004, 768)]):
        yield from both_ways(
            f"{dtype} {m=} {n=} {k=}", functional.linear, normal(dtype, m, k), normal(dtype, n, k)
        )


def normalization() -> Calls:
    for dtype, shape, layout in itertools.product(
        ["bf16", "fp16", "fp32"],
        [(128, 256, 56, 56), (64, 1024, 14, 14), (2, 128, 512, 512), (64, 32, 112, 112), (4, 640, 64, 64)],
        ["first", "last"],
    ):
        x = normal(dtype, *shape)
        x = x.contiguous(memory_format=torch.channels_last) if layout == "last" else x
        layers = {"batch": nn.BatchNorm2d(shape[1]), "group": nn.GroupNorm(32, shape[1], dtype=x.dtype)}
        for name, layer in layers.items():
            yield from both_ways(f"{name} {dtype} {layout} {shape}", layer.cuda(), x)
        yield f"frozen {dtype} {layout} {shape}", torch.no_grad()(partial(layers["batch"].eval(), x))
    for dtype, shape in itertools.product(
        ["bf16", "fp32"], [(400_000, 96), (25_000, 384), (16_384, 768), (4096, 2048)]
    ):
        x, weight = normal(dtype, *shape), normal(dtype, shape[1])
        yield from both_ways(
            f"layer {dtype} {shape}", lambda x, w: functional.layer_norm(x, w.shape, w, w), x, weight
        )
        yield f"sum of rows {dtype} {shape}", partial(x.sum, 0)


def recurrent() -> Calls:
    for kind, dtype, (length, batch, width, layers, ways) in itertools.product(
        [nn.LSTM, nn.GRU, nn.RNN],
        ["tf32", "fp16"],
        [(256, 64, 1024, 3, 1), (100, 128, 256, 2, 2), (500, 16, 512, 1, 1)],
    ):
        x = normal(dtype, length, batch, width)
        layer = kind(width, width, layers, bidirectional=ways == 2, device="cuda", dtype=x.dtype)
        name = f"{kind.__name__} {dtype} {length=} {batch=} {width=} {layers=} {ways=}"
        yield f"{name} inference", torch.no_grad()(partial(layer.eval(), x))
        layer.train()
        yield f"{name} training", lambda layer=layer, x=x: layer(x)[0].sum().backward()


def solvers() -> Calls:
    for shape in [(2048, 2048), (256, 64, 64)]:
        x = normal("fp32", *shape)
        positive = x @ x.mT + torch.eye(shape[-1], device="cuda")
        for function in (linalg.qr, linalg.svd, linalg.eigh, linalg.cholesky, linalg.inv):
            yield f"{function.__name__} {shape}", partial(function, positive)
    for shape in [(4096, 4096), (64, 1000, 1000), (16, 480_000), (1024, 4099)]:
        for function in (torch.fft.rfft, torch.fft.fft2):
            yield f"{function.__name__} {shape}", partial(function, normal("fp32", *shape))


def traffic() -> Calls:
    for dtype in ("bf16", "fp32"):
        x, y, logits = normal(dtype, 16_384, 4096), normal(dtype, 16_384, 4096), normal(dtype, 2048, 128_256)
        images, row = x.view(64, 256, 64, 64), x[0]
        rows = torch.randint(16_384, (16_384,), device="cuda")
        differentiable: dict[str, tuple[Any, ...]] = {
            "product": (torch.mul, x, y),
            "broadcast": (torch.mul, x, row),
            "gelu": (functional.gelu, x),
            "silu": (functional.silu, x),
            "dropout": (functional.dropout, x),
            "layer norm": (lambda x, w: functional.layer_norm(x, [4096], w, w), x, row),
            "rms norm": (lambda x, w: functional.rms_norm(x, [4096], w), x, row),
            "softmax": (partial(torch.softmax, dim=-1), x),
            "short softmax": (partial(torch.softmax, dim=-1), x.view(-1, 512)),
            "long softmax": (partial(torch.log_softmax, dim=-1), logits),
            "embedding": (partial(functional.embedding, rows), x),
            "index": (lambda x, rows=rows: x[rows], x),
            "max pool": (partial(functional.max_pool2d, kernel_size=3, stride=2), images),
            "mean pool": (partial(functional.avg_pool2d, kernel_size=2), images),
            "nearest": (partial(functional.interpolate, scale_factor=2), images),
            "bilinear": (partial(functional.interpolate, scale_factor=2, mode="bilinear"), images),
        }
        for name, (function, *inputs) in differentiable.items():
            yield from both_ways(f"{name} {dtype}", function, *inputs)
        plain = {
            "cast": partial(x.to, torch.float32 if dtype == "bf16" else torch.bfloat16),
            "transpose": x.T.contiguous,
            "heads": x.view(8, 2048, 32, 128).transpose(1, 2).contiguous,
            "cat": partial(torch.cat, [x, y], -1),
            "zeros": partial(torch.zeros_like, x),
            "random": partial(torch.randn_like, x),
            "sum": x.sum,
            "sum of rows": partial(x.sum, 0),
            "sum of columns": partial(x.sum, 1),
            "cumsum": partial(x.cumsum, 1),
            "flat cumsum": partial(x.flatten().cumsum, 0),
            "sort": partial(logits[:256].sort, -1),
            "flat sort": x.flatten().sort,
            "top k": partial(logits.topk, 50),
            "index add": partial(y.index_add, 0, rows, x),
        }
        yield from ((f"{name} {dtype}", call) for name, call in plain.items())


def optimizers() -> Calls:
    for dtype, shape, is_fused in itertools.product(
        ["bf16", "fp32"], [(4096, 4096), (1024, 2048)], [False, True]
    ):
        parameters = [normal(dtype, *shape) for _ in range(64)]
        for each in parameters:
            each.grad = torch.randn_like(each)
        yield f"adamw {dtype} {shape} {is_fused=}", torch.optim.AdamW(parameters, fused=is_fused or None).step


def copies() -> Calls:
    on_card = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    for name, is_pinned in {"pinned": True, "pageable": False}.items():
        on_host = torch.ones(256 << 20, dtype=torch.uint8, pin_memory=is_pinned)
        yield f"{name} to the card", partial(on_card.copy_, on_host, non_blocking=True)
        yield f"{name} from the card", partial(on_host.copy_, on_card, non_blocking=True)


GROUPS = {
    each.__name__: each
    for each in (
        convolutions,
        more_convolutions,
        attention,
        dropout,
        products,
        normalization,
        recurrent,
        solvers,
        traffic,
        optimizers,
        copies,
    )
}


def read(call: Callable[[], object]) -> dict[str, float]:
    """What a call asks the allocator for at its peak, with its results, once the libraries have warmed up."""
    call()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    requested = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    torch.cuda._sleep(HEAD_START)
    return {"requested": requested, "seconds": seconds(call, 3)}


if __name__ == "__main__":
    # Autograd's thread may hold one call's gradients until the next has begun.
    torch.autograd.set_multithreading_enabled(False)
    for group in sys.argv[1:]:
        print(json.dumps({f"{group}: {name}": read(call) for name, call in GROUPS[group]()}), flush=True)
