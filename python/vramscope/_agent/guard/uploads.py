"""Keeps a dry run from changing anything on the Hugging Face Hub. No file guard could."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import probe

#: How the names of the methods that change something begin.
_CHANGING = (
    *("create_", "upload_", "preupload_", "delete_", "permanently_", "update_", "move_", "merge_"),
    *("super_squash_", "duplicate_", "batch_bucket", "sync_bucket", "copy_files"),
)


@functools.cache
def _note_at_exit() -> None:
    atexit.register(probe.caveat, "environment", "The program's uploads to the Hub were skipped.")


def _skipped(hf_api: ModuleType, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def skip(api: Any, *args: Any, **kwargs: Any) -> Any:
        _note_at_exit()
        name = str(kwargs.get("repo_id") or (args[0] if args else ""))
        url = f"{api.endpoint}/{name if name.count('/') == 1 else 'dry-run/dry-run'}"
        if method.__name__ == "create_repo":
            return hf_api.RepoUrl(url, endpoint=api.endpoint)
        # Callers show the result, or wait for it.
        if kwargs.get("run_as_future"):
            return api.run_as_future(str, url)
        return url

    return skip


def switch_off(hf_api: ModuleType) -> None:
    for name, method in list(vars(hf_api.HfApi).items()):
        if name.startswith(_CHANGING) and callable(method):
            setattr(hf_api.HfApi, name, _skipped(hf_api, method))
            # The module has bound each method to a shared instance already.
            if hasattr(hf_api, name):
                setattr(hf_api, name, getattr(hf_api.api, name))
