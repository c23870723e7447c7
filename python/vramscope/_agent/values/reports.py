"""Reports where placeholders were read, and what they decided."""

from __future__ import annotations

import functools
import gc
import itertools
import re

from ..._protocol import facts
from .. import probe
from ..files import Owner, owner_of
from .computing.memory import GUESSED, PLAUSIBLE, UNKNOWN
from .sites import Site
from .tracing.flow import Kind, Use
from .tracing.source import Line

_STOPPER = re.compile("EarlyStop|StopTraining")
_floats_read = itertools.count(1)


@functools.cache
def flag_read(
    site: Site, kind: Kind, trust: int, operator: str, is_zero: bool, is_single: bool, may_be_single: bool
) -> None:
    """Flag a value that is not known: where it was read, and where it decides something."""
    is_float = kind is Kind.FLOAT
    is_guess = trust == GUESSED or (trust == UNKNOWN and kind is Kind.SHAPE)
    if kind is Kind.SHAPE and site.line is None and not is_guess:
        # Autograd's thread counts a mask again, which the forward pass has flagged at its line.
        return
    if is_float or site.is_harmless:
        probe.report(facts.float_read())
    elif kind is Kind.SHAPE:
        probe.report(facts.count_read(operator=operator, is_guess=is_guess, is_zero=is_zero), at=site.line)
    else:
        probe.report(facts.integer_read(is_guess=is_guess, may_be_single=may_be_single), at=site.line)

    uses = _most_serious_uses(site)
    named = {line for line in uses if owner_of(line.file) is Owner.USER}
    if is_float and site.is_untraceable:
        probe.report(facts.untraceable_float())
    elif is_float and named and site.line not in named:
        probe.report(facts.float_used_elsewhere(), at=site.line)
    elif is_float and uses and not named and is_single and trust < PLAUSIBLE:
        # A library steers by a loss or a score. A whole tensor is one that it saves or converts.
        probe.report(facts.float_may_decide(), at=site.line)

    for line, use in sorted(uses.items()):
        # Much of a library never runs, so only the read is named, and only for a size that it alone sets.
        if line in named or (use is Use.SIZE and kind is not Kind.SHAPE and trust < PLAUSIBLE):
            used = facts.placeholder_used(
                used_as=use.value,
                is_float=is_float or use in (Use.BRANCH, Use.INTEGER),
                is_shape=kind is Kind.SHAPE,
                is_plausible=trust >= PLAUSIBLE,
                is_bounded=is_guess and not is_float and (kind is Kind.SHAPE or not is_zero),
            )
            probe.report(used, at=line if line in named else site.line)


def flag_early_stopping(site: Site) -> None:
    """A library's callback gets the loss by ways that `tracing` cannot follow, so it is known by its name."""
    read = next(_floats_read)
    # To look at every object takes a tenth of a second, so it is done less and less often.
    if read.bit_count() == 1:
        classes = set(map(type, gc.get_objects()))
        if any(_STOPPER.search(each.__name__) for each in classes):
            probe.report(facts.early_stopping(), at=site.line)


def _most_serious_uses(site: Site) -> dict[Line, Use]:
    """The one use to report for each line."""
    by_line = {}
    for use in Use:
        by_line.update({line: use for found, line in site.uses if found is use})
    return by_line
