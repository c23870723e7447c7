"""A callback for the `Trainer` of transformers."""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback

from .._peaks import Interval
from . import _figures

__all__ = ["MemoryCallback"]


class MemoryCallback(TrainerCallback):  # type: ignore[misc]
    """Adds `memory/...` figures, in bytes, to each entry that the Trainer logs.

    The Trainer calls its trackers, such as TensorBoard, before the callbacks that it is given. For them to
    get the figures too, put this one first: `MemoryCallback().attach(trainer)`.
    """

    def __init__(self) -> None:
        self._interval: Interval | None = None

    def attach(self, trainer: Any) -> None:
        trainer.callback_handler.callbacks.insert(0, self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._interval = Interval()

    def on_log(
        self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any
    ) -> None:
        if self._interval is None or logs is None:
            return
        figures = _figures.read(self._interval)
        logs.update(figures)
        # The history was given a copy of the entry before the callbacks were called.
        if state.log_history:
            state.log_history[-1].update(figures)
