"""Checks every patch against the libraries that are installed, for `doctor`."""

from __future__ import annotations

import importlib
import importlib.util

from .._agent import adapters, hooks
from .._protocol.worker import Check


def check() -> Check:
    installed = [name for name in adapters.LIBRARIES if importlib.util.find_spec(name)]
    patches = [patch for name in installed for patch in adapters.patches_of(name)]
    misses, unimportable = [], set()
    for patch in patches:
        try:
            misses += _misses(patch)
        # A library may need a package or a driver that is absent. Then no run uses that part of it either.
        except Exception:
            unimportable.add(patch.places[0].partition(":")[0])
    if misses:
        detail = f"{'; '.join(dict.fromkeys(misses))}. Look for a newer vramscope, or an older library."
        return Check("adapters", ok=False, detail=detail)
    left_out = f". These cannot be imported: {', '.join(sorted(unimportable))}" if unimportable else ""
    return Check("adapters", ok=True, detail=f"{len(patches)} patches suit {', '.join(installed)}{left_out}")


def _misses(patch: hooks.Patch) -> list[str]:
    library = importlib.util.find_spec(patch.library)
    if library is None:
        return []
    problems = []
    for place in patch.places:
        nearest = importlib.import_module(hooks.nearest_module(library, place))
        problems.append(patch.problem(place, nearest))
    version = all(problems) and patch.version_that_should_have_it()
    return [f"in {patch.library} {version}, {problems[0]}"] if version else []
