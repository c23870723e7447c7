"""Says what was replaced. Nothing is recorded before CUDA starts, since the process may still fork."""

from __future__ import annotations

import functools
from collections import defaultdict

from ..._protocol import facts
from .. import probe
from ..imports import when_imported

#: For each version of flash-attn, the kernels of the Hub that its stub stands for. None is the package.
_replaced: dict[int, set[str | None]] = defaultdict(set)


def name_stub(version: int, hub_kernel: str | None = None) -> None:
    _replaced[version].add(hub_kernel)
    stub_ran.cache_clear()


@functools.cache
def stub_ran(version: int) -> None:
    probe.report(*(facts.flash_stub(version=version, hub_kernel=each) for each in _replaced[version]))


def scratch_is_tight(version: int) -> None:
    probe.report(facts.flash_stub_scratch_tight(version=version))


def went_without(version: int) -> None:
    _report_on_cuda(facts.went_without_flash(version=version))


def kept_layers(repository: str) -> None:
    _report_on_cuda(facts.hub_layers_not_fetched(repository=repository))


def _report_on_cuda(fact: facts.Fact) -> None:
    when_imported("torch", lambda torch: torch.cuda._lazy_call(lambda: probe.report(fact)))
