"""The settings that any job has, whatever kind of model it runs."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from .._protocol.facts import Fact
from .._protocol.job import Amp, Assumption, Job, Mode, Optimizer
from .source import Source

AMP_DTYPES: dict[Amp, torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Plan:
    """A job with its defaults filled in. Each default is noted in `assumed`, for the report."""

    #: A subclass chooses these two.
    dtype: torch.dtype
    amp: Amp | None

    def __init__(self, source: Source, job: Job, default_mode: Mode, reason: str) -> None:
        self.source, self.job = source, job
        self.assumed: list[Assumption] = []
        #: How the model or its input differs from what was asked, and what is not counted.
        self.facts: list[Fact] = []
        self.mode = job.mode or default_mode
        if not job.mode:
            self.assume("--mode", self.mode, reason)
        self.optimizer: Optimizer = job.optimizer or "adamw"

    def assume(self, name: str, value: object, reason: str) -> str:
        self.assumed.append(Assumption(name, str(value), reason))
        return str(value)

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return AMP_DTYPES[self.amp] if self.amp else None

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        return torch.autocast(device.type, self.autocast_dtype) if self.amp else nullcontext()


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def first_given(flags: Mapping[str, object]) -> str | None:
    """The first of these flags that has a value."""
    return next((flag for flag, value in flags.items() if value), None)
