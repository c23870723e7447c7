"""Keeps one of a launcher's processes, and tells it which rank of the job it is."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..._protocol import variables

if TYPE_CHECKING:
    from subprocess import Popen

    from ..hooks import Call

#: Starts this process's program again, as the rank that it is given.
start_as: Callable[[int], Popen[bytes]]
#: The same in all the ranks of a job. A script may run several jobs.
job: str


def become(rank: int, size: int) -> None:
    """Give this process the environment of that rank, or end it if a launcher started it as another."""
    global job, start_as
    # That is how multiprocessing starts its processes.
    is_helper = "-c" in sys.orig_argv[1:3]
    job = os.environ.pop(variables.JOB, str(os.getppid() if is_helper else os.getpid()))
    cards = min(size, int(os.environ[variables.COUNT]))
    # DeepSpeed's launcher has a name of its own for this.
    launched = int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or cards)
    is_another_rank = os.environ.get("LOCAL_RANK") not in (None, "-1", str(rank % launched))
    if is_another_rank and not is_helper and variables.JOINED not in os.environ:
        os._exit(0)
    on_machine = launched if launched > 1 else cards
    # Past 128 ranks NCCL would wait for other roots.
    os.environ.update(_place(rank, on_machine), WORLD_SIZE=str(size), TORCH_NCCL_RANKS_PER_ROOT=str(size))
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    os.environ.setdefault("MASTER_PORT", "29500")
    environment, folder = {**os.environ, variables.JOB: job}, os.getcwd()

    def start(other: int) -> Popen[bytes]:
        import subprocess

        local = rf"\g<1>{other % on_machine}"
        arguments = [re.sub(r"^(--local[-_]rank=)\d+$", local, word) for word in sys.orig_argv[1:]]
        changed = {**environment, **_place(other, on_machine)}
        return subprocess.Popen(
            [sys.executable, *arguments], cwd=folder, env=changed, stdin=subprocess.DEVNULL
        )

    start_as = start


def _place(rank: int, on_machine: int) -> dict[str, str]:
    machine, local_rank = divmod(rank, on_machine)
    values = {variables.RANK: rank, "RANK": rank, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": on_machine}
    values |= {variables.MACHINE: machine, "GROUP_RANK": machine}
    if "LOCAL_SIZE" in os.environ:
        values["LOCAL_SIZE"] = on_machine
    return {name: str(value) for name, value in values.items()}


def keep_to_this_machine(call: Call) -> Any:
    """Keep torchrun from waiting for the job's other machines, and from looking for them."""
    import dataclasses

    meeting = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    return call(
        config=dataclasses.replace(call["config"], min_nodes=1, max_nodes=1, rdzv_configs={}, **meeting)
    )
