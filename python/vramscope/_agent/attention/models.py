"""Provides flash-attn to a model of transformers that is told to use it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from ..files import Owner, owner_of
from ..hooks import Call
from . import fallbacks, packages, reports


def provide_chosen(call: Call, version: int | None = None) -> Any:
    """Provide the version of flash-attn that this method needs, unless the program has a fallback."""
    wanted = version or call["flash_attn_version"]
    if wanted in packages.NAMES.keys() - packages.provided and packages.is_absent(wanted):
        if fallbacks.would_survive():
            reports.went_without(wanted)
        else:
            packages.require(wanted)
    return call()


def _flag_checks(is_available: Callable[..., bool], version: int) -> Callable[..., bool]:
    """Flag a program that is told no. transformers caches the answer, so the finder does not see who asks."""

    @functools.wraps(is_available)
    def answer(*args: Any, **kwargs: Any) -> bool:
        if is_available(*args, **kwargs):
            return True
        asker = sys._getframe(1)
        is_of_transformers = asker.f_globals.get("__name__", "").startswith("transformers.")
        is_a_choice = asker.f_code.co_name != "<module>" or owner_of(asker.f_code.co_filename) is Owner.USER
        if is_a_choice and not is_of_transformers and packages.is_absent(version):
            reports.went_without(version)
        return False

    vars(answer).update({name: getattr(is_available, name) for name in dir(is_available) if "cache_" in name})
    return answer


provide_2, provide_3 = (functools.partial(provide_chosen, version=each) for each in (2, 3))
flag_checks_for_2, flag_checks_for_3 = (functools.partial(_flag_checks, version=each) for each in (2, 3))


def provide_to_remote_code(call: Call) -> Any:
    """Provide flash-attn to a model whose own code imports it, which transformers would otherwise refuse."""
    imports = call()
    for version, name in packages.NAMES.items():
        if name in imports:
            packages.require(version)
    return imports
