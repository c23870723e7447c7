"""The time of jobs of many cards: where their ranks are, and how long a pipeline's stages wait."""

import json

import pytest
from conftest import TINY_LLAMA

slow = pytest.mark.slow

GROUPS = """
    import json, torch, torch.distributed as dist
    dist.init_process_group("nccl", {options})
    x = torch.empty(1 << 29, dtype=torch.bfloat16, device="cuda")
    def milliseconds(work):
        work()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in "ab")
        start.record(); work(); end.record()
        return start.elapsed_time(end)
    groups = [dist.new_group(list(ranks)) for ranks in (range(8), range(0, 64, 8))]
    times = [milliseconds(lambda: dist.all_reduce(x, group=group)) for group in groups]
    pinned = torch.empty(1 << 28, dtype=torch.uint8, pin_memory=True)
    print(json.dumps([*times, pinned.nbytes / 1e6 / milliseconds(lambda: pinned.cuda(non_blocking=True))]))
"""


@pytest.mark.parametrize("options", ["", pytest.param("device_id=torch.device('cuda', 0)", marks=slow)])
def test_a_group_is_priced_by_the_machines_that_its_ranks_are_on(cli, options):
    outcome = cli.run(GROUPS.format(options=options), "--world-size", 64, gpu="gh200")
    one_machine, eight_machines, copy_gb_per_s = outcome.printed
    # A ring sends 2 x 7/8 of the GiB through each card's port of 50 GB/s.
    assert one_machine < 7 < 37.5 < eight_machines < 60
    assert copy_gb_per_s == pytest.approx(346, rel=0.02)
    said = " ".join(outcome.stderr.split())
    assert "8 machines of 8 on NVLink, joined by 400 Gbit/s for each card, which is assumed" in said


@slow
def test_the_network_and_the_size_of_a_machine_can_be_set(cli):
    flags = "--world-size", 64, "--network", 100, "--cards-per-machine", 4
    outcome = cli.run(GROUPS.format(options=""), *flags)
    two_machines, eight_machines, _ = outcome.printed
    assert (eight_machines / two_machines, eight_machines > 150) == (pytest.approx(4, rel=0.02), True)
    wiring = {"machines": 16, "cards_per_machine": 4, "nvlink": True, "network_gbits": 100}
    assert outcome.run["estimated_timing"]["wiring"] == {**wiring, "network_is_assumed": False}


def test_fit_takes_the_network_too(cli):
    work = TINY_LLAMA, "--mode", "train", "--count", 16, "--strategy", "fsdp", "--network", 1
    timing = cli.fit(*work).run["estimated_timing"]
    assert (timing["bound"], timing["wiring"]["machines"]) == ("communication", 2)
    assert timing["exposed_communication_seconds"] > 0.9 * timing["seconds"]
    cli.fit(*work[:-1], "400G").assert_error(2, "such as 400")


PIPELINE = """
import torch, torch.distributed as dist
from torch.distributed import pipelining
dist.init_process_group("nccl")
rank, stages, card = dist.get_rank(), dist.get_world_size(), torch.device("cuda", dist.get_rank())
torch.cuda.set_device(card)
def layers():
    return torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, device=card).bfloat16() for _ in range(4)))
count = stages * {chunks}
parts = [pipelining.PipelineStage(layers(), number, count, card) for number in range(rank, count, stages)]
schedule = pipelining.{schedule}(parts if {chunks} > 1 else parts[0], 6, loss_fn=lambda y, _: y.sum())
optimizer = torch.optim.SGD([each for part in parts for each in part.submod.parameters()], 0.1)
x = torch.empty(6 * 16384, 8192, dtype=torch.bfloat16, device=card)
for _ in range(3):
    schedule.step(x) if rank == 0 else schedule.step(target=x) if rank == stages - 1 else schedule.step()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("schedule", "stages", "chunks", "flags"),
    [
        ("Schedule1F1B", 2, 1, "--world-size"),
        pytest.param("ScheduleGPipe", 3, 1, "--world-size", marks=slow),
        pytest.param("ScheduleInterleaved1F1B", 2, 2, "--world-size", marks=slow),
        pytest.param("Schedule1F1B", 2, 1, "--count", marks=slow),
    ],
)
def test_a_pipelines_bubble_is_that_of_its_schedule(cli, schedule, stages, chunks, flags):
    cli.write("job.py", PIPELINE.format(schedule=schedule, chunks=chunks))
    outcome = cli.shell(f"torchrun --standalone --nproc-per-node {stages} job.py", flags, stages, gpu="h100")
    timing = outcome.run["estimated_timing"]
    assert len(timing.get("stages", [])) == stages, json.dumps(timing) + outcome.stderr
    idle = timing["stages"][0]["idle_seconds"]
    # Each other stage holds it up by one micro-batch of one chunk. The first has no gradient of its input.
    assert idle / (timing["seconds"] - idle) == pytest.approx((stages - 1) / 6 / chunks, rel=0.2)
    assert "The pipeline's stages" in outcome.stderr
