"""What both versions of flash-attn are given, what they check, and how they size their scratch space."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...stubs import Launch, stub
from ...timing import attention
from .. import reports

HALVES = (torch.float16, torch.bfloat16)
MOST_SPLITS = 128


class Settings(NamedTuple):
    """The arguments that bear on memory or time. An operator takes them as a list of integers."""

    is_causal: int
    #: How many keys a query sees on either side, or -1 for all.
    left: int
    right: int
    has_softcap: int = False
    #: Into how many parts the keys are split. With 0, the kernel chooses.
    splits: int = 0
    has_dropout: int = False
    has_alibi: int = False
    is_deterministic: int = False
    keeps_probabilities: int = False
    #: How many tensors q, k and v came in.
    inputs: int = 3


@dataclass(frozen=True)
class Call:
    """One call of a kernel."""

    version: int
    q: Tensor
    k: Tensor
    v: Tensor
    #: Going forward, the offsets or lengths of the sequences. Going backward, the last is the gradient.
    others: Sequence[Tensor]
    #: It is 0 unless their lengths vary.
    sequences: int
    #: In the longest sequence.
    queries: int
    keys: int
    settings: Settings

    @property
    def batch(self) -> int:
        return self.sequences or self.q.shape[0]

    def check(self, dtypes: Sequence[torch.dtype] = HALVES) -> None:
        """Refuse what flash-attn refuses, and note that the stub is in use."""
        name, q, k, v = f"FlashAttention {self.version}", self.q, self.k, self.v
        require(q.is_cuda and k.is_cuda and v.is_cuda, f"{name} needs q, k and v on a GPU")
        reports.stub_ran(self.version)
        capability = torch.cuda.get_device_capability(q.device)
        require(capability >= (8, 0), f"{name} needs an Ampere GPU or a newer one")
        require(q.dtype in dtypes, f"{name} takes fp16 and bf16, and q is {q.dtype}")
        require(q.dtype == k.dtype == v.dtype, f"{name} needs q, k and v to have the same dtype")
        require(q.dim() == (3 if self.sequences else 4), f"{name} cannot take a q of {q.dim()} dimensions")
        require(q.shape[-1] <= 256, f"{name} takes heads of at most 256 dimensions")
        require(q.shape[-1] == k.shape[-1], f"{name} needs heads of the same size in q and k")
        require(k.shape[:-1] == v.shape[:-1], f"{name} needs as many values as keys")
        require(q.shape[-2] % k.shape[-2] == 0, f"{name} needs the number of heads in k to divide that in q")
        for each in self.others:
            require(each.is_cuda and each.dtype == torch.int32, f"{name} needs int32 cu_seqlens")

    def launch(self, result: Any, scratch: Sequence[Tensor], is_backward: bool = False) -> Launch:
        """Describe the kernel, at the moment when it holds all of its scratch space."""
        if scratch:
            cuda, device = torch.cuda, self.q.device
            size, free = sum(each.nbytes for each in scratch), cuda.mem_get_info(device)[0]
            if size > free and size > free + cuda.memory_reserved(device) - cuda.memory_allocated(device):
                reports.scratch_is_tight(self.version)
        work = attention.of_tensors(
            "flash" if self.version == 2 else "fastest",
            (self.q, self.k, self.v),
            self.sequences,
            bool(self.settings.is_causal),
            is_backward,
            self.settings.left,
            bool(self.settings.has_dropout),
        )
        return Launch(f"flash_attn_{self.version}{'_backward' * is_backward}", work, result)


def operator(version: int, kernel: Callable[[Call], Launch], results: Callable[[Call], list[Tensor]]) -> Any:
    """Make a custom operator of a kernel. `torch.compile` sees only its `results`."""

    def read(tensors: list[Tensor], sizes: list[int], settings: list[int]) -> Call:
        (q, k, v, *others), (sequences, queries, keys) = tensors, sizes
        return Call(version, q, k, v, others, sequences, queries, keys, Settings(*settings))

    run = stub(kernel)
    made = torch.library.custom_op(
        f"vramscope::flash{version}{kernel.__name__}",
        lambda *arguments: run(read(*arguments)),
        mutates_args=(),
        schema="(Tensor[] tensors, SymInt[] sizes, int[] settings) -> Tensor[]",
    )
    made.register_fake(lambda *arguments: results(read(*arguments)))
    return made


def sizes(q: Tensor, k: Tensor, cu_q: Tensor | None, longest: Any) -> list[int]:
    """The `sequences`, `queries` and `keys` of a call."""
    return [0, q.shape[1], k.shape[1]] if cu_q is None else [cu_q.shape[0] - 1, *longest]


def integers(settings: Settings) -> list[int]:
    return [int(each or 0) for each in settings]


def takes(options: type) -> Callable[[Any], Any]:
    """Show these fields in a function's signature in place of `*args, **kwargs`. transformers reads it."""

    def decorate(function: Any) -> Any:
        *own, _args, _kwargs = inspect.signature(function).parameters.values()
        function.__signature__ = inspect.Signature([*own, *inspect.signature(options).parameters.values()])
        return function

    return decorate


def blocks(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, size: int) -> int:
    return blocks(count, size) * size


def dense_rows(*tensors: Tensor) -> list[Tensor]:
    """The kernels take any strides but the last."""
    return [each if each.stride(-1) == 1 else each.contiguous() for each in tensors]


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def log_sum_exp(q: Tensor) -> Tensor:
    """A float for each query and head. Variable lengths have no dimension for the batch."""
    return floats(q, *q.shape[:-3], q.shape[-2], q.shape[-3])


def length(longest: Any) -> Any:
    """transformers may give the longest sequence's length as a tensor."""
    return longest.item() if isinstance(longest, Tensor) else longest


def multiprocessors(tensor: Tensor) -> int:
    return int(torch.cuda.get_device_properties(tensor.device).multi_processor_count)


def require(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def fewest_good_splits(tiles: int, slots: int, choices: Iterable[int]) -> int:
    """How many parts to split the keys into, when `tiles` of queries would leave most of the card idle."""
    if not tiles or tiles >= 0.8 * slots:
        return 1
    waves = {splits: tiles * splits / slots for splits in choices if splits <= min(slots, MOST_SPLITS)}
    busy = {splits: count / math.ceil(count) for splits, count in waves.items()}
    return min((splits for splits in busy if busy[splits] >= 0.85 * max(busy.values())), default=1)


def cache_lengths(lengths: int | Tensor | None, cache: Tensor) -> list[Tensor]:
    if isinstance(lengths, int):
        return [cache.new_full(cache.shape[:1], lengths, dtype=torch.int32)]
    return [] if lengths is None else [lengths]


def cache_capacity(cache: Tensor, pages: Tensor | None) -> int:
    """The most keys that a sequence can have in a cache, which may be paged."""
    return cache.shape[1] * (1 if pages is None else pages.shape[1])
