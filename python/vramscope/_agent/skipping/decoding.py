"""Follows a generation token by token, and skips the steps that it can predict."""

from __future__ import annotations

import gc
import os
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..._protocol import facts, variables
from .. import probe
from ..timing import clock
from .boundaries import Boundaries
from .requests import Block, Recorder, Script
from .state import State
from .trend import PERIODS, Step, Trend

#: How many real steps a trend has to predict before it is used: enough to tell the periods apart.
_CHECKS = max(PERIODS)
#: The first step of a skip frees the program's blocks, and the last gives it new ones.
_SHORTEST_SKIP = 2
#: The last tokens are always run.
_FINAL_STEPS = 3
#: Watching a step takes time too. It ends after this many in a row with no trend.
_MOST_IRREGULAR_STEPS = 64
#: After this many false predictions, nothing is skipped.
_MOST_MISTAKES = 3

#: Whether a generation is being shortened. The probe has one tape.
is_active = False


@contextmanager
def shortened(
    model: torch.nn.Module,
    new_tokens: int,
    on_mistake: Callable[[int], None],
    mistakes: Collection[int] = (),
    on_token: Callable[[int], None] = lambda _: None,
    lengths: Collection[int] = (),
) -> Iterator[None]:
    """Shorten the one call of `generate` within.

    - `on_mistake` is called with the first token of a skip that the next real step did not confirm.
      `mistakes` has those of earlier tries.
    - `on_token` is called after each forward pass that is really run, with the index of its token.
    - `lengths` are those at which the caller knows that steps change.
    """
    global is_active
    boundaries = Boundaries([model.config.to_dict(), [*lengths]])  # type: ignore[operator, union-attr]
    decoding = _Decoding(boundaries, new_tokens, mistakes, on_mistake, on_token)
    is_active = True
    try:
        with (
            model.register_forward_pre_hook(decoding.before_pass, with_kwargs=True),
            model.register_forward_hook(decoding.after_pass),
        ):
            yield
    except torch.OutOfMemoryError:
        if decoding.unchecked is not None and decoding.unchecked == decoding.token:
            # The blocks of the step that was being replayed are lost, which matters if the program goes on.
            probe.report(facts.ran_out_in_replay())
        raise
    finally:
        is_active = False
        decoding.stop()
    if decoding.unchecked is not None:
        on_mistake(decoding.unchecked)


class _Decoding:
    def __init__(
        self,
        boundaries: Boundaries,
        new_tokens: int,
        mistakes: Collection[int],
        on_mistake: Callable[[int], None],
        on_token: Callable[[int], None],
    ) -> None:
        #: The index of the token whose pass is running. The prompt's pass gives token 0.
        self.token = self._last_run = -1
        #: The first token of the last skip, until a real step has confirmed it.
        self.unchecked: int | None = None
        self._final_steps = new_tokens - _FINAL_STEPS
        self._boundaries, self._mistakes = boundaries, mistakes
        self._on_mistake, self._on_token = on_mistake, on_token
        self._recorder = Recorder()
        self._is_watching = (
            os.environ.get(variables.SKIP_TOKENS) != "off"
            and len(mistakes) < _MOST_MISTAKES
            and self._final_steps > _CHECKS + _SHORTEST_SKIP
            and torch.cuda.get_allocator_backend() == "native"
        )
        #: The latest real steps, with none skipped or irregular among them.
        self._steps: deque[Step] = deque(maxlen=2 * max(PERIODS) + _CHECKS)
        self._trend: Trend | None = None
        #: The periods that the next trend may have, and how many steps it has to predict.
        self._periods: tuple[int, ...] = PERIODS
        self._checks = _CHECKS
        self._last_regular, self._has_frozen = 0, False
        #: The length of the sequence less the index of its token, once it has been seen to grow.
        self._prompt: int | None = None

    def before_pass(self, _model: object, _arguments: object, arguments: dict[str, Any]) -> None:
        self.token += 1
        if not self._is_watching or self.token == 0:
            return
        if self.token == 1:
            # Young garbage would be collected within the next steps, and once frozen it could not be.
            if gc.isenabled():
                gc.collect(1)
            gc.freeze()
            self._has_frozen = True
        else:
            requests = self._recorder.end()
            state = State(self._recorder.addresses, arguments)
            self._learn(Step(self.token - 1, requests, state.numbers) if requests else None, state)
            if self._trend and (count := self._skippable(state)) >= _SHORTEST_SKIP:
                self._skip(count, self._trend, state)
        may_skip_later = (
            self.token < self._final_steps and self.token - self._last_regular < _MOST_IRREGULAR_STEPS
        )
        self._is_watching = may_skip_later or self.unchecked is not None
        if self._is_watching:
            self._recorder.begin(_slot(self.token))

    def after_pass(self, *_: object) -> None:
        clock.token(skipped=self.token - self._last_run - 1)
        self._last_run = self.token
        self._on_token(self.token)

    def stop(self) -> None:
        if self._has_frozen:
            gc.unfreeze()
        if self._is_watching and self.token > 0:
            self._recorder.stop()

    def _learn(self, step: Step | None, state: State) -> None:
        """Check the step that has just ended against the trend, or look for a new one."""
        if self._trend and not (step and self._trend.follows(step)):
            if self.unchecked is not None:
                self._on_mistake(self.unchecked)
                self._final_steps = 0
            # A new tile changes some buffers, and nothing else.
            is_slight = self._boundaries.is_only_a_new_tile((self._prompt or 0) + self.token - 1)
            self._periods, self._checks = ((self._trend.period,), 1) if is_slight else (PERIODS, _CHECKS)
            self._trend = None
            self._steps.clear()
        self.unchecked = None
        if step is None or self._recorder.has_emptied_cache:
            self._trend, self._periods, self._checks = None, PERIODS, _CHECKS
            self._steps.clear()
            return
        if self._steps and self._steps[-1].numbers.keys() == step.numbers.keys():
            length = state.length(self._steps[-1].numbers)
            self._prompt = length and length - self.token
        self._steps.append(step)
        for period in self._periods:
            self._trend = self._trend or Trend.find(list(self._steps), period, self._checks)
        if self._trend:
            self._last_regular = self.token

    def _skippable(self, state: State) -> int:
        if self._prompt is None or not state.is_whole:
            return 0
        count = min(self._boundaries.plain_steps(self._prompt + self.token), self._final_steps - self.token)
        # The stretch in which a prediction failed is run.
        was_mispredicted = any(
            0 <= self.token - token < self._boundaries.plain_steps(self._prompt + token)
            for token in self._mistakes
        )
        return 0 if was_mispredicted else count

    def _skip(self, count: int, trend: Trend, state: State) -> None:
        first, last = self.token, self.token + count - 1
        scripts: dict[int, list[Script]] = {}
        blocks: list[list[Block]] = [list(each) for each in state.storages]
        self.unchecked = first
        state.save_values()
        for token in range(first, last + 1):
            base, slopes, times = trend.base(token)
            if base.token not in scripts:
                cards = enumerate(zip(base.requests, slopes.sizes, strict=True))
                scripts[base.token] = [Script(card, _slot(base.token), *each) for card, each in cards]
            for card, script in enumerate(scripts[base.token]):
                blocks[card] = script.replay(
                    times, blocks[card], state.storages[card] if token == last else ()
                )
        state.move_to(trend.predict(last).numbers)
        self._recorder.addresses = [[each.data_ptr() for each in on_card] for on_card in state.storages]
        self._steps.clear()
        self.token = last + 1


def _slot(token: int) -> int:
    """Where the probe keeps a token's step. It stays there for as long as a trend can be based on it."""
    return token % max(PERIODS)
