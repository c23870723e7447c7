"""The longest prompt, and tokenizers that need no files. Each word is a token, and one more ends it."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any

import tokenizers
import transformers

from .index import Index

_WORD, _PADDING, _END = "photo", "<pad>", "</s>"
#: The limit where no config sets one. A tokenizer that has none gives 10^30.
_USUAL_LIMIT, _LARGEST_LIMIT = 512, 4096
_CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }} {% else %}"
    "{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }} "
    "{% endfor %}{% endif %}{% endfor %}"
)
#: The tokens by which Qwen's encoders find an image in a prompt, and the keys of their ids in its config.
_IMAGE_TOKENS = {
    "<|image_pad|>": "image_token_id",
    "<|video_pad|>": "video_token_id",
    "<|vision_start|>": "vision_start_token_id",
    "<|vision_end|>": "vision_end_token_id",
}


def text(tokens: int) -> str:
    """A prompt that leaves one token of padding, since with a mask attention may take another path."""
    return " ".join([_WORD] * (tokens - 2))


def stand_in_for_ftfy(index: Index) -> None:
    """Some pipelines mend a prompt's Unicode with ftfy, and fail if that is not installed."""
    vars(sys.modules[index.kind.__module__]).setdefault("ftfy", SimpleNamespace(fix_text=str))


def limit(index: Index, name: str) -> int:
    """The most tokens that the tokenizer of this name gives."""
    stated = (index.read(f"{name}/tokenizer_config.json") or {}).get("model_max_length")
    limits = (stated, _encoder_config(index, name).get("max_position_embeddings"))
    return next((n for n in limits if isinstance(n, int) and 0 < n <= _LARGEST_LIMIT), _USUAL_LIMIT)


def tokenizer(index: Index, name: str) -> Any:
    config = _encoder_config(index, name)
    of_images = {token: config[key] for token, key in _IMAGE_TOKENS.items() if config.get(key)}
    vocabulary = {_PADDING: 0, _END: 1, _WORD: 2, **of_images}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=_WORD))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    # Some encoders fail on an empty sequence, which the empty negative prompt would be.
    core.post_processor = tokenizers.processors.TemplateProcessing(f"$A {_END}", special_tokens=[(_END, 1)])
    core.add_special_tokens(list(of_images))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        model_max_length=limit(index, name),
        model_input_names=["input_ids", "attention_mask"],
        pad_token=_PADDING,
        eos_token=_END,
        chat_template=_CHAT_TEMPLATE,
    )


def processor(index: Index, name: str, kind: Any) -> Any:
    """A tokenizer together with what prepares images for the same encoder."""
    settings = index.read(f"{name}/preprocessor_config.json") or {}
    family = "Qwen2VL" if kind.__name__.startswith("Qwen") else kind.__name__.removesuffix("Processor")
    vision = _encoder_config(index, name).get("vision_config") or {}
    patches = {key: vision[key] for key in ("patch_size",) if key in vision}
    parts = {
        "tokenizer": lambda: tokenizer(index, name),
        "image_processor": lambda: getattr(transformers, f"{family}ImageProcessor").from_dict(
            patches | settings
        ),
        "video_processor": lambda: getattr(transformers, f"{family}VideoProcessor")(),
    }
    needed = kind.get_attributes() if hasattr(kind, "get_attributes") else kind.attributes
    return kind(**{part: parts[part]() for part in needed}, chat_template=_CHAT_TEMPLATE)


def _encoder_config(index: Index, name: str) -> dict[str, Any]:
    """`tokenizer_2` feeds `text_encoder_2`."""
    encoder = index.models.get(name.replace("tokenizer", "text_encoder").replace("processor", "text_encoder"))
    return encoder.config if encoder else {}
