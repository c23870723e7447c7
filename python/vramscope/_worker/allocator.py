"""The settings of PyTorch's allocator."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from . import Refusal, first_line


@contextmanager
def reading_settings(what: str) -> Iterator[None]:
    """Turn PyTorch's complaint about the settings into a refusal of `what` the user gave."""
    try:
        yield
    except (RuntimeError, ValueError, IndexError) as error:
        raise Refusal(f"PyTorch refuses {what}: {first_line(error)}. Try expandable_segments:True.") from None


def configure(settings: str) -> None:
    """Apply `--alloc-conf`. This does not start CUDA, so a parent may call it."""
    import torch

    with reading_settings("--alloc-conf"), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        torch.cuda.memory._set_allocator_settings(settings)
