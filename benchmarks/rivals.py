"""vramscope, PyTorch's MemTracker and `accelerate estimate-memory`, against peaks from real GPUs.

All run with the libraries that the peaks were published for, so `scripts/setup oldest` must come first.
"""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from published import CASES
from timing import ROOT, VRAMSCOPE

PYTHON = ROOT / ".venv-oldest/bin/python"
#: Each tool's name in `published.py`, and whether it gets the virtual GPU.
TOOLS = {
    "vramscope": ("plain", True),
    "MemTracker, with a card": ("tracked", True),
    "MemTracker, with none": ("tracked", False),
    "accelerate": ("estimated", False),
}


def old_transformers(folder: str) -> None:
    install = [
        str(VRAMSCOPE.with_name("uv")),
        "pip",
        "install",
        "--quiet",
        "--python",
        str(PYTHON),
        "--no-deps",
    ]
    packages = ["transformers==4.35.2", "tokenizers==0.15.2"]
    subprocess.run([*install, "--compile-bytecode", "--target", folder, *packages], check=True)


def ask(case: str, tool: str, variables: dict[str, str]) -> tuple[int, float]:
    """A tool's figure, and the better of two times."""
    way, has_card = TOOLS[tool]
    dry_run = [str(VRAMSCOPE), "run", "--gpu", CASES[case].gpu, "--"] if has_card else []
    command = [*dry_run, str(PYTHON), str(Path(__file__).with_name("published.py")), case, way]
    times = []
    for _ in range(2):
        started = time.perf_counter()
        done = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
        times.append(time.perf_counter() - started)
        if done.returncode:
            raise RuntimeError(f"{tool} failed on {case}:\n{done.stderr}")
    return int(done.stdout.split()[-1]), min(times)


def main() -> None:
    if not PYTHON.exists():
        raise SystemExit("To compare other tools, run `scripts/setup oldest` first.")
    print(f"\nError, and time over vramscope's\n\n| Work | {' | '.join(TOOLS)} |\n|---|{'--:|' * len(TOOLS)}")
    with tempfile.TemporaryDirectory() as older:
        old_transformers(older)
        for name, case in CASES.items():
            variables = {"PYTHONPATH": older} if case.is_older else {}
            answers = [ask(name, tool, variables) for tool in TOOLS]
            cells = (
                f"{peak / case.peak - 1:+.2%}, {seconds / answers[0][1]:.1f}" for peak, seconds in answers
            )
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
