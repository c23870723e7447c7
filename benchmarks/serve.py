"""How much `serve` adds to importing vLLM. It needs the environment that `scripts/test slow` makes."""

import os
import sys

from timing import GIB, ROOT, VRAMSCOPE, Command, compare, judge

PYTHON = ROOT / ".venv-vllm/bin/python"
MODEL = ROOT / "examples/llama-3.1-8b.json"


def main() -> bool:
    # The baseline runs outside vramscope, which would set these.
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", FLASHINFER_NO_DOWNLOAD="1")
    flags = ["--gpu", "h100", "--length", "8k", "--offline"]
    commands: dict[str, Command] = {
        # `import vllm` alone is lazy, and loads no part of the engine.
        "imports": [PYTHON, "-c", "from vllm import LLM"],
        "eager": [VRAMSCOPE, "serve", MODEL, *flags, "--python", PYTHON, "--", "--enforce-eager"],
    }
    costs = compare(commands, rounds=3)
    imports, eager = costs["imports"], costs["eager"]
    print(f"The imports took {imports.seconds:.1f} s, and {imports.cpu_seconds:.1f} s of CPU time.")
    print(f"An eager answer took {eager.seconds:.1f} s, and {eager.cpu_seconds:.1f} s of CPU time.")
    verdicts = [
        judge("An eager answer", eager.seconds / imports.seconds, " times the imports", at_most=2),
        judge("Its RAM", eager.memory / GIB, " GiB", at_most=3),
    ]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
