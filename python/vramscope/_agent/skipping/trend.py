"""Predicts a step from earlier ones: the same events in the same order, with numbers that grow linearly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .requests import ROUNDING, Requests
from .state import Numbers

#: After how many steps the events may repeat. Memory-efficient attention pads its mask to a multiple of 8.
PERIODS = (1, 8)


class Step(NamedTuple):
    """From the start of one token's forward pass to the start of the next."""

    token: int
    #: By card.
    requests: list[Requests]
    #: The state in which it leaves the program.
    numbers: Numbers

    def rounded(self) -> Step:
        """As the allocator takes it."""
        requests = [
            each._replace(sizes=[-(-size // ROUNDING) for size in each.sizes]) for each in self.requests
        ]
        return self._replace(requests=requests)


class Slopes(NamedTuple):
    """How much each size and each number grows in a period."""

    sizes: list[list[int]]
    numbers: Numbers


class Trend:
    def __init__(self, latest: Sequence[Step], slopes: Sequence[Slopes]) -> None:
        """`latest` has the steps of one period."""
        self.period = len(latest)
        self._latest = {step.token % self.period: step for step in latest}
        self._slopes = {step.token % self.period: each for step, each in zip(latest, slopes, strict=True)}

    @classmethod
    def find(cls, steps: Sequence[Step], period: int, checks: int) -> Trend | None:
        """The trend of consecutive steps, if the two periods before the last few predict those exactly."""
        if len(steps) < 2 * period + checks:
            return None
        steps = steps[-2 * period - checks :]
        earlier, later = steps[:period], steps[period : 2 * period]
        slopes = [each for each in map(_slopes, earlier, later) if each]
        if len(slopes) < period or any(step.numbers.keys() != later[0].numbers.keys() for step in later):
            return None
        trend = cls(later, slopes)
        for step in steps[2 * period :]:
            if trend.predict(step.token) != step:
                return None
            trend._latest[step.token % period] = step
        return trend

    def follows(self, step: Step) -> bool:
        """Whether it predicts a real step. If so, that is the base for later predictions."""
        predicted = self.predict(step.token)
        if predicted != step and predicted.rounded() != step.rounded():
            return False
        self._latest[step.token % self.period] = step
        return True

    def base(self, token: int) -> tuple[Step, Slopes, int]:
        """The latest real step that is like this token's, its slopes, and how many periods ago it was."""
        step = self._latest[token % self.period]
        return step, self._slopes[token % self.period], (token - step.token) // self.period

    def predict(self, token: int) -> Step:
        step, slopes, times = self.base(token)
        requests = [
            each._replace(sizes=_add(each.sizes, sizes, times))
            for each, sizes in zip(step.requests, slopes.sizes, strict=True)
        ]
        numbers = {key: tuple(_add(each, slopes.numbers[key], times)) for key, each in step.numbers.items()}
        return Step(token, requests, numbers)


def _add(values: Sequence[int], slopes: Sequence[int], times: int) -> list[int]:
    return [value + slope * times for value, slope in zip(values, slopes, strict=True)]


def _slopes(earlier: Step, later: Step) -> Slopes | None:
    if earlier.numbers.keys() != later.numbers.keys():
        return None
    sizes = []
    for before, after in zip(earlier.requests, later.requests, strict=True):
        if before.order != after.order or after.inherited != len(after.kept):
            return None
        sizes.append(_add(after.sizes, before.sizes, -1))
    numbers = {key: tuple(_add(each, earlier.numbers[key], -1)) for key, each in later.numbers.items()}
    # What shrinks cannot do so for ever.
    shrinks = any(min(each, default=0) < 0 for each in (*sizes, *numbers.values()))
    return None if shrinks else Slopes(sizes, numbers)
