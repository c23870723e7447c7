"""Traces a waiting loop while it runs, and ends it.

A turn is *idle* if it changes none of the variables that the loop tests. After enough idle turns, the loop's
reads get other values. If none of those ends it, the process is stopped.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Hashable
from types import FrameType
from typing import Any

from ...._protocol import facts
from ... import outcome, probe, stack
from ..computing import memory
from ..sites import Site
from . import progress
from .exits import Loop
from .waits import Wait

#: Tracing slows the program, and most `for` loops are short. They are traced after this many reads.
READS_BEFORE_TRACING_A_FOR = 100
#: The placeholders that one site may give inside a loop that cannot be traced.
MAX_UNTRACED_READS = 10_000

#: The idle turns that a loop may take.
MAX_IDLE_TURNS = 100
#: The same, for a loop that had to be ended the last time that it ran.
MAX_IDLE_TURNS_AGAIN = 2
#: The same, for one that may end by itself, because its items run out or its consumer stops.
MAX_IDLE_TURNS_IF_FINITE = 10_000
#: A turn may be a whole epoch. So `MAX_IDLE_TURNS` gives way to this many, if they took this long in all.
MAX_SLOW_TURNS, SLOW_SECONDS = 4, 20
#: The turns that a waiting loop may take even though they are not idle.
MAX_TURNS = 100_000

#: What a float becomes, to end a loop that waits for an error to fall or for a score to rise.
OTHER_FLOATS = (1e-30, 1e4)
#: The attempts that each of those is used for.
ATTEMPTS_PER_FLOAT = 16

_STOPPED = "a loop keeps waiting for a value that no kernel computed, so it was stopped"
#: A frame is traced only while its thread has a trace function, which Python calls with each new frame.
#: `getattr(frame, "call", None)` declines them all, and has no Python frame for `torch.compile` to compile.
_TRACE_NO_NEW_FRAMES: Any = getattr


def on_read(site: Site, frames: list[FrameType], value: Any) -> Any:
    """Count a read that gave `value`. Returns what it should give instead to end a loop, or None."""
    site.reads += 1
    if site.is_in_untraceable_loop and site.reads > MAX_UNTRACED_READS:
        outcome.give_up(_STOPPED)
    replacement = None
    for wait in site.waits:
        loop = wait.loop
        if loop.terms is None or (loop.is_finite and site.reads < READS_BEFORE_TRACING_A_FOR):
            continue
        # A debugger or a coverage tool keeps its own trace function.
        if sys.gettrace() not in (None, _TRACE_NO_NEW_FRAMES):
            site.is_in_untraceable_loop |= not loop.is_finite
            continue
        terms_by_depth = {**wait.inner_terms, wait.depth: loop.terms}
        summaries = [progress.summarise(frames[depth], terms) for depth, terms in terms_by_depth.items()]
        wanted = _trace(frames[wait.depth])[loop].on_read(wait, (repr(value), *summaries), value)
        # The innermost loop that wants another value gets it.
        if replacement is None:
            replacement = wanted
    return replacement


class _Watch:
    """One run of one loop."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._max_idle_turns = MAX_IDLE_TURNS_AGAIN if loop.was_ended else MAX_IDLE_TURNS
        if loop.yields or loop.is_finite:
            self._max_idle_turns = MAX_IDLE_TURNS_IF_FINITE
        #: The tracer sets this. Only the turns that make a read are counted.
        self.is_new_turn = True
        self._turns = self._idle_turns = 0
        self._idle_since = time.monotonic()
        self._allocated_when_idle = 0
        #: The hash of each state that the loop has been in.
        self._states: set[int] = set()
        self._has_direct_read = False
        self._reads_in_turn = self._most_reads_in_turn = 0
        #: The number of the current attempt to end the loop. None while it is left alone.
        self._attempt: int | None = None

    def on_read(self, wait: Wait, state: Hashable, value: Any) -> Any:
        """Count a read. Returns what it should give in place of `value`, or None to leave it."""
        self._has_direct_read |= wait.is_direct
        if hash(state) not in self._states:
            self._states.add(hash(state))
            self._idle_turns, self._idle_since = 0, time.monotonic()
        if self.is_new_turn:
            self._begin_turn()
        # If a condition makes a read itself, changing that one is enough.
        if wait.is_finiteness_test or (self._has_direct_read and not wait.is_direct):
            return None
        self._reads_in_turn += 1
        self._most_reads_in_turn = max(self._most_reads_in_turn, self._reads_in_turn)
        if self._attempt is None:
            return None
        # A loop may need only some of a turn's reads changed, so each attempt makes another choice: a mask,
        # with a bit set for each read that keeps its value. The mask of all ones would change nothing.
        which_float, choice = divmod(self._attempt, ATTEMPTS_PER_FLOAT)
        mask = choice % (2**self._most_reads_in_turn - 1)
        if mask >> (self._reads_in_turn - 1) & 1:
            return None
        return OTHER_FLOATS[which_float] if isinstance(value, float) else type(value)(not value)

    def _begin_turn(self) -> None:
        self.is_new_turn, self._reads_in_turn = False, 0
        self._turns += 1
        self._loop.turns = self._turns
        self._idle_turns += 1
        if self._attempt is not None:
            # An attempt lasts for as long as it changes something.
            if self._idle_turns > 1:
                self._attempt += 1
        elif self._has_idled_too_long():
            self._start_attempts()
        elif self._idle_turns == 2:
            self._allocated_when_idle = memory.allocated()
        if self._attempt == ATTEMPTS_PER_FLOAT * len(OTHER_FLOATS) or self._turns > MAX_TURNS:
            outcome.give_up(_STOPPED)

    def _has_idled_too_long(self) -> bool:
        is_slow = self._idle_turns > MAX_SLOW_TURNS and time.monotonic() - self._idle_since > SLOW_SECONDS
        return self._idle_turns > self._max_idle_turns or (is_slow and self._max_idle_turns == MAX_IDLE_TURNS)

    def _start_attempts(self) -> None:
        is_growing = memory.allocated() > self._allocated_when_idle
        if is_growing and self._loop.is_finite:
            # Its last item or the card's size will end it, and that gives the true peak.
            self._turns = self._idle_turns = 0
            return
        self._attempt = 0
        probe.report(
            facts.loop_ended(was_growing=is_growing, had_more_items=self._loop.is_finite), at=self._loop.line
        )
        self._loop.was_ended = not is_growing


class _Tracer(dict[Loop, _Watch]):
    """The trace function of one frame. It sees each turn of a waiting loop begin, and the loop end."""

    def __missing__(self, loop: Loop) -> _Watch:
        return self.setdefault(loop, _Watch(loop))

    def __call__(self, frame: FrameType, event: str, _argument: object) -> None:
        for loop, watch in list(self.items()):
            if event == "line" and frame.f_lineno not in loop.lines:
                del self[loop]
            elif event == "return" or (event == "line" and frame.f_lineno in loop.header_lines):
                watch.is_new_turn = True
        if not self:
            frame.f_trace = None
        # A generator returns at each `yield`, and its next read starts the tracing again.
        if (event == "return" or not self) and sys.gettrace() is _TRACE_NO_NEW_FRAMES:
            callers = (each for each in stack.frames(frame) if each is not frame)
            if not any(isinstance(each.f_trace, _Tracer) for each in callers):
                sys.settrace(None)


def _trace(frame: FrameType) -> _Tracer:
    if not isinstance(tracer := frame.f_trace, _Tracer):
        tracer = frame.f_trace = _Tracer()
    if sys.gettrace() is None:
        sys.settrace(_TRACE_NO_NEW_FRAMES)
    return tracer
