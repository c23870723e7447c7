"""Several cards and several ranks, on the real NCCL process group."""

import sys

import pytest

pytestmark = pytest.mark.slow

WEIGHTS = 4 * 2048 * 2048 * 4

SETUP = """
import json, os, torch
import torch.distributed as dist
from torch import nn
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, size = dist.get_rank(), dist.get_world_size()
model = nn.Sequential(*[nn.Linear(2048, 2048, bias=False) for _ in range(4)])
"""

TRAIN = """
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    model(torch.ones(8 + 8192 * rank * UNEVEN, 2048, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
"""

STRATEGIES = {
    "ddp": "model = nn.parallel.DistributedDataParallel(model.cuda())",
    "fsdp": "from torch.distributed.fsdp import fully_shard\nfor part in (*model, model): fully_shard(part)",
    "tensor": (
        "from torch.distributed.tensor import parallel as tp\n"
        "plan = {str(n): (tp.ColwiseParallel, tp.RowwiseParallel)[n % 2]() for n in range(4)}\n"
        "tp.parallelize_module(model, dist.device_mesh.init_device_mesh('cuda', (size,)), plan)"
    ),
}


def torchrun(cli, source):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    job = [*launcher, "--local-addr=127.0.0.1", cli.write("job.py", SETUP + source)]
    outcome = cli("run", "--gpu", "a100-40gb", "--count", 2, "--json", cli.report, "--", *job)
    assert outcome.status == 0, outcome.stderr[-3000:]
    return outcome


@pytest.mark.parametrize(("strategy", "share"), [("ddp", 1), ("fsdp", 2), ("tensor", 2)])
def test_each_rank_holds_its_share_of_the_optimizer_and_is_reported(cli, strategy, share):
    # The ranks of a tensor-parallel group must be given the same input.
    uneven = strategy != "tensor"
    outcome = torchrun(cli, STRATEGIES[strategy] + TRAIN.replace("UNEVEN", str(uneven)))
    first, second = outcome.run["devices"]
    assert (first["rank"], second["rank"], second["index"]) == (0, 1, 1)
    assert first["at_peak"]["optimizer"] == second["at_peak"]["optimizer"] == 2 * WEIGHTS // share
    assert (second["peak_allocated"] > first["peak_allocated"]) == uneven
    assert not outcome.caveats("unknown_value")


def test_small_collectives_give_true_values(cli):
    outcome = torchrun(
        cli,
        """
def mine(*values): return torch.tensor(values, device="cuda") + rank
names, count, mean = [f"from {rank}"], mine(5), mine(1.0)
dist.broadcast_object_list(names, src=1)
dist.all_reduce(count)
dist.all_reduce(mean, dist.ReduceOp.AVG)
gathered, scattered, swapped, received = [None, None], mine(0), mine(0, 0), mine(70)
dist.all_gather_object(gathered, {"rank": rank})
dist.reduce_scatter_tensor(scattered, mine(10, 20))
dist.all_to_all_single(swapped, mine(10, 20))
dist.send(received, 0) if rank else dist.recv(received, 1)
dist.barrier()
if rank == 0:
    tensors = (count, mean, scattered, swapped, received)
    print(json.dumps([names, gathered, *(each.tolist() for each in tensors)]))
dist.destroy_process_group()
""",
    )
    assert outcome.printed == [["from 1"], [{"rank": 0}, {"rank": 1}], [11], [1.5], [21], [10, 11], [71]]
    assert not outcome.caveats("unknown_value")


@pytest.mark.parametrize(("strategy", "share"), [("ddp", 1), ("fsdp", 512)])
def test_one_rank_stands_for_a_large_job_and_says_so(cli, strategy, share):
    outcome = cli.run(SETUP + STRATEGIES[strategy] + TRAIN.replace("UNEVEN", "False"), "--world-size", 512)
    assert outcome.device["at_peak"]["optimizer"] == 2 * WEIGHTS // share, outcome.stderr
    assert any("512 ranks" in caveat["message"] for caveat in outcome.caveats("estimated"))
