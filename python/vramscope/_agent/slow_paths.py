"""Reports where a library has fallen back on plain PyTorch, which needs more memory than a kernel."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from .._protocol import facts, variables
from . import probe, stack
from .files import Owner, owner_of
from .hooks import Call, answered_eagerly_by
from .operators import hide_from_dynamo
from .tracebacks import call_original, hide_own_frames

_MATH = "aten::_scaled_dot_product_attention_math"
#: By their names in `SDPBackend`: the checks of `torch.backends.cuda`.
_BACKENDS = {
    "FLASH_ATTENTION": "can_use_flash_attention",
    "EFFICIENT_ATTENTION": "can_use_efficient_attention",
    "CUDNN_ATTENTION": "can_use_cudnn_attention",
}
#: The names under which pip knows the packages that transformers imports.
_DISTRIBUTIONS = {"fla": "flash-linear-attention"}

#: Whether this run is to show what a fused backend would need.
_TRIES_FUSED = os.environ.get(variables.CURE) == "fused_attention"

_set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
_reported: set[tuple[str, int]] = set()
#: PyTorch removes a library's kernels when the library is collected.
_libraries: list[Any] = []


def watch_attention(_torch: object) -> None:
    """Hook SDPA's math backend. It is made of other operators, so the hook must come before autograd's."""
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    # `inference_mode` leaves autograd's key out.
    for key in ("AutogradCUDA", "BackendSelect"):
        library.impl(_MATH, _on_math_attention, key)
    _libraries.append(library)


@hide_from_dynamo
def _on_math_attention(query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    # `torch.compile` must not trace the operators that it is made of.
    compiler = _set_eval_frame(None)
    try:
        if type(query) is torch.Tensor and query.is_cuda and not torch.compiler.is_compiling():
            if _TRIES_FUSED and (output := _fused(_as_sdpa(query, *args, **kwargs))) is not None:
                return output, query.new_empty(0)
            _report_math(_as_sdpa(query, *args, **kwargs))
        math = torch.ops.aten._scaled_dot_product_attention_math.default
        return call_original(math.decompose, query, *args, **kwargs)
    except BaseException as error:
        hide_own_frames(error)
        raise
    finally:
        _set_eval_frame(compiler)


def _as_sdpa(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    dropout: float = 0,
    causal: bool = False,
    *_: Any,
    **rest: Any,
) -> Any:
    """The call of SDPA that led to the math backend's."""
    is_grouped = rest.get("enable_gqa", False)
    return torch.backends.cuda.SDPAParams(query, key, value, mask, dropout, causal, is_grouped)


def _fused(call: Any) -> torch.Tensor | None:
    """Make a call with all the fused backends, and no other. If none takes it, PyTorch warns of each."""
    # Others may have wrapped the public name, to count its calls.
    attend = torch._C._nn.scaled_dot_product_attention
    arguments = call.query, call.key, call.value, call.attn_mask, call.dropout, call.is_causal
    with _only_fused():
        try:
            return attend(*arguments, enable_gqa=call.enable_gqa)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            return None


def _only_fused() -> AbstractContextManager[Any]:
    attention = torch.nn.attention
    return attention.sdpa_kernel([getattr(attention.SDPBackend, name) for name in _BACKENDS])


def _report_math(call: Any) -> None:
    lines = ((each.f_code.co_filename, each.f_lineno) for each in stack.frames())
    depth, line = next(
        (each for each in enumerate(lines) if owner_of(each[1][0]) is not Owner.TORCH), (0, None)
    )
    if line is None or line in _reported:
        return
    _reported.add(line)
    # The choice of backends is global, so to ask about others could disturb the replicas of `DataParallel`.
    is_main = threading.current_thread() is threading.main_thread()
    usable, reasons = _why_math(call) if is_main else ([], [])
    # A line that calls one of torch's own layers also holds all else that the layer allocates.
    scores = call.query.shape[:-1].numel() * call.key.shape[-2] * max(call.query.element_size(), 4)
    probe.report(
        facts.math_attention(usable=usable, reasons=reasons, scores=scores if depth else None), at=line
    )


def _why_math(call: Any) -> tuple[list[str], list[str]]:
    """The backends that would take the call, or else PyTorch's reasons against each."""
    with warnings.catch_warnings(record=True) as said, _only_fused():
        warnings.simplefilter("always")
        usable = [name for name, check in _BACKENDS.items() if getattr(torch.backends.cuda, check)(call)]
        if not usable:
            _fused(call)
    reasons = (str(each.message).partition(" (Triggered")[0].strip().rstrip(".") for each in said)
    return usable, [each for each in dict.fromkeys(reasons) if not each.endswith("because:")]


def keep_gradients_off(set_enabled: Callable[[bool], None]) -> Callable[[bool], None]:
    """For the run that shows what the program would need under `no_grad`."""
    set_enabled(False)
    return lambda _wanted: set_enabled(False)


def watch_references(call: Call) -> Callable[[Any], Any]:
    """transformers decorates each function that it runs where a package of kernels is missing."""
    decorate, package = call(), call["package"]

    def watch(reference: Any) -> Any:
        code = reference.__code__
        lines = max(line or 0 for *_, line in code.co_lines()) - code.co_firstlineno + 1
        install = _DISTRIBUTIONS.get(package, package.replace("_", "-"))
        fact = facts.reference_kernel(function=reference.__name__, package=install, lines=lines)
        report = functools.cache(lambda: probe.report(fact, at=(code.co_filename, code.co_firstlineno)))

        def run(inner: Call) -> Any:
            if getattr(inner.first, "is_cuda", False):
                report()
            return inner()

        return decorate(answered_eagerly_by(run, reference))

    return watch
