"""For `gpus --measure`: what large kernels reach on the first card. It takes under 1 GiB."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ..._protocol.worker import CardRates
from . import clocks

#: A card reaches its power limit, and slows down, only after a while. So the work runs this long, twice,
#: and the second time is measured.
_SECONDS_EACH = 2.0
_MAX_CALLS = 2000
#: Far more than any L2 cache holds.
_BYTES = 256 << 20


def read() -> CardRates:
    torch.set_float32_matmul_precision("highest")
    return CardRates(
        float32_tflops=_matmul(4096, torch.float32),
        half_tflops=_matmul(8192, torch.float16),
        bfloat16_tflops=_matmul(8192, torch.bfloat16)
        if torch.cuda.get_device_capability() >= (8, 0)
        else None,
        memory_gb_per_s=_memory(),
        host_gb_per_s=_from_host(),
    )


def _matmul(side: int, dtype: torch.dtype) -> float:
    # Zeros would draw less power, and so run faster than real data does.
    first, second = torch.randn(2, side, side, dtype=dtype, device="cuda")
    return _rate(2 * side**3 / 1e12, lambda: first @ second)


def _memory() -> float:
    first, second = torch.randn(2, _BYTES // 4, device="cuda")
    return _rate(3 * _BYTES / 1e9, lambda: first + second)


def _from_host() -> float:
    pinned = torch.empty(_BYTES, dtype=torch.uint8, pin_memory=True)
    return _rate(_BYTES / 1e9, lambda: pinned.cuda(non_blocking=True))


def _rate(amount: float, work: Callable[[], object]) -> float:
    work()
    calls = min(1 + int(_SECONDS_EACH / _seconds(work, 1)), _MAX_CALLS)
    _seconds(work, calls)
    return round(amount * calls / _seconds(work, calls), 2)


def _seconds(work: Callable[[], object], calls: int) -> float:
    def repeat() -> None:
        for _ in range(calls):
            work()

    return clocks.sample(clocks.CudaClock(), repeat, generating=False).seconds
