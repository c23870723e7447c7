"""Keeps a captured pass on the attention path of an eager one, and checks that it stayed there.

transformers reads tensors back to see whether attention needs a mask. A capture cannot, so it builds
one, and that rules out the fastest kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..._agent import hooks


class Call(NamedTuple):
    """The arguments of `scaled_dot_product_attention` that choose its kernel."""

    shapes: tuple[tuple[int, ...], ...]
    has_mask: bool
    is_causal: bool


class Pass:
    """What attention did in one forward pass."""

    def __init__(self, like: Pass | None) -> None:
        self.calls: list[Call] = []
        #: What transformers found each time that it asked whether a mask is needed.
        self.answers: list[object] = []
        self.earlier_answers = iter(like.answers if like else ())


_watched: Pass | None = None


@contextmanager
def watching(like: Pass | None = None) -> Iterator[Pass]:
    """Record the pass within. It builds no mask where `like` needed none: a graph's inputs never change."""
    global _watched
    for patch in PATCHES:
        patch.install()
    _watched = Pass(like)
    try:
        yield _watched
    finally:
        _watched = None


def _decide(call: hooks.Call) -> object:
    if _watched is None:
        return call()
    earlier = next(_watched.earlier_answers, False)
    needs_no_mask = earlier is True or earlier is None
    _watched.answers.append(earlier if needs_no_mask else call())
    return _watched.answers[-1]


def _recording_calls(attend: Callable[..., Any]) -> Callable[..., Any]:
    def record(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Any:
        if _watched is not None:
            shapes = (query.shape, key.shape, value.shape)
            _watched.calls.append(Call(shapes, attn_mask is not None, bool(is_causal)))
        return attend(query, key, value, attn_mask, dropout_p, is_causal, **options)

    return record


#: Each version of transformers has only some of these.
_DECIDERS = ("_ignore_causal_mask_sdpa", "_ignore_bidirectional_mask_sdpa", "find_packed_sequence_indices")
_PLACES = " | ".join(f"transformers.masking_utils:{name}" for name in _DECIDERS)
PATCHES = [
    # Without it a captured pass has a mask, which `difference` reports.
    hooks.Patch(_PLACES, _decide, hooks.SPEED, since=(4, 53)),
    hooks.Replace("torch.nn.functional:scaled_dot_product_attention", _recording_calls, hooks.FIGURE),
]


def difference(eager: list[Call], captured: list[Call]) -> str | None:
    """How the captured pass differs, to follow "it"."""
    if captured == eager:
        return None
    extra_masks = sum(call.has_mask for call in captured) - sum(call.has_mask for call in eager)
    if extra_masks > 0:
        return "passes a mask where the eager pass needs none"
    if extra_masks < 0:
        return "passes no mask where the eager pass has one"
    return "calls scaled_dot_product_attention with other arguments"
