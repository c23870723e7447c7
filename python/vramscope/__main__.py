"""Hands over to the `vramscope` program that ships in this package."""

import os
import sys
from pathlib import Path


def main() -> None:
    program = Path(__file__).parent / "_native" / "vramscope"
    if sys.platform != "linux":
        sys.exit("error: vramscope runs on Linux only. Use WSL 2 on Windows, or a Linux container on macOS.")
    if not program.exists():
        sys.exit(f"error: {program} is missing. Install vramscope again with `pip install`.")
    os.execve(program, ["vramscope", *sys.argv[1:]], {**os.environ, "VRAMSCOPE_OWN_PYTHON": sys.executable})


if __name__ == "__main__":
    main()
