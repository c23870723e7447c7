"""A callback for Lightning, under either of its package names."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any

from .._peaks import Interval
from . import _figures

__all__ = ["MemoryCallback"]

# A Trainer takes only the callbacks of its own package, so the one that the program uses comes first.
if "lightning" not in sys.modules and (
    "pytorch_lightning" in sys.modules or not importlib.util.find_spec("lightning")
):
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback


class MemoryCallback(Callback):  # type: ignore[misc]
    """Sends `memory/...` figures, in bytes, to the Trainer's loggers every `log_every_n_steps` batches."""

    def __init__(self) -> None:
        self._interval: Interval | None = None
        self._batches = 0

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._interval = Interval()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._batches += 1
        period = trainer.log_every_n_steps
        if self._interval is not None and period and self._batches % period == 0:
            figures = _figures.read(self._interval)
            # `module.log` would round them to float32, in tensors on the card that they describe.
            for logger in trainer.loggers:
                logger.log_metrics(figures, step=trainer.global_step)
