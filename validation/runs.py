"""Runs a case under `vramscope run`, on a virtual card or on the real one."""

import json
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import UsageError, stacks
from .cases import Case, Peaks

#: How much of a failed program's standard error is kept.
LAST_LINES = 15


@dataclass(frozen=True)
class Run:
    #: The report's verdict.
    verdict: str
    #: PyTorch's own counters, as the workload printed them. A run that ended badly has an `error` instead.
    peaks: Peaks | None = None
    error: str | None = None
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def ran_out(self) -> bool:
        return self.verdict == "oom"


@dataclass(frozen=True)
class Runner:
    vramscope: Path
    #: The interpreter for every case, in place of each one's own stack.
    python: Path | None = None

    def interpreter(self, stack: str) -> Path:
        return self.python or stacks.interpreter(stack)

    def output(self, stack: str, flags: Sequence[str], program: Sequence[str]) -> str:
        """What a program prints on the virtual GPU."""
        command = [str(self.vramscope), "run", *flags, "--", str(self.interpreter(stack)), *program]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise UsageError(f"{shlex.join(command)} failed:\n{done.stderr}")
        return done.stdout

    def timed(self, stack: str, gpu: str, program: Sequence[str]) -> tuple[str, dict[str, Any]]:
        """What a program prints, and the `estimated_timing` of its report."""
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "report.json")
            printed = self.output(stack, ["--gpu", gpu, "--offline", "--json", str(file)], program)
            (run,) = json.loads(file.read_text())["runs"]
        return printed, run["estimated_timing"]

    def virtual(self, case: Case, gpu: str, capacity: int | None) -> Run:
        flags = ["--gpu", gpu]
        if capacity:
            flags += ["--capacity", str(capacity)]
        if case.ranks > 1:
            flags += ["--world-size", str(case.ranks)]
        return self._run(flags, [self.interpreter(case.stack), *case.program])

    def real(self, case: Case) -> Run:
        launcher = []
        if case.ranks > 1:
            launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={case.ranks}"]
            launcher += ["--standalone", "--local-addr=127.0.0.1"]
        return self._run([], [self.interpreter(case.stack), *launcher, *case.program])

    def _run(self, flags: Sequence[str], program: Sequence[str | Path]) -> Run:
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "report.json")
            command = [self.vramscope, "run", *flags, "--json", file, "--", *program]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            last_lines = "\n".join(done.stderr.strip().splitlines()[-LAST_LINES:])
            if not file.exists():
                return Run("unknown", error=last_lines)
            report = json.loads(file.read_text())

        (run,) = report["runs"]
        verdict, versions = run["verdict"], report.get("versions", {})
        if done.returncode:
            return Run(verdict, error=run.get("error") or last_lines, versions=versions)
        # Libraries such as NCCL print to standard output too.
        printed = [line for line in done.stdout.splitlines() if line.startswith('{"allocated"')]
        if not printed or not run["devices"]:
            return Run(
                verdict, error="The workload printed no peaks, or never used the GPU.", versions=versions
            )
        peaks = json.loads(printed[-1])
        # A workload resets PyTorch's peaks. The report's cover the whole run, so they can only be higher.
        if any(run["devices"][0][f"peak_{name}"] < size for name, size in peaks.items()):
            return Run(verdict, error=f"The report's peaks are under PyTorch's, {peaks}.", versions=versions)
        return Run(verdict, peaks, versions=versions)
