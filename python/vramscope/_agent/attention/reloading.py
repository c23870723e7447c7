"""Brings what transformers has imported so far to the state that it would have with flash-attn installed."""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
from types import ModuleType

from ..values.tracing import source


def update_transformers(package: str, distribution: str) -> None:
    import_utils = sys.modules.get("transformers.utils.import_utils")
    if import_utils is None:
        return
    for name, value in vars(import_utils).items():
        is_stale = "flash_attn" in name or name == "_package_distribution_mapping"
        if is_stale and hasattr(value, "cache_clear"):
            value.cache_clear()
    if hasattr(import_utils, "PACKAGE_DISTRIBUTION_MAPPING"):
        import_utils.PACKAGE_DISTRIBUTION_MAPPING[package] = [distribution]
    for name, module in list(sys.modules.items()):
        is_of_a_model = name.startswith(("transformers.", "transformers_modules.")) and "model" in name
        is_ready = type(module) is ModuleType and not getattr(module.__spec__, "_initializing", False)
        if is_of_a_model and is_ready:
            file = vars(module).get("__file__") or ""
            for statement in _conditional_imports(file):
                # The model may want a part that the stub lacks. With flash-attn, it then fails on that name.
                with contextlib.suppress(ImportError):
                    exec(compile(ast.Module([statement], []), file, "exec"), vars(module))


@functools.cache
def _conditional_imports(file: str) -> list[ast.stmt]:
    """A module's `if is_flash_attn_2_available():` and `try: import flash_attn`."""
    text = "".join(source.lines_of(file))
    if "flash_attn" not in text:
        return []
    blocks = [each for each in ast.parse(text).body if isinstance(each, ast.If | ast.Try)]
    return [
        block
        for block in blocks
        if "flash_attn" in ast.unparse(block.test if isinstance(block, ast.If) else block.body[0])
    ]
