"""Records an engine's settings, and the cache that it ends up with."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from typing import Any

from ...._protocol import journal, variables
from ... import failures, probe
from ...hooks import Call
from . import server

_LONGEST = re.compile(r"estimated maximum model length is (\d+)")
_IN_THE_HUBS_CACHE = re.compile(r"/models--([^/]+)/snapshots/")


def stop_with_the_ranks(call: Call) -> Any:
    answers = call()
    if call["method"] == server.STOP:
        server.stop()
    return answers


def start(call: Call) -> None:
    """It records nothing until the ranks have been forked, since they could not keep records after that."""
    config = call["vllm_config"]
    try:
        call()
    except Exception as error:
        longest = _LONGEST.search(str(error))
        _record(config, None, int(longest[1]) if longest else None)
        # A rank has recorded its own error, which this only repeats.
        follows = str(error).startswith(("Worker failed", "WorkerProc"))
        probe.record(dataclasses.replace(failures.describe(error, journal.Failed), follows=follows))
        raise
    _record(config, _cache(call["self"]), None)


def _record(config: Any, cache: journal.EngineCache | None, longest_length: int | None) -> None:
    probe.record(journal.Engine(_settings(config), variables.SERVER in os.environ, cache, longest_length))


def _settings(config: Any) -> journal.EngineSettings:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    # Offline, vLLM replaces a Hub id with its folder, which a dry run has in a temporary place.
    cached = _IN_THE_HUBS_CACHE.search(model.model)
    return journal.EngineSettings(
        engine="vllm",
        model=cached[1].replace("--", "/") if cached else model.model,
        architecture=model.architecture,
        quantization=model.quantization,
        dtype=str(model.dtype).removeprefix("torch."),
        kv_cache_dtype=cache.cache_dtype,
        length=model.max_model_len,
        tensor_parallel=parallel.tensor_parallel_size,
        pipeline_parallel=parallel.pipeline_parallel_size,
        data_parallel=parallel.data_parallel_size,
        max_sequences=config.scheduler_config.max_num_seqs,
        max_batched_tokens=config.scheduler_config.max_num_batched_tokens,
        memory_utilization=cache.gpu_memory_utilization or cache.resolved_gpu_memory_utilization,
        eager=model.enforce_eager,
        speculative=config.speculative_config is not None,
    )


def _cache(core: Any) -> journal.EngineCache | None:
    """The tokens are those that this version of vLLM logs. For a sliding window, versions differ in that."""
    config, plan = core.vllm_config, core.scheduler.kv_cache_config
    groups = plan.kv_cache_groups
    if not groups:
        return None
    sizing = sys.modules["vllm.v1.core.kv_cache_utils"]
    if hasattr(sizing, "get_kv_cache_capacity"):
        tokens, requests = sizing.get_kv_cache_capacity(config, plan)
    else:
        block = min(group.kv_cache_spec.block_size for group in groups)
        tokens = plan.num_blocks // len(groups) * block * config.parallel_config.decode_context_parallel_size
        requests = sizing.get_max_concurrency_for_kv_cache_config(config, plan)
    is_sized_last = bool(getattr(config.cache_config, "enable_extensible_kv_cache", False))
    # An encoder's output takes blocks too, which only vLLM's own sum counts.
    model = config.model_config
    users = (
        int(requests) if model.is_encoder_decoder else max(users_held(core.scheduler, model.max_model_len), 1)
    )
    return journal.EngineCache(plan.num_blocks, tokens, requests, users, is_sized_last)


def users_held(scheduler: Any, length: int) -> int:
    """Take one request through the cache manager. The last user needs room for the most that it holds."""
    from vllm import SamplingParams
    from vllm.v1.request import Request

    manager, budget = scheduler.kv_cache_manager, scheduler.max_num_scheduled_tokens
    options = {"num_lookahead_tokens": scheduler.num_lookahead_tokens, "delay_cache_blocks": True}
    request = Request("held", [0] * length, SamplingParams(max_tokens=1), None)
    free, held = manager.block_pool.get_num_free_blocks(), []
    for end in sorted({*range(budget, length, budget), max(length - 1, 1), length}):
        tokens = end - request.num_computed_tokens
        if manager.allocate_slots(request, tokens, **options) is None:
            break
        held.append(free - manager.block_pool.get_num_free_blocks())
        request.num_computed_tokens = end
        # A part of the prompt keeps its blocks while the next is scheduled.
        is_in_flight = scheduler.scheduler_config.async_scheduling and end < length - 1
        request.num_in_flight_tokens = tokens if is_in_flight else 0
    request.num_in_flight_tokens = 0
    manager.free(request)
    return (free - max(held)) // max(held[-1], 1) + 1 if request.num_computed_tokens == length else 0
