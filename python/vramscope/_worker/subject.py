"""What `fit` and `bench` run: a model of transformers, or a pipeline of diffusers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from .._agent import environment
from .._agent.timing import clock
from .._protocol.job import Job, Resolved
from .._protocol.worker import Method
from . import allocator
from .plan import Plan, dtype_name
from .source import Source

#: The arguments of one call.
Inputs = dict[str, Any]

#: The first step makes the optimizer's state, the second is the first to run beside it, and by the third
#: the allocator's cache has settled. The same goes for the passes of one step, and their gradients.
TRAINING_STEPS = 3


class Subject(ABC):
    """It is made once, in a process that never touches CUDA. A forked child then places it and runs it."""

    #: What building any subject of its kind imports.
    shared_modules: tuple[str, ...]

    def __init__(self, plan: Plan, method: Method | None) -> None:
        """Only a subject for a real device has a `method`."""
        self.plan, self.job = plan, plan.job
        self._is_real = method is not None
        self._loads_weights = method is not None and not method.random_weights
        if self.job.alloc_conf and torch.version.cuda:
            allocator.configure(self.job.alloc_conf)

    @classmethod
    @abstractmethod
    def build(cls, source: Source, job: Job) -> Subject:
        """Build it with no weights, for the virtual GPU, or refuse what cannot be done."""

    @classmethod
    @abstractmethod
    def load(cls, source: Source, job: Job, method: Method) -> Subject:
        """Load it on the host, for a real device."""

    @abstractmethod
    def describe(self) -> Resolved: ...

    def _resolved(self, **own: Any) -> Resolved:
        """Complete a description with the fields that any plan has."""
        plan = self.plan
        return Resolved(
            mode=plan.mode,
            dtype=dtype_name(plan.dtype),
            amp=plan.amp,
            optimizer=plan.optimizer if plan.mode == "train" else None,
            missing=environment.missing(*environment.OPTIONAL),
            assumed=plan.assumed,
            facts=plan.facts + (plan.source.repository.staleness if plan.source.repository else []),
            **own,
        )

    @abstractmethod
    def for_job(self, job: Job) -> Subject:
        """The same model for another job. It is built again only if it would differ."""

    @abstractmethod
    def place(self, device: str) -> None:
        """Put it on the device, with the adapters, quantization and sharding that the job asks for."""

    @abstractmethod
    def modules(self) -> list[torch.nn.Module]:
        """Those that hold its weights."""

    @abstractmethod
    def inputs(self, batch: int, length: int | None, device: str) -> Inputs: ...

    @abstractmethod
    def prepare(self, inputs: Inputs) -> Callable[..., Any]:
        """A function that does the work once. For training it takes `passes`, the number to accumulate."""

    def reach_peaks(self, once: Callable[..., Any]) -> None:
        """Do the work often enough to reach its peaks."""
        if self.job.mode != "train":
            clock.begin(is_one_call=True)
            once()
            return
        for _ in range(TRAINING_STEPS):
            once(passes=min(self.job.accumulate or 1, TRAINING_STEPS))

    def skipping_tokens(
        self, mistakes: list[int], on_token: Callable[[int], None]
    ) -> AbstractContextManager[None]:
        """Within this, a generation on the virtual GPU is `skipping.shortened`."""
        return nullcontext()
