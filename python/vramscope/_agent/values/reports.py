"""Reports where placeholders were read, and what they decided."""

from __future__ import annotations

import functools
from typing import Any

from ..._protocol import facts
from .. import probe
from ..files import Owner, owner_of
from ..hooks import Call
from .computing.memory import GUESSED, PLAUSIBLE, UNKNOWN
from .sites import Site
from .tracing.flow import Kind, Use
from .tracing.source import Line


@functools.cache
def flag_read(site: Site, kind: Kind, trust: int, operator: str, is_zero: bool) -> None:
    """Flag a value that is not known: where it was read, and where it decides something."""
    is_float = kind is Kind.FLOAT
    is_guess = trust == GUESSED or (trust == UNKNOWN and kind is Kind.SHAPE)
    if is_float or site.is_harmless:
        probe.report(facts.float_read())
    elif kind is Kind.SHAPE:
        probe.report(facts.count_read(operator=operator, is_guess=is_guess, is_zero=is_zero), at=site.line)
    else:
        probe.report(facts.integer_read(is_guess=is_guess), at=site.line)

    uses = _most_serious_uses(site)
    for line, use in sorted(uses.items()):
        is_in_users_code = owner_of(line.file) is Owner.USER
        used = facts.placeholder_used(
            used_as=use.value,
            is_float=is_float or use in (Use.BRANCH, Use.INTEGER),
            is_shape=kind is Kind.SHAPE,
            is_plausible=trust >= PLAUSIBLE,
            is_bounded=is_guess and not is_float and (kind is Kind.SHAPE or not is_zero),
            is_in_users_code=is_in_users_code,
        )
        # Much of a library's code never runs, and only the read is sure to have.
        probe.report(used, at=line if is_in_users_code else site.line)

    if is_float and site.is_untraceable:
        probe.report(facts.untraceable_float())
    elif is_float and site.line not in uses and any(owner_of(line.file) is Owner.USER for line in uses):
        probe.report(facts.float_used_elsewhere())


def flag_comparison(call: Call) -> Any:
    """For a library's function that tests a loss, which reaches it by a way that `tracing` cannot follow."""
    code = call.function.__code__
    probe.report(facts.float_compared(), at=(code.co_filename, code.co_firstlineno))
    return call()


def _most_serious_uses(site: Site) -> dict[Line, Use]:
    """The one use to report for each line."""
    by_line = {}
    for use in Use:
        by_line.update({line: use for found, line in site.uses if found is use})
    return by_line
