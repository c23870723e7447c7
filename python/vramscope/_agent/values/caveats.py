"""Words the caveats about placeholder values, and decides which of them could turn the verdict."""

from __future__ import annotations

import functools

from .. import probe
from ..files import Owner, owner_of
from .computing.memory import PLAUSIBLE
from .sites import Site
from .tracing.flow import Kind, Use
from .tracing.source import Line

_FLOATS = (
    "The program read floats that no kernel computed, such as a loss. They were placeholders, mostly 1.0."
)
_INTEGER = "An integer or a boolean that no kernel computed reached the host. The program got a placeholder."
_COUNT = "Values that no kernel computed decided the size of a tensor, in {}. Placeholders were used."
_UNTRACEABLE = (
    "A float that no kernel computed reached code whose source is not at hand, and may decide anything there."
)
_ORIGIN = "A float that no kernel computed is read here, and decides something on another line."
_LOOP = "A loop waits for a value that no kernel computed, so it was given others, to end it."

#: The lines that were sized for a mask that selects everything, and what to say if memory runs out.
_overestimates: dict[Line, str] = {}


def at_line(line: Line | None, message: str, decisive: bool = False) -> None:
    """Flag a line, or with None the one that is running.

    The probe takes a caveat's line from the stack, so the call is made from code that claims that line.
    """
    tell = functools.partial(probe.caveat, "unknown_value", message, decisive)
    if line is None:
        tell()
    else:
        eval(compile("tell()", line.file, "eval").replace(co_firstlineno=line.number), {"tell": tell})


def _could_matter(use: Use, line: Line, kind: Kind, trust: int) -> bool:
    """Whether a use could turn the verdict.

    Plausible values are tokens, routes and random draws. Libraries size tensors by those all the time.
    """
    is_users_number = owner_of(line.file) is Owner.USER and kind is not Kind.SHAPE
    if use is Use.SIZE:
        return trust < PLAUSIBLE or is_users_number
    return use is Use.BOUND and trust < PLAUSIBLE and is_users_number


@functools.cache
def flag_read(site: Site, kind: Kind, trust: int, operator: str, is_upper_bound: bool) -> None:
    """Flag a value that is not known: where it was read, and where it decides something.

    `is_upper_bound` says that it counts a mask that was assumed to select everything.
    """
    if kind is Kind.FLOAT or site.is_harmless:
        probe.caveat("unknown_float", _FLOATS)
    else:
        probe.caveat("unknown_value", _COUNT.format(operator) if kind is Kind.SHAPE else _INTEGER)

    uses = _most_serious_uses(site)
    for line, use in sorted(uses.items()):
        what = f"A {'float' if kind is Kind.FLOAT else 'number'} that no kernel computed {use.value}"
        if not _could_matter(use, line, kind, trust):
            if kind is Kind.FLOAT:
                at_line(line, f"{what}. The program got a placeholder.")
        elif is_upper_bound:
            at_line(line, f"{what}. It was taken at its largest.")
            _overestimates[line] = f"{what}. It was taken at its largest, so a real run may fit."
        else:
            at_line(line, f"{what}, so a real run may need much more or less.", decisive=True)

    if kind is Kind.FLOAT and site.is_untraceable:
        probe.caveat("unknown_value", _UNTRACEABLE)
    elif kind is Kind.FLOAT and uses and site.line not in uses:
        probe.caveat("unknown_value", _ORIGIN)


def _most_serious_uses(site: Site) -> dict[Line, Use]:
    """The one use to report for each line."""
    by_line = {}
    for use in Use:
        by_line.update({line: use for found, line in site.uses if found is use})
    return by_line


def on_out_of_memory(_oom: object) -> None:
    """Make the overestimates decisive. They could not have turned a verdict of `fits`."""
    while _overestimates:
        at_line(*_overestimates.popitem(), decisive=True)


@functools.cache
def flag_ended_loop(line: Line, is_growing: bool, had_more_items: bool) -> None:
    if is_growing:
        at_line(line, f"{_LOOP} Each turn held more memory, so a real run may need much more.", decisive=True)
    elif had_more_items:
        at_line(line, f"{_LOOP} The rest of its items were not run.", decisive=True)
    else:
        at_line(line, _LOOP)
