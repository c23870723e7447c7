"""How much `fit` and `plan` add to the imports that they cannot avoid.

fit.py [WORD...]    asks the questions whose names have a WORD, or all of them
"""

import sys

from timing import GIB, IMPORTS, ROOT, VRAMSCOPE, compare, judge

_TRAINING = "--gpu h200 --mode train"
_GENERATING = "--gpu a100-80gb --mode generate"

#: The model, the flags, and the most that it may take, as a multiple of the time to import the libraries.
QUESTIONS = {
    "8B training, with its time": ("llama-3.1-8b", f"{_TRAINING} --length 1k", 0.8),
    "8B, 2,048 new tokens": ("llama-3.1-8b", f"{_GENERATING} --new-tokens 2048", 3),
    "Qwen3-30B-A3B, 128 new tokens": ("qwen3-30b-a3b", f"{_GENERATING} --new-tokens 128", 2),
    "8B at batch 4, with suggestions": (
        "llama-3.1-8b",
        "--gpu a100-40gb --mode train --batch 4 --length 1k",
        3,
    ),
    "8B, --max batch with LoRA": ("llama-3.1-8b", "--gpu l40s --mode train --lora 16 --max batch", 3),
    "8B, a sweep of 12 cells": ("llama-3.1-8b", f"{_TRAINING} --batch 1,2,4,8 --length 512,1k,2k", 4),
    "405B training, with suggestions": ("llama-3.1-405b", f"{_TRAINING} --length 1k", 3),
    "405B training, without": ("llama-3.1-405b", f"{_TRAINING} --length 1k --no-suggestions", 3),
    "70B, a plan over two cards": (
        "llama-3.1-70b",
        "--tokens 1B --length 4k --global-batch 128 --gpu h100,h200 --price h100=2.5,h200=3.5",
        15,
    ),
}
#: The most RAM that a question may take, in GiB.
RAM = {"8B training, with its time": 1.5}


def main(words: list[str]) -> bool:
    asked = {name: each for name, each in QUESTIONS.items() if any(word in name for word in words or [""])}
    commands = {
        name: [
            str(VRAMSCOPE),
            "plan" if "plan" in name else "fit",
            str(ROOT / f"examples/{model}.json"),
            *flags.split(),
        ]
        for name, (model, flags, _) in asked.items()
    }
    costs = compare({"imports": IMPORTS, **commands}, rounds=3)
    print(f"The imports took {costs['imports'].seconds:.1f} s.")
    verdicts = []
    for name, (*_, at_most) in asked.items():
        verdicts.append(
            judge(name, costs[name].seconds / costs["imports"].seconds, " times the imports", at_most)
        )
        if name in RAM:
            verdicts.append(judge(f"{name}, RAM", costs[name].memory / GIB, " GiB", RAM[name]))
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
