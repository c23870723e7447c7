"""How `fit` and `bench` get from a job to its subject. This is no role."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..._agent import environment
from ..._protocol.job import Job
from .. import source
from ..transformer import families

if TYPE_CHECKING:
    from ..subject import Subject


def find(job: Job, packages: list[str]) -> source.Source:
    """Find the model. This needs no torch, so a mistake is reported at once."""
    environment.require(*packages)
    families.check_task(job.task)
    return source.find(job.model, job.revision)


def kind_of(found: source.Source) -> type[Subject]:
    """Import the subject's class, and with it torch."""
    if found.is_pipeline:
        from ..diffusion import Pipeline

        return Pipeline
    from ..transformer.subject import Transformer

    return Transformer
