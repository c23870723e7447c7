"""What the values layer costs: `fit` with it, against `fit` without it."""

import sys

from timing import ROOT, VRAMSCOPE, compare, judge

WORK = {
    "8B training": "--mode train --length 1024",
    "decoding": "--mode generate --length 64 --new-tokens 64",
}


def main() -> bool:
    verdicts = []
    for name, flags in WORK.items():
        fit = [
            str(VRAMSCOPE),
            "fit",
            str(ROOT / "examples/llama-3.1-8b.json"),
            "--gpu",
            "h200",
            *flags.split(),
        ]
        costs = compare({"on": fit, "off": ["env", "VRAMSCOPE_VALUES=off", *fit]}, rounds=3)
        verdicts.append(
            judge(f"{name}, time", costs["on"].seconds / costs["off"].seconds, " times", at_most=2)
        )
        verdicts.append(
            judge(f"{name}, RAM", costs["on"].memory / costs["off"].memory, " times", at_most=1.5)
        )
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
