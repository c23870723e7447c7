"""Answers for the `kernels` package, which would fetch compiled code from the Hub and run it."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from ..hooks import Call
from . import reports

#: The repositories that are builds of flash-attn, with its version.
_FLASH_ATTN = {
    "kernels-community/flash-attn": 2,
    "kernels-community/flash-attn2": 2,
    "kernels-community/flash-attn3": 3,
    "kernels-community/vllm-flash-attn3": 3,
}


def has_kernel(call: Call) -> Any:
    return call["repo_id"] in _FLASH_ATTN or call()


def get_kernel(call: Call) -> Any:
    repository = call["repo_id"]
    version = _FLASH_ATTN.get(repository)
    if version is None:
        return call()
    from . import stubs

    reports.name_stub(version, repository)
    return stubs.fill(ModuleType(repository), f"flash{version}")


def get_layer(call: Call) -> Any:
    """A layer keeps its own `forward` if its class is given in place of the kernel's."""
    repository = getattr(call["repo"], "_repo_id", None)
    if repository is None:
        # It is in a local folder.
        return call()
    reports.kept_layers(repository)
    return call["module_class"]
