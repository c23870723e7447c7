"""How much `serve` adds to importing vLLM. It needs the environment that `scripts/test slow` makes."""

import os
import sys

from timing import GIB, ROOT, VRAMSCOPE, compare, judge

PYTHON = str(ROOT / ".venv-vllm/bin/python")


def main() -> bool:
    # With no card vLLM would skip its CUDA modules, so the import has a virtual one. Its report is of no use.
    imports = f"{VRAMSCOPE} run --gpu h100 --offline -- {PYTHON} -c 'from vllm import LLM' 2>{os.devnull}"
    model = str(ROOT / "examples/llama-3.1-8b.json")
    serve = [
        str(VRAMSCOPE),
        "serve",
        model,
        "--gpu",
        "h100",
        "--length",
        "8k",
        "--offline",
        "--python",
        PYTHON,
    ]
    costs = compare({"imports": ["sh", "-c", imports], "eager": [*serve, "--", "--enforce-eager"]}, rounds=3)
    imports_cost, eager = costs["imports"], costs["eager"]
    print(f"The imports took {imports_cost.seconds:.1f} s.")
    verdicts = [
        judge("An eager answer", eager.seconds / imports_cost.seconds, " times the imports", at_most=2),
        judge("Its RAM", eager.memory / GIB, " GiB", at_most=3),
    ]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
