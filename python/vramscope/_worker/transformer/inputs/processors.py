"""Loads the processors that turn images and sound into a model's inputs."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import tempfile
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from ...._protocol import facts
from ... import hub
from ..draft import Draft
from .sample import Sample

_SETTINGS = ("preprocessor_config.json", "processor_config.json")
_OTHER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "video_preprocessor_config.json"),
)
_FOR_EACH_TOKEN = re.compile(r"input_ids|labels|position_ids|(cross_)?attention_mask|\w*token_type_ids")


class Unavailable(Exception):
    """A processor cannot be used."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(cause)
        self.cause, self.advice = cause, advice


class Absent(Unavailable):
    """The model has no such files. Nothing has failed."""


def note_guess(plan: Draft, what: str, guess: str, problem: Unavailable) -> None:
    """Note a guess: as an assumption if there are no files, or a caveat if they might say otherwise."""
    if isinstance(problem, Absent):
        plan.assume(what, guess, problem.cause)
    else:
        plan.facts.append(
            facts.input_guessed(what=what, guess=guess, cause=problem.cause, advice=problem.advice)
        )


def settings(plan: Draft, part: str) -> dict[str, Any]:
    """What the model's files say of its "image_processor" or its "feature_extractor"."""
    own, whole = _SETTINGS
    failure = None
    for name in () if plan.source.is_lone_config else (own, whole):
        try:
            found = plan.source.read(name) or {}
        except hub.Unfetched as error:
            failure = failure or error
            continue
        if stated := found if name == own else found.get(part):
            return dict(stated)
    if failure:
        raise Unavailable(f"{failure.name} could not be fetched: {failure.cause}", "Try again online")
    raise Absent(f"there is no {own}", "Give the model's Hub id, or a folder with its processor's files")


def whole(plan: Draft) -> Any:
    """The model's processor, with its tokenizer."""
    advice = "Give the model's Hub id, or a folder with its tokenizer"
    try:
        folder = _fetch(plan)
    except hub.Unfetched as failure:
        raise Unavailable(f"{failure.name} could not be fetched: {failure.cause}", advice) from None
    if not any(name.startswith(("tokenizer.", "vocab.")) for name in os.listdir(folder)):
        if plan.source.repository and plan.source.repository.listing is None:
            raise Unavailable("the Hub did not list its files", "Try again online")
        raise Absent("there is no tokenizer", advice)
    with running():
        return _load(folder, bool(plan.job.trust_remote_code))


def _fetch(plan: Draft) -> Path:
    """Fetch the processor's files into a folder. transformers would wait long for a Hub that is busy."""
    repository, config = plan.source.repository, plan.source.file("config.json")
    if repository is None or config is None:
        return Path(plan.source.home)
    # With no list of the files, those in the cache have to do.
    for name in repository.listing or ():
        is_code = plan.job.trust_remote_code and name.endswith(".py")
        if (is_code or name in _SETTINGS + _OTHER_FILES) and not (config.parent / name).exists():
            repository.fetch(name)
    return config.parent


@functools.cache
def _load(folder: Path, trust_remote_code: bool) -> Any:
    return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)


def image_processor(plan: Draft, stated: dict[str, Any]) -> Any:
    """The image processor that `stated` describes. With no settings, it is the model type's default."""
    with running(), tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({"model_type": plan.config.model_type}))
        Path(folder, _SETTINGS[0]).write_text(json.dumps(stated))
        return transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)


def prompted(outputs: Mapping[str, Any], accepted: Container[str], placeholder: int) -> Sample:
    """A sample from a whole processor. What has an entry for each token is made later, for all the text."""
    prompt = outputs["input_ids"][0].tolist()
    if placeholder not in prompt:
        raise Unavailable("its tokenizer does not match the config", "Give the model's own files")
    own = {name: outputs[name] for name in outputs if not _FOR_EACH_TOKEN.fullmatch(name)}
    return Sample(Sample.of(own, accepted).arguments, prompt)


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """Start no threads of OpenMP or a tokenizer. They do not survive a fork, and the child would hang."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Run a processor's code, any failure of which makes it `Unavailable`."""
    try:
        yield
    except ImportError as error:
        raise Unavailable(_summary(error), "Install what it needs") from None
    except Exception as error:
        cause = f"it failed with {type(error).__name__}: {_summary(error)}"
        raise Unavailable(cause, "To be sure, use `vramscope run` with a program of yours") from None


def _summary(error: Exception) -> str:
    return " ".join(str(error).split()).partition(". ")[0].rstrip(".")[:200]
