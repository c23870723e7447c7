"""The worker's changes to other libraries. Each is installed where it is needed, and `doctor` checks all."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from .._agent.hooks import FIGURE, SAFETY, SPEED, Call, Patch, Replace
from .._protocol import variables


def _unpack_on_the_card(convert: Any) -> Any:
    """When a card runs out, transformers 5 unpacks on the host, which would take the RAM and not help."""
    return convert.__globals__.get("_convert_moe_packed_tensors", convert)


def _quantize_without_reading(call: Call) -> Any:
    """bitsandbytes first converts a weight to float16 on the host, which would read the whole sparse file."""
    torch, weight = sys.modules["torch"], call.first
    if weight.device.type == "cpu":
        weight.data = torch.empty(weight.shape, dtype=torch.float16)
    return call()


def _mirror_store(original: Any) -> Any:
    from .serve import mirror

    return mirror.create(original)


def _own_file_for_each_rank(call: Call) -> list[int]:
    """FlashInfer's ranks send each other a descriptor of their memory, and close all that they have."""
    _, own = call.values
    return [own, *(os.dup(own) for _ in range(1, int(os.environ[variables.WORLD_SIZE])))]


def _draw_if_computing(call: Call) -> Any:
    from .._agent.values.computing.cpu import is_computing

    return call() if is_computing.get() else call.first


# transformers would carry on after an error, even for want of memory, and raise another with no cause.
_STOP_AT_AN_ERROR = Patch(
    "transformers.core_model_loading:log_conversion_errors", lambda _call: nullcontext(), SPEED, since=(5, 0)
)
_UNPACK_MXFP4 = Replace(
    "transformers.integrations.mxfp4:convert_moe_packed_tensors", _unpack_on_the_card, SPEED, since=(4, 55)
)
_SKIP_DRAWS = Patch("torch.nn.init:kaiming_uniform_", _draw_if_computing, SPEED)
QUANTIZE_WITHOUT_READING = Patch(
    "bitsandbytes.nn.modules:Int8Params._quantize", _quantize_without_reading, SPEED
)
INSPECT_IN_THIS_PROCESS = Patch(
    "vllm.model_executor.models.registry:_run_in_subprocess", lambda call: call.first(), SPEED
)
_COMMUNICATORS = "vllm.distributed.device_communicators"
_EXCHANGES = "flashinfer.comm.fd_exchange:{} | flashinfer.comm.mnnvl:PosixFDHandleExchanger.{}"
#: With these, one of vLLM's ranks stands for its tensor-parallel group.
LONE_RANK = [
    Replace("torch.distributed.rendezvous:_create_c10d_store", _mirror_store, SAFETY),
    Patch(
        "vllm.distributed.parallel_state:in_the_same_node_as", lambda call: [True] * call.first.size(), SAFETY
    ),
    Patch(f"{_COMMUNICATORS}.shm_broadcast:MessageQueue.create_from_process_group", lambda _: None, SAFETY),
    Patch(
        f"{_COMMUNICATORS}.custom_all_reduce:CustomAllreduce.register_graph_buffers", lambda _: None, SAFETY
    ),
    Patch(_EXCHANGES.format("exchange_fds", "allgather"), _own_file_for_each_rank, FIGURE),
    Patch(_EXCHANGES.format("broadcast_fd", "broadcast"), lambda call: list(call.values)[1], FIGURE),
]
PATCHES = [
    *(_STOP_AT_AN_ERROR, _UNPACK_MXFP4, _SKIP_DRAWS, QUANTIZE_WITHOUT_READING, INSPECT_IN_THIS_PROCESS),
    *LONE_RANK,
]


def prepare_to_load_quantized() -> None:
    """Have transformers load in one thread and stop at an error, and the values layer leave weights alone."""
    # Threads would allocate in another order each time.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    _STOP_AT_AN_ERROR.install()
    _UNPACK_MXFP4.install()
    if variables.is_dry_run():
        from .._agent.values.computing import memory

        memory.expect_packed_weights()


@contextmanager
def without_values() -> Iterator[None]:
    """In a dry run, neither draw nor convert the weights that are made within. No kernel will read them."""
    if not variables.is_dry_run():
        yield
        return
    from .._agent.values.computing.cpu import is_computing

    _SKIP_DRAWS.install()
    before = is_computing.set(False)
    try:
        yield
    finally:
        is_computing.reset(before)
