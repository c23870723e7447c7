"""Ends the loops that wait for a value that no kernel computes, such as `while loss > tolerance`.

`exits` finds the loops that have no other way out. Those are traced, to count their turns. When turn after
turn changes nothing that the loop looks at, its reads get the other answer; if it still goes on, the process
is stopped.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Hashable
from types import FrameType

from .. import outcome
from . import flags, memory, progress
from .exits import Aspect, Loop
from .stack import Line, Read, Wait

#: The turns that may change nothing: of a loop, of one that was ended before, and of one in a generator.
PATIENCE, PATIENCE_AGAIN, PATIENCE_IF_YIELDING = 100, 2, 5000
#: The turns that a loop gets to end in, while its reads get other answers.
GRACE = 10
#: The turns that such a loop may take even though something changes.
MAX_TURNS = 100_000

_STUCK = "a loop waits for a value that no kernel computed, and would never end"


class _Watch:
    """One run of one loop."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.patience = PATIENCE_AGAIN if loop.was_ended else PATIENCE
        if loop.yields:
            self.patience = PATIENCE_IF_YIELDING
        self.turns = self.idle_turns = self.reads_in_turn = 0
        #: One bit for each read of a turn that keeps its answer. Counting up tries every combination.
        self.kept_answers = 0
        self.is_new_turn = True
        self.is_ending = self.has_direct_read = False
        self.states: set[int] = set()
        self.allocated_before = 0

    def note_read(self, wait: Wait, state: Hashable) -> bool:
        """Returns whether the read should get the other answer."""
        self.has_direct_read |= wait.is_direct
        if self.is_new_turn:
            self.is_new_turn, self.reads_in_turn = False, 0
            self.turns += 1
            self.idle_turns += 1
            if self.idle_turns == self.patience // 2:
                self.allocated_before = memory.allocated()
        if hash(state) not in self.states:
            self.states.add(hash(state))
            self.idle_turns = 0
        if self.idle_turns > self.patience + GRACE or self.turns > MAX_TURNS:
            outcome.give_up(_STUCK)
        if self.idle_turns > self.patience and not self.is_ending:
            self.is_ending = True
            if not self.loop.was_ended:
                is_growing = memory.allocated() > self.allocated_before
                flags.ended_loop(Line(self.loop.source.file, self.loop.node.lineno), is_growing)
                self.loop.was_ended = not is_growing
        if not self.is_ending or wait.is_health_check or wait.is_direct != self.has_direct_read:
            return False
        self.kept_answers = max(self.kept_answers, self.idle_turns - self.patience - 1)
        self.reads_in_turn += 1
        return not self.kept_answers >> (self.reads_in_turn - 1) & 1


class _Tracers(threading.local):
    active = 0


_tracers = _Tracers()


class _Tracer:
    """The trace function of one frame."""

    def __init__(self) -> None:
        self.watches: dict[Loop, _Watch] = {}
        self._is_active = False

    def start(self) -> None:
        if not self._is_active:
            self._is_active = True
            _tracers.active += 1
            # A frame is traced only while its thread is. `getattr(frame, "call", None)` traces no other
            # frame, and is no Python function that `torch.compile` could take up.
            sys.settrace(getattr)

    def _stop(self) -> None:
        if self._is_active:
            self._is_active = False
            _tracers.active -= 1
            if not _tracers.active and sys.gettrace() is getattr:
                sys.settrace(None)

    def __call__(self, frame: FrameType, event: str, _argument: object) -> None:
        for loop, watch in list(self.watches.items()):
            if event == "line" and frame.f_lineno not in loop.lines:
                del self.watches[loop]
            elif event == "return" or (event == "line" and frame.f_lineno in loop.header):
                watch.is_new_turn = True
        # A generator returns at each `yield`, and its next read starts the tracer again.
        if event == "return" or not self.watches:
            self._stop()


def should_end(read: Read, frames: list[FrameType], value: object) -> bool:
    """Count a read that gave `value`. Returns whether it should give another, to end a loop."""
    verdict = False
    for wait in read.waits:
        # A debugger or a coverage tool keeps its own trace function.
        if wait.loop.terms is None or sys.gettrace() not in (None, getattr):
            continue
        frame = frames[wait.depth]
        if not isinstance(tracer := frame.f_trace, _Tracer):
            tracer = frame.f_trace = _Tracer()
        tracer.start()
        if wait.loop not in tracer.watches:
            tracer.watches[wait.loop] = _Watch(wait.loop)
        looked_at = {**wait.inner_terms, wait.depth: wait.loop.terms}
        state = (
            progress.summary(value, Aspect.VALUE),
            *(progress.state(frames[at], terms) for at, terms in looked_at.items()),
        )
        verdict |= tracer.watches[wait.loop].note_read(wait, state)
    return verdict
