"""A dry run against PyTorch's own overhead, and long work against the imports.

It needs the libraries that `scripts/test slow` installs, and a tokenizer from the Hub.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time

import vramscope
from timing import IMPORTS, ROOT, VRAMSCOPE, Command, compare, judge

ROUNDS = 3
RUN: Command = [VRAMSCOPE, "run", "--gpu", "h100"]
DECODING: Command = [sys.executable, ROOT / "benchmarks/decoding.py"]
LLAMA = ROOT / "examples/llama-3.1-8b.json"


def printed(command: Command) -> float:
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def tokens() -> list[bool]:
    commands: list[Command] = [
        [*DECODING, "cpu", "128", "loop"],
        [*RUN, "--", *DECODING, "cuda", "128", "loop"],
        [*RUN, "--", *DECODING, "cuda", "1024", "generate"],
    ]
    turns = [list(map(printed, commands)) for _ in range(ROUNDS)]
    own, loop, generate = map(statistics.median, zip(*turns, strict=True))
    print(f"PyTorch's own overhead is {own * 1000:.1f} ms a token.")
    return [
        judge("A token in a loop", loop / own, " times that", at_most=2.5),
        judge("A token of generate", generate / own, " times that", at_most=0.5),
    ]


def second_question() -> float:
    vramscope.fit(ROOT / "examples/qwen3-30b-a3b.json", "h100")
    seconds = []
    for length in range(1024, 1024 + ROUNDS):
        started = time.perf_counter()
        vramscope.fit(LLAMA, "h200", mode="train", length=length)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def long_work(folder: str) -> list[bool]:
    from huggingface_hub import hf_hub_download

    shutil.copy(LLAMA, f"{folder}/config.json")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name), folder)
    sharded = ["--gpu", "h100", "--count", "8", "--strategy", "fsdp", "--mode", "train", "--amp"]
    grpo: Command = [
        *RUN,
        "--no-weights",
        "--steps",
        "2",
        "--",
        sys.executable,
        ROOT / "benchmarks/grpo.py",
        folder,
    ]
    commands: dict[str, Command] = {
        "imports": IMPORTS,
        "70B": [VRAMSCOPE, "fit", ROOT / "examples/llama-3.1-70b.json", *sharded],
        "GRPO": ["sh", "-c", '"$@" 2>/dev/null', "sh", *grpo],
    }
    imports, large, reinforced = (cost.seconds for cost in compare(commands, ROUNDS).values())
    print(f"The imports took {imports:.1f} s.")
    return [
        judge("A second vramscope.fit", second_question() / imports, " times the imports", at_most=0.2),
        judge("70B under FSDP, with suggestions", large / imports, " times the imports", at_most=3),
        judge("Two steps of GRPO on 8B", reinforced / imports, " times the imports", at_most=15),
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not all(tokens() + long_work(scratch)))
