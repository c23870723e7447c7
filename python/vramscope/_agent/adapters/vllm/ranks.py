"""Follows one rank through its start, and records what each stage takes."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from ...._protocol import journal
from ...._protocol.journal import Category
from ... import failures, labels, native, probe
from ...hooks import Call
from ...values.computing import memory
from . import fallbacks, server

_taken = journal.EngineRank()


def add_stop(worker: type) -> None:
    setattr(worker, server.STOP, server.stop)


def record_failure(call: Call) -> Any:
    """vLLM catches a rank's error, and may then wait for the other ranks, which wait for this one."""
    try:
        return call()
    except Exception as error:
        probe.record(failures.describe(error, journal.Failed))
        raise


def _record(**sizes: int) -> None:
    global _taken
    _taken = dataclasses.replace(_taken, **sizes)
    probe.record(_taken)


def _size_context(worker: Any, has_run: bool) -> None:
    ranks = worker.parallel_config.world_size_across_dp
    native.vgpu_server_context(ranks, has_run)


def init_device(call: Call) -> None:
    """It ends with the reading of free memory that all later ones are compared with."""
    worker = call["self"]
    _size_context(worker, has_run=False)
    call()
    _size_context(worker, has_run=True)


def load_model(call: Call) -> None:
    worker = call["self"]
    if worker.model_config.quantization:
        memory.expect_packed_weights()
    fallbacks.check(worker.vllm_config)
    call()
    _record(weights=int(worker.model_runner.model_memory_usage))
    labels.note_moved(worker.get_model())
    labels.end_loading()
    labels.enter(Category.ACTIVATIONS)


def profile(call: Call) -> None:
    before = torch.cuda.memory_allocated()
    call()
    _record(activations=torch.cuda.max_memory_allocated() - before)


def capture(call: Call) -> Any:
    size = call()
    _record(cuda_graphs=max(size or 0, 0))
    return size


def allocate_cache(call: Call) -> None:
    plan = call["kv_cache_config"]
    tensors = [each for each in plan.kv_cache_tensors if not getattr(each, "host_resident", False)]
    if tensors:
        # Tensors that have an offset are parts of one allocation, and each gives its whole size.
        combine: Any = max if hasattr(tensors[0], "offset") else sum
        _record(block=combine(each.size for each in tensors) // plan.num_blocks)
    call()
    labels.label(getattr(call["self"].model_runner, "kv_caches", ()), Category.KV_CACHE)
