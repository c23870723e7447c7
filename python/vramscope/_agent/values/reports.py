"""Reports where placeholders were read, and what they decided."""

from __future__ import annotations

import functools

from ..._protocol import facts
from .. import probe
from ..files import Owner, owner_of
from .computing.memory import PLAUSIBLE
from .sites import Site
from .tracing.flow import Kind, Use
from .tracing.source import Line


@functools.cache
def flag_read(site: Site, kind: Kind, trust: int, operator: str, is_upper_bound: bool) -> None:
    """Flag a value that is not known: where it was read, and where it decides something.

    `is_upper_bound` says that it counts a mask that was assumed to select everything.
    """
    is_float = kind is Kind.FLOAT
    if is_float or site.is_harmless:
        probe.report(facts.float_read())
    else:
        probe.report(facts.count_read(operator=operator) if kind is Kind.SHAPE else facts.integer_read())

    uses = _most_serious_uses(site)
    for line, use in sorted(uses.items()):
        used = facts.placeholder_used(
            used_as=use.value,
            is_float=is_float,
            is_shape=kind is Kind.SHAPE,
            is_plausible=trust >= PLAUSIBLE,
            is_upper_bound=is_upper_bound,
            is_in_users_code=owner_of(line.file) is Owner.USER,
        )
        probe.report(used, at=line)

    if is_float and site.is_untraceable:
        probe.report(facts.untraceable_float())
    elif is_float and uses and site.line not in uses:
        probe.report(facts.float_used_elsewhere())


def _most_serious_uses(site: Site) -> dict[Line, Use]:
    """The one use to report for each line."""
    by_line = {}
    for use in Use:
        by_line.update({line: use for found, line in site.uses if found is use})
    return by_line
