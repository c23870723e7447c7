"""Whether `bench` agrees with `torch.utils.benchmark` on the same work, on the CPU.

Both sides take each cell in a new process. In one that has already freed large blocks, malloc keeps its
pages, and the same work is some 10% faster.
"""

import json
import multiprocessing
import statistics
import subprocess
import sys

import torch
import transformers
from timing import VRAMSCOPE, judge
from torch.utils.benchmark import Timer

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,
    "sentence-transformers/all-MiniLM-L6-v2": transformers.AutoModel,
}
BATCHES, LENGTH, SECONDS, ROUNDS = (1, 8), 50, 3, 7


def ours(name: str) -> list[float]:
    cells = f"--batch {','.join(map(str, BATCHES))} --length {LENGTH} --time-budget {SECONDS}"
    command = [
        str(VRAMSCOPE),
        "bench",
        name,
        *f"{cells} --device cpu --dtype float32 --no-save --json -".split(),
    ]
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return [run["timing"]["eager"]["median"] for run in report["runs"]]


def theirs(name: str, batch: int) -> float:
    model = MODELS[name].from_pretrained(name, torch_dtype=torch.float32).eval()
    tokens = torch.randint(1000, 20_000, (batch, LENGTH))
    names = {"model": model, "tokens": tokens, "mask": torch.ones_like(tokens)}
    timer = Timer(
        "model(input_ids=tokens, attention_mask=mask)", globals=names, num_threads=torch.get_num_threads()
    )
    with torch.no_grad():
        return float(timer.blocked_autorange(min_run_time=SECONDS).median)


def ratios(name: str) -> list[float]:
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        reference = [pool.apply(theirs, (name, batch)) for batch in BATCHES]
    return [median / other for median, other in zip(ours(name), reference, strict=True)]


def main() -> bool:
    verdicts = []
    for name in MODELS:
        rounds = [ratios(name) for _ in range(ROUNDS)]
        for batch, taken in zip(BATCHES, zip(*rounds, strict=True), strict=True):
            apart = 100 * abs(statistics.median(taken) - 1)
            verdicts.append(judge(f"{name}, batch {batch}", apart, "% apart", at_most=10))
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
