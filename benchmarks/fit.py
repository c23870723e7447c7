"""How much `fit` adds to the imports that it cannot avoid."""

import sys

from timing import GIB, ROOT, VRAMSCOPE, compare, judge

TRAINING = ("--gpu", "h200", "--mode", "train", "--batch", "1", "--length", "1024")


def main() -> bool:
    costs = compare(
        {
            "floor": [sys.executable, "-c", "import torch; from transformers import LlamaForCausalLM"],
            "fit": [VRAMSCOPE, "fit", ROOT / "examples/llama-3.1-8b.json", *TRAINING],
        }
    )
    print(f"The floor took {costs['floor'].seconds:.1f} s.")
    fast = judge("8B training, time", costs["fit"].seconds / costs["floor"].seconds, " floors", at_most=2)
    return judge("8B training, RAM", costs["fit"].memory / GIB, " GiB", at_most=1.5) and fast


if __name__ == "__main__":
    sys.exit(not main())
