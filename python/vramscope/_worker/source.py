"""Finds and reads a model's config. It needs no torch, so a mistake is reported at once."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from . import Refusal, hub, limits

MAX_CONFIG_BYTES = 16 << 20
#: The `--task` of a pipeline of diffusers.
PIPELINE_TASK = "diffusion"
_CONFIG, _PIPELINE_INDEX = "config.json", "model_index.json"
_WEIGHTS = "model*.safetensors"
_IS_GGUF = (
    "is in GGUF, which is for llama.cpp and not for PyTorch. Give the model that it was converted from."
)


@dataclass(frozen=True)
class Source:
    #: As the user gave it.
    name: str
    #: The Hub id or the folder that holds the rest of the model.
    home: str
    #: Its config.json, or a pipeline's model_index.json.
    config: dict[str, Any]
    #: None for a model in a folder.
    repository: hub.Repository | None = None

    @property
    def revision(self) -> str | None:
        return self.repository.revision if self.repository else None

    @property
    def is_lone_config(self) -> bool:
        """Whether it is a config file under another name, to which the weights beside it do not belong."""
        path = os.path.expanduser(self.name)
        return os.path.isfile(path) and os.path.basename(path) not in (_CONFIG, _PIPELINE_INDEX)

    @property
    def is_pipeline(self) -> bool:
        return "model_type" not in self.config and str(self.config.get("_class_name")).endswith("Pipeline")

    def file(self, name: str) -> Path | None:
        """Another of the model's files; None if there is no such file.

        It raises `hub.Unfetched`, a `Refusal`, if the file cannot be had or may not exist.
        """
        if self.repository:
            return self.repository.fetch(name)
        path = Path(self.home, name)
        return path if path.exists() else None

    def read(self, name: str) -> dict[str, Any] | None:
        """What is in a JSON `file`, such as `vae/config.json`."""
        path = self.file(name)
        return _read(path) if path else None

    def checkpoint_bytes(self) -> int | None:
        """The size of its files of weights, or None if that cannot be found out."""
        if self.repository:
            listing = self.repository.listing or {}
            sizes = [size for name, size in listing.items() if fnmatch(name, _WEIGHTS)]
        else:
            files = () if self.is_lone_config else Path(self.home).glob(_WEIGHTS)
            sizes = [file.stat().st_size for file in files if file.exists()]
        # A clone without Git LFS has only pointers.
        return sum(sizes) if sum(sizes) > 1024 * len(sizes) else None


def find(name: str, revision: str | None) -> Source:
    path = Path(os.path.expanduser(name))
    if not os.path.exists(path):
        found = _on_hub(name, revision)
    elif revision is not None:
        raise Refusal(f"--revision is for a model on the Hub, and {name} is on this machine. Drop it.")
    else:
        found = _in_folder(name, path) if path.is_dir() else Source(name, str(path.parent), _read(path))
    # transformers knows a config of timm by its "pretrained_cfg".
    has_type = isinstance(found.config.get("model_type"), str) or "pretrained_cfg" in found.config
    if not has_type and not found.is_pipeline:
        raise Refusal(f'{name} has no "model_type", so it is no transformers config. Give the config.json.')
    return found


def _in_folder(name: str, folder: Path) -> Source:
    for path in (folder / _PIPELINE_INDEX, folder / _CONFIG):
        if path.exists():
            return Source(name, str(folder), _read(path))
    if any(folder.glob("*.gguf")):
        raise Refusal(f"{name} {_IS_GGUF}")
    advice = "Give the folder that `save_pretrained` wrote, or a config file."
    if (folder / "adapter_config.json").exists():
        advice = "It holds an adapter: give the base model that adapter_config.json names."
    raise Refusal(f"{name} has no config.json. {advice}")


def _on_hub(name: str, revision: str | None) -> Source:
    if name.endswith(".json") or name.startswith((".", "/", "~")):
        raise Refusal(f"there is no file or folder {name}. Give a config file, a model's folder or a Hub id.")
    if revision is not None and not revision.strip():
        raise Refusal("--revision is empty. Give a branch, a tag or a commit.")
    repository = hub.Repository(name, revision)
    found, failures = None, []
    for file in (_CONFIG, _PIPELINE_INDEX):
        try:
            path = repository.fetch(file)
        except hub.Unfetched as failure:
            failures.append(failure)
            continue
        found = Source(name, name, _read(path), repository) if path else found
        # Some pipelines have a config.json too, which is no model's.
        if found and "model_type" in found.config:
            break
    if found:
        return found
    if failures:
        raise failures[0]
    raise Refusal(
        f"{name} has no config.json on the Hub. If it is an adapter or a GGUF file, give its base model."
    )


def _special_float(value: dict[str, Any]) -> Any:
    """transformers 5 writes infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}.") from None
    if content.startswith(b"GGUF"):
        raise Refusal(f"{path} {_IS_GGUF}")
    if len(content) > MAX_CONFIG_BYTES:
        raise Refusal(
            f"{path} is over {MAX_CONFIG_BYTES >> 20} MiB, so it is no config. Give the config.json."
        )
    if content.startswith(b"version https://git-lfs"):
        raise Refusal(f"{path} is a Git LFS pointer. Run `git lfs pull`.")
    if not content.strip():
        raise Refusal(f"{path} is empty. Give the model's config.json.")
    try:
        # Given bytes, this detects UTF-16 and a byte order mark.
        config = json.loads(content, object_hook=_special_float)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise Refusal(
            f"{path} is not valid JSON at {where}: {error.msg}. Mend it, or fetch it again."
        ) from None
    except (ValueError, TypeError, RecursionError):
        raise Refusal(f"{path} is not a JSON config. Give the model's config.json.") from None
    if not isinstance(config, dict):
        raise Refusal(f'{path} has no "model_type", so it is no transformers config. Give the config.json.')
    limits.check(config, str(path))
    return config
