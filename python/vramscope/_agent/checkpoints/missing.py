"""`run --no-weights`: gives `from_pretrained` a sparse checkpoint where it would find only a config.

That checkpoint is in scratch, beside links to the folder's other files. Nothing is written in the folder.
"""

from __future__ import annotations

import contextlib
import copy
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..._protocol import facts
from .. import probe, unwritten
from ..tracebacks import call_original, wrapper_of
from . import unspared

#: The code that converts weights as it loads them, and `Module.to` with its kin.
_LOADING = (
    *("transformers.modeling_utils.", "transformers.core_model_loading."),
    *("transformers.integrations.deepspeed.", "accelerate.utils.modeling."),
    *("diffusers.models.modeling_utils.", "diffusers.models.model_loading_utils."),
    *("torch.nn.modules.module._apply", "torch.nn.modules.module._load_from_state_dict"),
)
_DIFFUSERS_STEM = "diffusion_pytorch_model"
_CHECKPOINTS = ("model*.safetensors", "*pytorch_model*.bin", f"{_DIFFUSERS_STEM}*.safetensors")
_INDEXES = tuple(f"{pattern}.index*.json" for pattern in _CHECKPOINTS)
#: What `git clone` leaves in place of a large file that it has not fetched.
_POINTER = b"version https://git-lfs"

#: A model that is offloaded to the disk goes on reading its checkpoint.
_kept = contextlib.ExitStack()


def spare_the_ram(_torch: ModuleType) -> None:
    unwritten.within(*_LOADING)


def supply_to_diffusers(load: Callable[..., Any]) -> Callable[..., Any]:
    @wrapper_of(load)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
        from . import sparse

        unspared.note_checkpoint()
        name = str(pretrained_model_name_or_path)
        folder = Path(name, kwargs.get("subfolder") or "")
        if not _has_only_a_config(folder):
            return call_original(load, cls, pretrained_model_name_or_path, **kwargs)
        # Its configs name no dtype, and a variant such as "fp16" is named after one.
        dtype = {"fp16": "float16", "bf16": "bfloat16"}.get(kwargs.get("variant") or "", "float32")
        with torch.device("meta"):
            tensors = cls.from_config(_plain_config(name, folder)).state_dict()
        saved = {
            key: each.to("meta", getattr(torch, dtype) if each.is_floating_point() else None)
            for key, each in tensors.items()
        }
        made = _complete(sparse.checkpoint(saved, _DIFFUSERS_STEM), name, folder, dtype)
        options = {key: value for key, value in kwargs.items() if key not in ("subfolder", "variant")}
        return call_original(load, cls, made, **{**options, "use_safetensors": True})

    return from_pretrained


def supply_to_transformers(load: Callable[..., Any]) -> Callable[..., Any]:
    @wrapper_of(load)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        unspared.note_checkpoint()
        name = pretrained_model_name_or_path
        if name is None or kwargs.get("gguf_file") or kwargs.get("state_dict") is not None:
            return call_original(load, cls, name, *args, **kwargs)
        if os.path.isdir(name):
            folder: Path | None = Path(name, kwargs.get("subfolder") or "")
        else:
            try:
                return call_original(load, cls, name, *args, **kwargs)
            except OSError:
                if not _has_only_a_config(folder := _cached_folder(str(name), kwargs)):
                    raise
        if folder is None or not _has_only_a_config(folder):
            return call_original(load, cls, name, *args, **kwargs)
        made = _make_checkpoint(cls, str(name), folder, args, kwargs.get("config"))
        options = {key: value for key, value in kwargs.items() if key not in ("subfolder", "variant")}
        loaded = call_original(load, cls, made, *args, **{**options, "use_safetensors": True})
        # Programs find the tokenizer by this name, and PEFT saves it.
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.name_or_path = model.config.name_or_path = str(name)
        return loaded

    return from_pretrained


def _cached_folder(name: str, options: dict[str, Any]) -> Path | None:
    from transformers.utils import cached_file

    place = {key: options[key] for key in ("cache_dir", "revision", "subfolder") if options.get(key)}
    try:
        return Path(cached_file(name, "config.json", local_files_only=True, **place)).parent
    except OSError:
        return None


def _has_only_a_config(folder: Path | None) -> bool:
    if folder is None or not (folder / "config.json").is_file():
        return False
    indexes = [json.loads(index.read_bytes()) for index in _matching(folder, _INDEXES)]
    checkpoints = [{folder / name for name in index["weight_map"].values()} for index in indexes]
    checkpoints += [{file} for file in _matching(folder, _CHECKPOINTS) if "-of-" not in file.name]
    return not any(all(map(_has_weights, files)) for files in checkpoints)


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]


def _has_weights(file: Path) -> bool:
    if not file.is_file() or unspared.is_left_out(file):
        return False
    with file.open("rb") as opened:
        return opened.read(len(_POINTER)) not in (_POINTER, b"")


def _make_checkpoint(cls: Any, name: str, folder: Path, args: tuple[Any, ...], config: Any) -> str:
    from . import matrices, sparse

    saved = _plain_config(name, folder)
    dtype = saved.get("dtype") or saved.get("torch_dtype") or "float32"
    if not isinstance(config, cls.config_class or ()):
        config = cls.config_class.from_pretrained(config or folder)
    config = copy.deepcopy(config)
    config._attn_implementation = "eager"
    with _outside_zero_init(), torch.device("meta"):
        model = cls(config, *args).to(getattr(torch, dtype))
    return _complete(sparse.checkpoint(matrices.saved_tensors(model)), name, folder, dtype)


def _plain_config(name: str, folder: Path) -> dict[str, Any]:
    saved: dict[str, Any] = json.loads((folder / "config.json").read_bytes())
    if saved.get("quantization_config"):
        raise RuntimeError(
            f"--no-weights cannot work out the tensors of {name}, which is quantized, from its config. "
            "Name the model on the Hub and allow the network, or use `vramscope fit`."
        )
    return saved


def _complete(
    checkpoint: contextlib.AbstractContextManager[Path], name: str, folder: Path, dtype: str
) -> str:
    """Make the checkpoint, with the other files of `folder` beside it, and give its path."""
    made = _kept.enter_context(checkpoint)
    replaced = _matching(folder, _CHECKPOINTS + _INDEXES)
    for file in folder.iterdir():
        if file not in replaced and not (made / file.name).exists():
            (made / file.name).symlink_to(file.absolute())
    # The probe must not start before CUDA does.
    torch.cuda._lazy_call(lambda: probe.report(facts.weights_from_config(model=name, dtype=dtype)))
    return str(made)


@contextlib.contextmanager
def _outside_zero_init() -> Iterator[None]:
    """Suspend `deepspeed.zero.Init`, within which any module that is made is sharded over the cards."""
    partitioning = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    with contextlib.ExitStack() as stack:
        if partitioning is not None:
            partitioning.shutdown_init_context()
            stack.callback(partitioning.restore_init_context)
        yield
