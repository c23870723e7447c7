"""Serves `doctor`: checks this interpreter, its packages, and every patch of them."""

from __future__ import annotations

import importlib.util
import sys

from ..._agent import adapters, environment, failures, hooks
from ..._protocol.worker import Check
from .. import patches
from ..channel import Channel
from ..measuring import attention


def serve(channel: Channel) -> int:
    hooks.misses.are_ignored = True
    channel.send(Check("Python", ok=True, detail=f"{sys.version.split()[0]} at {sys.executable}"))
    torch = _check_package("torch")
    channel.send(torch)
    if torch.ok:
        channel.send(_check_virtual_gpu())
    channel.send(_check_package("transformers"))
    channel.send(_check_patches())
    return 0


def _check_package(name: str) -> Check:
    try:
        return Check(name, ok=True, detail=str(importlib.import_module(name).__version__))
    except Exception as error:
        if failures.is_internal(error):
            raise
        return Check(name, ok=False, detail=environment.import_problem(name, error))


def _check_virtual_gpu() -> Check:
    import torch

    name = "virtual GPU"
    try:
        layer = torch.nn.Linear(8, 8, device="cuda")
        layer(torch.ones(2, 8, device="cuda")).sum().backward()
        total = torch.arange(5, device="cuda").sum().item()
    except Exception as error:
        return Check(name, ok=False, detail=f"{type(error).__name__}: {error}")
    if total != 10:
        return Check(
            name, ok=False, detail=f"0 + 1 + 2 + 3 + 4 came out as {total}. This torch is not supported."
        )
    return Check(name, ok=True, detail="ran a forward and a backward pass")


def _check_patches() -> Check:
    installed = [name for name in adapters.LIBRARIES if not environment.missing(name)]
    rows = [patch for name in installed for patch in adapters.patches_of(name)]
    rows += [patch for patch in (*patches.PATCHES, *attention.PATCHES) if patch.library in installed]
    misses, unimportable = [], set()
    for patch in rows:
        try:
            misses += _misses(patch)
        # A library may need a package or a driver that is absent. Then no run uses that part of it either.
        except Exception:
            unimportable.add(patch.places[0].partition(":")[0])
    if misses:
        detail = f"{'; '.join(dict.fromkeys(misses))}. Look for a newer vramscope, or an older library."
        return Check("adapters", ok=False, detail=detail)
    left_out = f". These cannot be imported: {', '.join(sorted(unimportable))}" if unimportable else ""
    return Check("adapters", ok=True, detail=f"{len(rows)} patches suit {', '.join(installed)}{left_out}")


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
