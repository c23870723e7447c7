"""Reads `model_index.json`: the pipeline's class, and the class and config of each of its components."""

from __future__ import annotations

import functools
import importlib
import inspect
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
import transformers

from ..._agent import environment
from .. import USE_RUN, Refusal
from ..source import Source

#: Classes that old repositories still name.
_RENAMED = {"CLIPFeatureExtractor": "CLIPImageProcessor"}


@dataclass(frozen=True)
class Model:
    """A component that has weights."""

    name: str
    kind: Any
    config: dict[str, Any]

    @property
    def is_denoiser(self) -> bool:
        return self.name.startswith(("unet", "transformer")) or self.name in ("prior", "decoder")

    @property
    def is_large_text_encoder(self) -> bool:
        return self.name.startswith("text_encoder") and not self.kind.__name__.startswith("CLIP")

    @property
    def is_from_transformers(self) -> bool:
        return issubclass(self.kind, transformers.PreTrainedModel)


class Index:
    def __init__(self, source: Source) -> None:
        self.source = source
        #: Each file is fetched once, and not again for every cell.
        self.read = functools.cache(source.read)
        self.name = str(source.config["_class_name"])
        self.kind = _find_class("diffusers", self.name)
        if not issubclass(self.kind, diffusers.DiffusionPipeline):
            raise Refusal(f"{self.name} is not a DiffusionPipeline. {USE_RUN}.")
        self.models: dict[str, Model] = {}
        #: The classes of the components with no weights, such as schedulers and tokenizers.
        self.helpers: dict[str, Any] = {}
        #: The other arguments of the pipeline's constructor. A component that is left out is None.
        self.settings: dict[str, Any] = {}
        for name, parameter in inspect.signature(self.kind).parameters.items():
            self._add(name, is_required=parameter.default is parameter.empty)
        if not self.denoisers:
            raise Refusal(f"{source.name} has no unet or transformer to denoise with. {USE_RUN}.")

    @property
    def denoisers(self) -> list[str]:
        return [name for name, model in self.models.items() if model.is_denoiser]

    def _add(self, name: str, is_required: bool) -> None:
        entries = self.source.config
        match entries.get(name):
            case [str(library), str(class_name)]:
                self._add_component(name, _find_class(library, class_name))
            case [None, None]:
                self.settings[name] = None
            case None if name in self.kind._optional_components:
                self.settings[name] = None
            case _ if is_required:
                raise Refusal(
                    f"{self.name} needs a {name}, and its model_index.json names none. Fetch the file again."
                )
            case value if name in entries:
                self.settings[name] = value

    def _add_component(self, name: str, kind: Any) -> None:
        if not issubclass(kind, torch.nn.Module):
            self.helpers[name] = kind
            return
        config = self.read(f"{name}/config.json")
        if config is None:
            raise Refusal(
                f"{self.source.name} has no {name}/config.json, so the size of its {name} is not known. "
                "Put each model's config beside model_index.json, as `save_pretrained` does."
            )
        self.models[name] = Model(name, _successor(kind, config), config)


def _find_class(library: str, name: str) -> Any:
    """Find a class in diffusers, transformers or one of diffusers' pipelines. Nothing else is imported."""
    if library in ("diffusers", "transformers"):
        package, module = library, importlib.import_module(library)
    elif hasattr(pipelines := importlib.import_module("diffusers.pipelines"), library):
        package, module = "diffusers", getattr(pipelines, library)
    else:
        raise Refusal(f"{name} comes from {library}, which is neither diffusers nor transformers. {USE_RUN}.")
    found = getattr(module, _RENAMED.get(name, name), None)
    if not isinstance(found, type):
        version, upgrade = importlib.import_module(package).__version__, ("--upgrade", package)
        raise Refusal(
            f"{package} {version} has no class {name}. Check model_index.json, or upgrade: "
            f"{environment.install_command(*upgrade)}."
        )
    return found


def _successor(kind: Any, config: dict[str, Any]) -> Any:
    """The class that `from_pretrained` gives in place of `Transformer2DModel`, as for PixArt."""
    from diffusers.models import model_loading_utils, modeling_utils

    if modeling_utils.LegacyModelMixin in kind.__bases__:
        return model_loading_utils._fetch_remapped_cls_from_config({"norm_type": None, **config}, kind)
    return kind
