"""Builds a pipeline's models, with or without their weights, and assembles the pipeline."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import diffusers
import torch
import transformers

from .. import USE_RUN, Refusal, limits, weights
from . import prompts
from .index import Index, Model
from .plan import PipelinePlan

#: A pipeline's models, by name.
Models = dict[str, Any]


def build_on_meta(model: Model, dtype: torch.dtype) -> Any:
    """Build with even the buffers on `meta`: SD 3.5 takes gigabytes of RAM for its table of positions."""
    built = _build(model, dtype, torch.device("meta"))
    # No `to` reaches a tensor that is a plain attribute, so it could never leave `meta`.
    is_stuck_on_meta = any(tensor.is_meta for tensor in _plain_attributes(built))
    return build_without_weights(model, dtype) if is_stuck_on_meta else built


def build_without_weights(model: Model, dtype: torch.dtype) -> Any:
    return _build(model, dtype, weights.parameters_on_meta())


def load(plan: PipelinePlan, model: Model, **options: Any) -> Any:
    """Load a model with its real weights."""
    source, dtype = plan.source, plan.dtypes[model.name]
    options |= {"subfolder": model.name, "revision": source.revision, **dtype_option(model, dtype)}
    try:
        return model.kind.from_pretrained(source.home, **options)
    except OSError as error:
        # Some repositories have only these files.
        with contextlib.suppress(OSError):
            return model.kind.from_pretrained(source.home, variant="fp16", **options)
        raise weights.cannot_load(f"{source.name}'s {model.name}", error) from None


def dtype_option(model: Model, dtype: torch.dtype) -> dict[str, Any]:
    return weights.dtype_option(dtype) if model.is_from_transformers else {"torch_dtype": dtype}


def parameters(parts: Models) -> int:
    return sum(each.numel() for model in parts.values() for each in model.parameters())


def assemble(index: Index, parts: Models) -> Any:
    """A new pipeline around these models."""
    helpers = {name: _helper(index, name, kind) for name, kind in index.helpers.items()}
    prompts.stand_in_for_ftfy(index)
    pipeline = index.kind(**parts, **helpers, **index.settings)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def note_assumptions(plan: PipelinePlan) -> None:
    for name, kind in plan.index.helpers.items():
        if issubclass(kind, diffusers.ConfigMixin) and _settings(plan.index, name, kind.config_name) is None:
            plan.assume(name, "its defaults", f"there is no {name}/{kind.config_name}")


def _build(model: Model, dtype: torch.dtype, without_memory: AbstractContextManager[Any]) -> Any:
    settings = copy.deepcopy(model.config)
    settings.pop("quantization_config", None)
    make: Callable[..., Any] = _from_transformers if model.is_from_transformers else _from_diffusers
    with limits.building(model.name), without_memory:
        return make(model, settings, dtype).eval()


def _from_transformers(model: Model, settings: dict[str, Any], dtype: torch.dtype) -> Any:
    kind = model.kind.config_class
    # A text model may be saved with the config of the whole of CLIP.
    settings = settings.get(getattr(kind, "base_config_key", None) or "", settings)
    built = model.kind._from_config(kind.from_dict(settings), **dtype_option(model, dtype))
    weights.keep_precision(built, dtype)
    return built


def _from_diffusers(model: Model, settings: dict[str, Any], dtype: torch.dtype) -> Any:
    """Build with the dtypes that `from_pretrained` gives, which converts only what a checkpoint holds."""
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        built = model.kind.from_config(settings)
    finally:
        torch.set_default_dtype(usual)
    kept_wide = set(built._keep_in_fp32_modules or ())
    for path, tensor in built.state_dict(keep_vars=True).items():
        wanted = torch.float32 if kept_wide.intersection(path.split(".")) else dtype
        if tensor.is_floating_point() and tensor.dtype != wanted:
            tensor.data = tensor.data.to(wanted)
    return built


def _plain_attributes(model: Any) -> Iterator[torch.Tensor]:
    for module in model.modules():
        for value in vars(module).values():
            values = value if isinstance(value, list | tuple) else [value]
            yield from (each for each in values if isinstance(each, torch.Tensor))


def _helper(index: Index, name: str, kind: Any) -> Any:
    if issubclass(kind, diffusers.ConfigMixin):
        return kind.from_config(_settings(index, name, kind.config_name) or {})
    if issubclass(kind, transformers.ImageProcessingMixin):
        return kind.from_dict(_settings(index, name, "preprocessor_config.json") or {})
    if issubclass(kind, transformers.ProcessorMixin):
        return prompts.processor(index, name, kind)
    if "tokenizer" in name:
        return prompts.tokenizer(index, name)
    raise Refusal(
        f"the {name} of {index.name} is a {kind.__name__}, which cannot be built from a config. {USE_RUN}."
    )


def _settings(index: Index, name: str, file: str) -> dict[str, Any] | None:
    return copy.deepcopy(index.read(f"{name}/{file}"))
