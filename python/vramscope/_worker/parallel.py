"""A model on several cards. With DDP and FSDP this process is rank 0, and stands for all the ranks."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch

from .._agent import environment
from .._protocol.job import Job


def join(job: Job) -> None:
    if not torch.distributed.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(job.cards))
        store = torch._C._distributed_c10d.HashStore()
        torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=job.cards)


def _blocks(model: Any) -> list[str]:
    """The classes of the repeated layers, which stay whole on one card."""
    lists = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    declared = {name for each in model.modules() for name in getattr(each, "_no_split_modules", None) or ()}
    return sorted(declared or {type(layer).__name__ for each in lists for layer in each})


def replicate(job: Job, model: Any, has_unused_parameters: bool) -> Any:
    join(job)
    return torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=has_unused_parameters)


def shard(job: Job, model: Any, compute_dtype: torch.dtype | None) -> None:
    """Shard each layer while it is on `meta` or the host, so that no card ever holds the whole.

    With a `compute_dtype`, this does as accelerate does: what is trained is sharded in float32 and what is
    frozen keeps its dtype, and both are gathered and reduced in the `compute_dtype`.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    join(job)
    mesh = torch.distributed.device_mesh.init_device_mesh("cuda", (job.cards,))
    policy, blocks = (
        MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=compute_dtype),
        _blocks(model),
    )
    if compute_dtype and job.mode == "train":
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
        if job.lora and environment.release(torch.__version__) < (2, 8):
            # Until then, frozen weights could not be in a group with trained ones of another dtype.
            for module in model.modules():
                if any(each.requires_grad for each in module.parameters(recurse=False)):
                    fully_shard(module, mesh=mesh, mp_policy=policy)
    # An embedding table may be tied to the head, and must then be sharded with it.
    layers = [
        each
        for each in model.modules()
        if type(each).__name__ in blocks and "Embedding" not in type(each).__name__
    ]
    for module in (*reversed(layers), model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    if any(each.is_meta for each in model.parameters()):
        model.to_empty(device="cuda")


def split_products(job: Job, model: Any, is_mixed: bool) -> None:
    """Do to a model on `meta` what `from_pretrained` does with a `distributed_config`."""
    join(job)
    tensor, replicas = job.mesh.tensor_parallel or 1, job.mesh.replicas or 1
    sizes = {"tp_size": tensor, "fsdp_size": job.cards // tensor // replicas, "dp_replicate_size": replicas}
    config, _, meshes = model.prepare_distribute_model(sizes | {"fsdp_mixed_precision": is_mixed})
    model.maybe_distribute_model(model, config, meshes).to_empty(device="cuda")
    model.tie_weights()


def local_shards(parameters: list[Any]) -> tuple[list[Any], Callable[[], None]]:
    """This rank's part of each parameter, and a function that hands the gradients over to those parts.

    An optimizer allocates just the same for them. Over whole DTensors, its first step takes time that grows
    with the square of their number.
    """
    shards = [_local(parameter.detach()) for parameter in parameters]

    def hand_over() -> None:
        for parameter, part in zip(parameters, shards, strict=True):
            if (gradient := parameter.grad) is not None:
                if hasattr(gradient, "placements") and gradient.placements != parameter.placements:
                    gradient = gradient.redistribute(placements=parameter.placements)
                part.grad, parameter.grad = _local(gradient), None

    return shards, hand_over


def _local(tensor: Any) -> Any:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def split(job: Job, model: Any, put: Callable[[Callable[[str], str]], None]) -> None:
    """Deal the layers out as `device_map="auto"` does. `put` places the model, given each module's device."""
    from accelerate import dispatch_model, infer_auto_device_map
    from accelerate.utils import get_balanced_memory

    def deal(room: int) -> dict[str, Any]:
        options = {"no_split_module_classes": _blocks(model)}
        shares = get_balanced_memory(model, dict.fromkeys(range(job.cards), room), **options)
        return dict(infer_auto_device_map(model, shares, **options))

    cards = deal(torch.cuda.mem_get_info()[0])
    if "disk" in cards.values():
        # It would be offloaded. Here it stays on the cards, which then show whether it fits.
        cards = deal(1 << 60)

    def device_of(path: str) -> str:
        while path and path not in cards:
            path = path.rpartition(".")[0]
        return f"cuda:{cards.get(path, 0)}"

    put(device_of)
    dispatch_model(model, cards, skip_keys=model._skip_keys_device_placement, force_hooks=True)
