"""What a kernel does, in the terms that decide its time. `work.rs` says what each field means."""

from dataclasses import dataclass
from typing import Literal

Precision = Literal["float64", "float32", "tf32", "half", "bfloat16", "byte", "fp4"]
Backend = Literal["flash", "efficient", "cudnn", "fastest"]
Pattern = Literal[
    "contiguous",
    "strided",
    "indexed",
    "reduction",
    "softmax",
    "long_softmax",
    "normalization",
    "window",
    "lists",
    "fused",
]


@dataclass(frozen=True)
class Matmul:
    batch: int
    m: int
    n: int
    k: int
    precision: Precision
    is_aligned: bool = True
    weight_bits: float | None = None
    is_unpacked_first: bool = False


@dataclass(frozen=True)
class Attention:
    backend: Backend
    precision: Precision
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_size: int
    value_size: int
    is_causal: bool
    is_backward: bool = False
    window: int | None = None


@dataclass(frozen=True)
class Convolution:
    precision: Precision
    input_pixels: int
    output_pixels: int
    input_channels: int
    output_channels: int
    groups: int
    taps: int
    is_channels_last: bool
    gradients: int = 0


@dataclass(frozen=True)
class Traffic:
    pattern: Pattern
    bytes: int
    elements: int


@dataclass(frozen=True)
class AllReduce:
    ranks: int
    bytes: int


@dataclass(frozen=True)
class Spin:
    cycles: int


Work = Matmul | Attention | Convolution | Traffic | AllReduce | Spin
