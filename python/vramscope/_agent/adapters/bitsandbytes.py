"""Spares a dry run the import of Inductor, which takes twenty times as long as that of bitsandbytes itself.

bitsandbytes passes its kernels for other devices than CUDA to `torch.compile` as it is imported, and PEFT
imports it whenever it is installed.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..hooks import FIGURE, SPEED, Prepare
from ..imports import when_imported


def _compile_on_first_call(_operators: ModuleType) -> None:
    """Put off those calls of `torch.compile`. The package imports `_operators` before it makes them."""
    torch = vars(sys.modules["torch"])
    compile_now = torch["compile"]

    def compile_later(function: Callable[..., Any] | None = None, **options: Any) -> Any:
        if function is None or not getattr(function, "__module__", "").startswith("bitsandbytes."):
            return compile_now(function, **options)
        compiled = functools.cache(lambda: compile_now(function, **options))
        return functools.wraps(function)(lambda *args, **kwargs: compiled()(*args, **kwargs))

    torch["compile"] = compile_later
    when_imported("bitsandbytes.backends.default.ops", lambda _: torch.update(compile=compile_now))


PATCHES = [
    Prepare("bitsandbytes._ops", _compile_on_first_call, SPEED),
    # Unlike those of most extensions, its operators declare what they write.
    Prepare("bitsandbytes.backends.cuda.ops", "operators.hook.add_bitsandbytes", FIGURE, after_cuda=True),
]
