"""What `track` and `usage` cost, on the virtual GPU.

Kernels take no time there, so a step is all host work and the cost of hearing allocations is at its worst.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import vramscope
from timing import VRAMSCOPE, judge

ROUNDS = 40


def seconds(work: Callable[[], object], calls: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        work()
    return time.perf_counter() - started


def training(device: str) -> Callable[[], None]:
    import torch

    layer = torch.nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4).to(device)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.ones(4, 32, 128, device=device)

    def loop() -> None:
        for _ in range(50):
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    loop()
    return loop


def cost_of_tracking(device: str) -> float:
    loop = training(device)
    tracked, ratios = vramscope.track()(loop), []
    for turn in range(ROUNDS):
        order = (loop, tracked) if turn % 2 else (tracked, loop)
        times = {work: seconds(work) for work in order}
        ratios.append(times[tracked] / times[loop])
    return 100 * (statistics.median(ratios) - 1)


def cost_of_usage() -> float:
    import torch

    def pytorchs() -> int:
        return torch.cuda.memory_allocated() + torch.cuda.memory_reserved()

    return statistics.median(seconds(vramscope.usage, 200) / seconds(pytorchs, 200) for _ in range(ROUNDS))


def main() -> bool:
    verdicts = [
        judge(f"track() on {each}", cost_of_tracking(each), "%", at_most=2) for each in ("cuda", "cpu")
    ]
    return judge("usage() over PyTorch's two calls", cost_of_usage(), " times", at_most=1) and all(verdicts)


if __name__ == "__main__":
    if "VRAMSCOPE_GPU" in os.environ:
        sys.exit(not main())
    # Only the virtual GPU is kept: as under plain `python`, there is no probe and no agent.
    bare = 'unset VRAMSCOPE_RECORD PYTHONPATH; LD_PRELOAD=${LD_PRELOAD%%:*} exec "$@"'
    command = [str(VRAMSCOPE), "run", "--gpu", "h100", "--", "sh", "-c", bare, "sh", sys.executable, __file__]
    sys.exit(subprocess.run(command, stderr=subprocess.DEVNULL).returncode)
