"""Turns a model and the flags of `vllm serve` into vLLM's config, with the API server's defaults."""

from __future__ import annotations

import importlib
import json
import os
import re
from pathlib import Path
from typing import Any, NoReturn

from ..._protocol import facts, variables
from .. import Refusal, patches, source

#: Where the server's flags are defined, from the newest version of vLLM to the oldest.
_FLAG_PACKAGES = ("common", "launchers", "openai")
#: A model that has none of these has no tokenizer, and so no processor for images or sound either.
_TOKENIZER_FILES = ("tokenizer_config.json", "tekken.json")


def configure(name: str, flags: list[str]) -> tuple[Any, list[facts.Fact]]:
    """The config, and the ways in which it differs from that of a real server."""
    model = source.find(name, _revision(flags))
    if model.is_pipeline:
        raise Refusal(f"{name} is a diffusion pipeline, which vLLM does not serve. Use `vramscope fit`.")
    has_tokenizer = not model.is_lone_config and any(model.file(file) for file in _TOKENIZER_FILES)
    arguments = _parse(_home(model), flags)
    arguments.load_format = "dummy"
    # Only a processor's output takes memory, and text needs none.
    is_multimodal = any(key.endswith(("vision_config", "audio_config")) for key in model.config)
    arguments.skip_tokenizer_init |= not (arguments.tokenizer or has_tokenizer)
    differences = []
    if is_multimodal and arguments.skip_tokenizer_init and not arguments.language_model_only:
        arguments.language_model_only = True
        differences.append(facts.language_model_only())
    return _create(name, arguments), differences


def _revision(flags: list[str]) -> str | None:
    found = re.findall(r"\0--revision[=\0]([^\0]*)", "\0".join(["", *flags]))
    return found[-1] if found else None


def _home(model: source.Source) -> str:
    """The folder or Hub id to give vLLM. A model's folder goes as it is, as it would to a real server."""
    if model.repository:
        return model.home
    if model.is_lone_config:
        folder = Path(os.environ[variables.SCRATCH], "model")
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(model.config))
        return str(folder)
    config = Path(model.home, "config.json")
    if json.detect_encoding(config.read_bytes()) != "utf-8":
        raise Refusal(f"vLLM cannot read {config}. Save it as UTF-8, with no byte order mark.")
    return os.path.abspath(model.home)


def _parse(home: str, flags: list[str]) -> Any:
    import vllm
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):  # type: ignore[misc]
        def error(self, message: str) -> NoReturn:
            raise Refusal(f"vLLM does not take these flags: {message}. See `vllm serve --help=all`.")

        def print_help(self, *_: object) -> NoReturn:
            raise Refusal("for vLLM's flags, run `vllm serve --help=all`.")

    entrypoints = Path(vllm.__file__).with_name("entrypoints")
    package = next(each for each in _FLAG_PACKAGES if (entrypoints / each / "cli_args.py").exists())
    parser = Parser()
    server = parser.add_subparsers().add_parser("serve")
    importlib.import_module(f"vllm.entrypoints.{package}.cli_args").make_arg_parser(server)
    arguments = parser.parse_args(["serve", home, *flags])
    arguments.model = home
    return arguments


def _create(name: str, arguments: Any) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    cards = int(os.environ[variables.COUNT])
    if is_lone_rank := variables.WORLD_SIZE in os.environ:
        # vLLM then runs one rank, in this process, as it does under torchrun.
        arguments.distributed_executor_backend = "external_launcher"
        for patch in patches.LONE_RANK:
            patch.install()
    if cards == 1 or is_lone_rank:
        # No rank will be forked, so the model's class may be imported here, and once.
        patches.INSPECT_IN_THIS_PROCESS.install()
    try:
        config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
    except (ValueError, NotImplementedError, AssertionError) as error:
        raise Refusal(f"vLLM refuses {name}: {_reason(error)}") from error
    if (ranks := config.parallel_config.world_size_across_dp) != cards:
        raise Refusal(f"these settings take {ranks} cards. Give their -tp and -pp on the command line.")
    return config


def _reason(error: Exception) -> str:
    """The message alone. Pydantic puts it among all of the input, and vLLM may list every model it knows."""
    first: Any = error.errors()[0] if hasattr(error, "errors") else {"msg": str(error), "loc": ()}
    where = "".join(f"{part}: " for part in first["loc"])
    text = " ".join(first["msg"].removeprefix("Value error, ").split())
    return where + text.partition(" Supported architectures:")[0]
