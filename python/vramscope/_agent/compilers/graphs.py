"""Keeps the graphs that Inductor and AOTAutograd compiled, where that changes nothing in the report."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..hooks import Call
from ..scratch import SCRATCH
from . import cache, folders

#: Any compiling makes a few tensors of one element. More than this many bytes could decide a peak.
_NEGLIGIBLE_BYTES = 1 << 16
#: The libraries of operators that change only with torch's version.
_TORCH_LIBRARIES = {"aten", "prims", "inductor", "_c10d_functional", "_c10d_functional_autograd", "c10d"}


class _Compiler:
    """One of the two compilers, each of which has a cache of graphs. AOTAutograd calls Inductor.

    Compiling may allocate on the card, as when it times a padded product against a plain one. A graph from
    the cache would hide that peak. So once it has happened, no graph of the run is kept: a later one may have
    been spared those allocations only because the timings were at hand.
    """

    def __init__(self, name: str, folder_of: Callable[[str], Path]) -> None:
        self.name, self._folder_of = name, folder_of
        #: The bytes that had been allocated when each of the calls under way began.
        self._starts: list[int] = []
        self._keys_to_keep: set[str] = set()

    def watch(self, call: Call) -> Any:
        self._starts.append(_ever_allocated())
        try:
            return call()
        finally:
            self._look_for_allocations()
            self._starts.pop()

    def note_allocation(self) -> None:
        if self._starts:
            self._marker().touch()

    def extend_key(self, call: Call, graph: Any, may_keep: bool) -> tuple[str, list[str]]:
        """Add to PyTorch's key where the code is, and the sizes that a dynamic graph was tuned for."""
        key, explanation = call()
        places = [(node.stack_trace or "").replace(str(SCRATCH), "") for node in _nodes(graph)]
        sizes = [each.node.hint for each in call["example_inputs"] if isinstance(each, torch.SymInt)]
        key = key[0] + hashlib.sha256(repr((key, places, sizes)).encode()).hexdigest()
        if may_keep and self._starts:
            self._keys_to_keep.add(key)
        return key, explanation

    def look_up(self, call: Call) -> Any:
        if cache.restore(f"{self.name} {call['key']}", self._folder_of(call["key"])):
            _make_small_tensor()
        return call()

    def save(self, call: Call) -> None:
        call()
        self._look_for_allocations()
        key = call["key"]
        if key in self._keys_to_keep and not self._marker().exists():
            cache.keep(f"{self.name} {key}", self._folder_of(key).glob("[!.]*"))

    def _look_for_allocations(self) -> None:
        if self._starts and _ever_allocated() - self._starts[0] > _NEGLIGIBLE_BYTES:
            self.note_allocation()

    def _marker(self) -> Path:
        """The file that says that compiling has allocated. All ranks see it, as they share their timings."""
        return folders.of_run("allocated") / self.name


def _inductor_folder(key: str) -> Path:
    return Path(sys.modules["torch._inductor.codecache"].FxGraphCache._get_tmp_dir_for_key(key))


def _autograd_folder(key: str) -> Path:
    return Path(
        sys.modules["torch._functorch._aot_autograd.autograd_cache"].AOTAutogradCache._get_tmp_dir(), key
    )


_INDUCTOR, _AUTOGRAD = _Compiler("inductor", _inductor_folder), _Compiler("autograd", _autograd_folder)
watch_inductor, look_up_inductor, save_inductor = _INDUCTOR.watch, _INDUCTOR.look_up, _INDUCTOR.save
watch_autograd, look_up_autograd, save_autograd = _AUTOGRAD.watch, _AUTOGRAD.look_up, _AUTOGRAD.save


def note_allocation() -> None:
    """Say that the card is about to be used. It matters only if a graph is being compiled."""
    _INDUCTOR.note_allocation()
    _AUTOGRAD.note_allocation()


def leave_out_kernels(_call: Call) -> bool:
    """Bundle no kernels with a graph. A bundle has scratch paths, and may hold only a tuning's winner."""
    return False


def inductor_key(call: Call) -> Any:
    config = sys.modules["torch._inductor.config"]
    # These may time their choices in other processes, whose allocations are not seen from here.
    is_tuned = config.max_autotune or config.max_autotune_gemm
    return _INDUCTOR.extend_key(call, call["gm"], may_keep=not is_tuned)


def autograd_key(call: Call) -> Any:
    graph = call["gm"] if call["mod"] is None else call["mod"]
    # The key does not cover a custom operator's backward pass, which may since have been edited.
    return _AUTOGRAD.extend_key(call, graph, may_keep=not any(map(_is_custom, _nodes(graph))))


def _nodes(graph: torch.nn.Module) -> Iterator[Any]:
    """The nodes of a graph, and of the graphs within it."""
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from module.graph.nodes


def _is_custom(node: Any) -> bool:
    packet = getattr(node.target, "overloadpacket", node.target)
    is_operator = isinstance(packet, torch._ops.OpOverloadPacket)
    return is_operator and packet._qualified_op_name.partition("::")[0] not in _TORCH_LIBRARIES


def _make_small_tensor() -> None:
    """Leave the allocator with a segment of 2 MiB, as the few tensors that compiling makes would have."""
    if torch.cuda.is_initialized():
        torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(1))


def _ever_allocated() -> int:
    if not torch.cuda.is_initialized():
        return 0
    cards = map(torch.cuda.memory_stats, range(torch.cuda.device_count()))
    return sum(each.get("allocated_bytes.all.allocated", 0) for each in cards)
