"""The interface of a family of models. The defaults suit a model of text that predicts tokens."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
import transformers

from ...subject import Inputs
from ..draft import Draft
from ..inputs import images
from ..inputs.feed import Feed, InputRules


def model_types(table: str) -> Container[str]:
    return getattr(transformers.models.auto.modeling_auto, table, ())


def one_label_each(plan: Draft, examples: torch.Tensor) -> Inputs:
    """The targets of a classifier."""
    if plan.mode != "train":
        return {}
    return {"labels": torch.zeros(len(examples), dtype=torch.int64, device=examples.device)}


class Family(InputRules):
    #: The class of transformers that picks a model, and the table of the model types that it knows.
    auto_class: str
    table: str
    #: A config goes to the first family that knows its type and matches it. Lower numbers are asked first.
    priority: int
    #: How the names of its architectures end.
    endings: tuple[str, ...] = ()
    #: Whether it is the default for every model type that it knows.
    takes_any_of_its_types = False
    can_generate = False
    #: Many models have a parameter that the loss does not reach, such as a pooler's. DDP must be told.
    has_unused_parameters = True
    #: A family whose inputs have another form names a subclass.
    feed_class = Feed

    def knows(self, plan: Draft) -> bool:
        """Whether `auto_class` has a model for the config."""
        if self.auto_class in plan.remote_classes and plan.job.trust_remote_code:
            return True
        return plan.config.model_type in model_types(self.table)

    def matches(self, plan: Draft, architecture: str) -> bool:
        return architecture.endswith(self.endings)

    def is_default(self, plan: Draft) -> bool:
        """Whether it takes a config that names no architecture."""
        return self.takes_any_of_its_types

    def is_part(self, plan: Draft) -> bool:
        """Whether the model type also has a larger model, of which this family builds a part."""
        return False

    def can_build(self, plan: Draft) -> bool:
        return self.knows(plan)

    def model_class(self, plan: Draft) -> Any:
        return getattr(transformers, self.auto_class)

    def class_name(self, plan: Draft) -> str:
        """The name of the class that `model_class` would build."""
        auto_class = self.model_class(plan)
        if plan.job.trust_remote_code and (code := plan.remote_classes.get(auto_class.__name__)):
            return str(code).rpartition(".")[2]
        found = auto_class._model_mapping.get(type(plan.config), ())
        names = [each.__name__ for each in (found if isinstance(found, tuple) else [found])]
        return next((name for name in names if name == plan.architecture), next(iter(names), ""))

    def adjust_config(self, plan: Draft) -> None:
        """Change `plan.config` to suit the job, before a model is built from it."""
        images.fit_tower(plan, self.prompts_with_image(plan))

    def feed(self, plan: Draft, model: Any) -> Feed:
        return self.feed_class(plan, model, self)

    def note_assumptions(self, plan: Draft, accepted: Container[str]) -> None:
        if plan.mode == "train":
            plan.assume("loss", "the model's own", "every token is a label")

    def loss(self, outputs: Any, inputs: Inputs) -> Any:
        return outputs.loss
