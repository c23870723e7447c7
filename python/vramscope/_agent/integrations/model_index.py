"""Has transformers read its models' source once as it is imported, and not twice.

It indexes what each file exports, and means to cache that. But it asks for one folder by two names, and has
more folders than its cache holds.
"""

from __future__ import annotations

import functools
import os
from types import ModuleType
from typing import Any


def read_once(import_utils: ModuleType) -> None:
    cached = getattr(import_utils, "create_import_structure_from_path", None)
    if cached is None or not hasattr(cached, "cache_info"):
        return
    of_folder = functools.cache(cached.__wrapped__)

    def of_path(module_path: str | os.PathLike[str]) -> Any:
        return of_folder(os.fspath(module_path).removesuffix("/__init__.py"))

    vars(import_utils)["create_import_structure_from_path"] = of_path
