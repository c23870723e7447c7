"""Uses a communicator of each size in the arguments, and prints what then lies outside the allocator."""

import json
import sys

import torch
import torch.distributed as dist
from common import outside_allocator

data = torch.ones(1 << 20, device="cuda")
sizes = [outside_allocator()]
for ranks in map(int, sys.argv[1:]):
    if dist.is_initialized():
        dist.all_reduce(data, group=dist.new_group(list(range(ranks))))
    else:
        dist.init_process_group("nccl")
        dist.all_reduce(data)
    sizes.append(outside_allocator())
print(json.dumps({"outside": sizes}))
