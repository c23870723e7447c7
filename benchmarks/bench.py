"""Whether `bench` agrees with `torch.utils.benchmark` on the same work, on the CPU."""

import json
import statistics
import subprocess
import sys
from typing import Any

import torch
import transformers
from timing import VRAMSCOPE, judge
from torch.utils.benchmark import Timer

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,
    "sentence-transformers/all-MiniLM-L6-v2": transformers.AutoModel,
}
CELLS = [(1, 10), (8, 50)]
ROUNDS = 3


def ours(name: str, batch: int, length: int) -> float:
    cell = ["--batch", str(batch), "--length", str(length), "--time-budget", "3"]
    command = [str(VRAMSCOPE), "bench", name, "--device", "cpu", "--dtype", "float32", *cell, "--no-save"]
    report = json.loads(subprocess.run([*command, "--json", "-"], check=True, capture_output=True).stdout)
    return float(report["runs"][0]["timing"]["eager"]["median"])


def theirs(model: Any, batch: int, length: int) -> float:
    tokens = torch.randint(1000, 20_000, (batch, length))
    names = {"model": model, "tokens": tokens, "mask": torch.ones_like(tokens)}
    timer = Timer("model(input_ids=tokens, attention_mask=mask)", globals=names, num_threads=torch.get_num_threads())
    with torch.no_grad():
        return float(timer.blocked_autorange(min_run_time=3).median)


def main() -> bool:
    verdicts = []
    for name, kind in MODELS.items():
        model = kind.from_pretrained(name).float().eval()
        for batch, length in CELLS:
            ratios = [ours(name, batch, length) / theirs(model, batch, length) for _ in range(ROUNDS)]
            difference = 100 * abs(statistics.median(ratios) - 1)
            verdicts.append(judge(f"{name}, batch {batch}, length {length}", difference, "% apart", at_most=10))
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
