"""Hands over to the `vramscope` program. It is outside the package, whose imports take time."""

import os
import sys


def main() -> None:
    program = os.path.join(os.path.dirname(__file__), "vramscope", "_native", "vramscope")
    if sys.platform != "linux":
        sys.exit("error: vramscope runs on Linux only. Use WSL 2 on Windows, or a Linux container on macOS.")
    if not os.path.exists(program):
        sys.exit(f"error: {program} is missing. Install vramscope again with `pip install`.")
    os.execve(program, ["vramscope", *sys.argv[1:]], {**os.environ, "VRAMSCOPE_OWN_PYTHON": sys.executable})
