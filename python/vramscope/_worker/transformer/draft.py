"""The first half of a model's plan: reads its config, and finds the sizes that are left to a default."""

from __future__ import annotations

import inspect
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from ..._agent import environment
from ..._protocol import facts
from ..._protocol.job import Assumption, Job
from .. import Refusal
from ..plan import Plan
from ..source import Source

_NEW_TOKENS = 128
#: The settings that decide most of a model's memory, under the names that model types give them.
_SIZES = re.compile(
    r"""(
        (num_hidden_|num_|n_|(num_)?(en|de)coder_(num_(hidden_)?)?)layers? | depths?
      | ((en|de)coder_)?hidden_(sizes?|dim) | d_model | n_embd | emb(ed)?_dim | dim
      | (moe_)?intermediate_size | ((en|de)coder_)?ffn_(dim|hidden_size) | d_ff
      | (num_attention_|num_key_value_|num_kv_|num_|n_|(en|de)coder_(num_)?attention_)heads? | head_dim | d_kv
      | (num_local_|(moe_)?num_|n_routed_)experts | num_experts_per_tok
      | vocab_size | patch_size | image_size | num_mel_bins
    )""",
    re.VERBOSE,
)


class Draft(Plan):
    """What is known of a model before its family is. The families choose by it, and make their inputs."""

    def __init__(self, source: Source, job: Job) -> None:
        super().__init__(source, job, "forward", "no gradients, all logits")
        self.new_tokens = job.new_tokens
        if self.mode == "generate" and not self.new_tokens:
            self.new_tokens = int(self.assume("--new-tokens", _NEW_TOKENS, "the default"))
        classes = source.config.get("auto_map")
        #: Where the model's own code has each of the auto classes.
        self.remote_classes: dict[str, Any] = classes if isinstance(classes, dict) else {}
        settings = _stated(source)
        self.config = _load(source, settings, self.remote_classes.get("AutoConfig"), job.trust_remote_code)
        self.assumed += _defaults(self.config, settings)
        if self.remote_classes and not job.trust_remote_code:
            self.facts.append(facts.remote_code_unused(model_type=self.config.model_type))
        #: The class that the weights were saved from, or "" if the config does not say.
        self.architecture: str = next(iter(self.config.architectures or ()), "")
        self.has_vision_tower = hasattr(self.config, "vision_config")

    def token(self, medium: str) -> int | None:
        """The token that stands for a piece of an "image" or of "audio" in the text."""
        found = (getattr(self.config, f"{medium}_token_{ending}", None) for ending in ("id", "index"))
        return next((token for token in found if token is not None), None)


def _stated(source: Source) -> dict[str, Any]:
    """The settings that hold for this version of transformers, with no quantization at any depth."""
    settings = source.config
    if versions := settings.get("configuration_files"):
        settings = source.read(transformers.configuration_utils.get_configuration_file(versions)) or settings

    def without_extras(node: dict[str, Any]) -> dict[str, Any]:
        return {key: node[key] for key in node if key not in ("quantization_config", "configuration_files")}

    return dict(json.loads(json.dumps(settings), object_hook=without_extras))


def _load(source: Source, settings: dict[str, Any], own_class: str | None, trust_remote_code: bool) -> Any:
    model_type = settings.get("model_type")
    if own_class and trust_remote_code:
        # `AutoConfig` would look for the code beside the copy that it is given.
        kind = transformers.dynamic_module_utils.get_class_from_dynamic_module(
            own_class, source.home, revision=source.revision
        )
        config = kind.from_dict(json.loads(json.dumps(settings)))
    elif model_type is None or model_type in transformers.CONFIG_MAPPING:
        # It reads a copy, since the file itself may be UTF-16, and has its quantization.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(settings))
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    elif own_class:
        raise Refusal(
            f"{source.name} runs code of its own. Read that code, and then add --trust-remote-code."
        )
    else:
        upgrade = environment.install_command("--upgrade", "transformers")
        raise Refusal(
            f"transformers {transformers.__version__} does not know the model type {model_type!r} of "
            f"{source.name}. Check it, or upgrade: {upgrade}."
        )
    config.name_or_path = source.home
    return config


def _defaults(config: Any, settings: dict[str, Any], path: str = "") -> Iterator[Assumption]:
    """The sizes of `config` that `settings` do not give, and that do not follow from others."""
    reason = f"not in the config; the default of {type(config).__name__}"
    given = {config.attribute_map.get(key, key) for key, value in settings.items() if value is not None}
    for key, (value, default) in _sizes(config).items():
        # A size with another value was given under an older name. A part may get defaults from its parent.
        if key not in given and (value == default or path):
            yield Assumption(path + key, str(value), reason)
    for name, part in vars(config).items():
        if not isinstance(part, transformers.PretrainedConfig):
            continue
        if isinstance(nested := settings.get(name), dict):
            yield from _defaults(part, nested, f"{path}{name}.")
        elif any(settings.get(key) == value for key, (value, _) in _sizes(part).items()):
            # An older config has the sizes of its text model at the top.
            yield from _defaults(part, settings, path)
        elif _sizes(part):
            yield Assumption(path + name, type(part).__name__, reason)


def _sizes(config: Any) -> dict[str, tuple[Any, Any]]:
    """The value and the default of each size that has both."""
    sizes = {}
    for key, parameter in inspect.signature(type(config)).parameters.items():
        value, default = vars(config).get(key), parameter.default
        if _SIZES.fullmatch(key) and value and isinstance(default, int | list | tuple):
            sizes[key] = (_plain(value), _plain(default))
    return sizes


def _plain(size: Any) -> Any:
    return list(size) if isinstance(size, tuple) else size
