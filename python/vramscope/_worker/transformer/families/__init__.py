"""The kinds of model. Each file but `base` and `speech` is one, and its name, with - for _, is its `--task`.

To add a family, add a file whose `FAMILY` is an instance of a subclass of `Family`.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from typing import TYPE_CHECKING

from ...._protocol import facts
from ... import USE_RUN, Refusal, hub
from ...source import PIPELINE_TASK

if TYPE_CHECKING:
    from ..draft import Draft
    from .base import Family

_MODULES = {each.name.replace("_", "-"): each.name for each in pkgutil.iter_modules(__path__)}
del _MODULES["base"], _MODULES["speech"]


def check_task(task: str | None) -> None:
    """Refuse a task that does not exist, without importing torch."""
    if task is not None and task not in (tasks := [*_MODULES, PIPELINE_TASK]):
        raise Refusal(f"there is no task {task}. Give --task one of: {', '.join(tasks)}.")


@functools.cache
def by_task() -> dict[str, Family]:
    """All of them, in the order in which they are tried."""
    found = [importlib.import_module(f".{name}", __name__).FAMILY for name in _MODULES.values()]
    return {family.task: family for family in sorted(found, key=lambda family: family.priority)}


def choose(plan: Draft) -> Family:
    """The family that `--task` names, or else the one that the config points to."""
    if plan.job.task == PIPELINE_TASK:
        raise Refusal(f"{plan.source.name} is no diffusion pipeline. {_advice(plan)}")
    family = by_task()[plan.job.task] if plan.job.task else _detect(plan)
    if not family.can_build(plan):
        raise Refusal(
            f"there is no {family.task} model of the type {plan.config.model_type}. {_advice(plan)}"
        )
    return family


def _advice(plan: Draft) -> str:
    tasks = ", ".join(sorted(task for task, family in by_task().items() if family.can_build(plan)))
    if not tasks:
        return f"No --task builds this type. {USE_RUN}."
    return f"{USE_RUN}, or choose a model with --task: {tasks}."


def _detect(plan: Draft) -> Family:
    families, architecture = by_task(), plan.architecture
    if plan.mode != "generate" and _is_for_embeddings(plan):
        plan.assume("--task", "embedding", "it is a sentence-transformers model")
        return families["embedding"]
    known = (family for family in families.values() if family.knows(plan))
    if architecture:
        family = next((each for each in known if each.matches(plan, architecture)), None)
        reason = f"the config's architecture is {architecture}"
    else:
        family = next((each for each in known if each.is_default(plan)), None)
        reason = "the config names no architecture"
    if family is None:
        name = f"the architecture {architecture}" if architecture else f"the type {plan.config.model_type}"
        raise Refusal(f"no family of models recognises {name} of {plan.source.name}. {_advice(plan)}")
    plan.assume("--task", family.task, reason)
    _note_other_class(plan, family)
    return family


def _note_other_class(plan: Draft, family: Family) -> None:
    architecture, built = plan.architecture, family.class_name(plan)
    if architecture.lower() == built.lower():
        return
    if not architecture:
        if family.is_part(plan):
            plan.facts.append(facts.no_architecture(built=built))
    elif family.task == "embedding" and "For" in architecture:
        plan.facts.append(facts.head_left_out(architecture=architecture))
    else:
        plan.facts.append(facts.other_architecture(architecture=architecture, built=built))


def _is_for_embeddings(plan: Draft) -> bool:
    try:
        return plan.source.file("modules.json") is not None
    except hub.Unfetched as failure:
        plan.facts.append(facts.task_guessed(file=failure.name, cause=failure.cause))
        return False
