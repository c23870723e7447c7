"""The settings of PyTorch's allocator."""

from __future__ import annotations

import warnings

import torch

from . import Refusal


def configure(settings: str) -> None:
    """This does not start CUDA, so a parent may call it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            torch.cuda.memory._set_allocator_settings(settings)
    except (RuntimeError, ValueError, IndexError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise Refusal(f"PyTorch refuses --alloc-conf: {reason}. Try expandable_segments:True.") from None
