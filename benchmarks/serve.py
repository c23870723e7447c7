"""How much `serve` adds to importing vLLM. It needs the environment that `scripts/test` makes."""

import os
import sys

from timing import GIB, ROOT, VRAMSCOPE, Command, compare, judge

PYTHON = ROOT / ".venv-vllm/bin/python"
MODEL = ROOT / "examples/llama-3.1-8b.json"


def main() -> bool:
    # The baseline runs outside vramscope, which would set these.
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", FLASHINFER_NO_DOWNLOAD="1")
    flags = ["--gpu", "h100", "--length", "8k", "--offline"]
    serve: Command = [VRAMSCOPE, "serve", MODEL, *flags, "--python", PYTHON]
    commands: dict[str, Command] = {
        # `import vllm` alone is lazy, and loads no part of the engine.
        "imports": [PYTHON, "-c", "from vllm import LLM"],
        "eager": [*serve, "--", "--enforce-eager"],
        "graphs": serve,
        "eight": [*serve, "--count", "8"],
    }
    imports, eager, graphs, eight = compare(commands, rounds=3).values()
    print(f"The imports took {imports.seconds:.1f} s.")
    verdicts = [
        judge("An eager answer", eager.seconds / imports.seconds, " times the imports", at_most=2),
        judge("An answer with graphs", graphs.seconds / imports.seconds, " times the imports", at_most=3),
        judge("Eight cards", eight.seconds / graphs.seconds, " times one", at_most=1.5),
        judge("Their RAM", eight.memory / GIB, " GiB", at_most=3),
    ]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
