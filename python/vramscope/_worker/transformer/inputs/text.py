"""Turns real text into inputs of an exact length."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from ... import Refusal
from ..draft import Draft


def load_tokenizer(plan: Draft, text: str) -> Any:
    advice = "Give a Hub id or a folder that has one, or drop --text."
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            plan.source.home, revision=plan.source.revision, trust_remote_code=plan.job.trust_remote_code
        )
    except (OSError, ValueError, TypeError):
        raise Refusal(
            f"--text needs a tokenizer, and {plan.source.name} has none that loads. {advice}"
        ) from None
    # With no files to read, transformers 5 makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise Refusal(f"--text needs a tokenizer, and {plan.source.name} has none. {advice}")
    if not tokenizer(text, add_special_tokens=False)["input_ids"]:
        raise Refusal("--text has no tokens. Give some words, or a file of them.")
    return tokenizer


def tokens(tokenizer: Any, text: str, batch: int, length: int) -> torch.Tensor:
    """The text, repeated or cut so that with its special tokens it is just `length` long."""
    while len(ids := tokenizer(text, truncation=True, max_length=length)["input_ids"]) < length:
        text = f"{text} {text}"
    return torch.tensor(ids[:length]).repeat(batch, 1)
