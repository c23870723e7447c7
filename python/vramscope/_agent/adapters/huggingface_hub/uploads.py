"""Skips the calls that would change something on the Hugging Face Hub, so that the program goes on.

The guard refuses any that is missed.
"""

from __future__ import annotations

import functools
import re
import sys
from types import FunctionType, ModuleType
from typing import Any

from ...._protocol import facts
from ... import probe
from ...hooks import Call, answered_by

#: The methods of `HfApi` that change nothing on the Hub. Any other is skipped, also one that is added later.
_READING_METHODS = re.compile(
    r"(get|list|search|fetch|inspect|read|parse|download)_(?!or_).*|.*_(info|exists|download)"
    r"|whoami|auth_check|resolve_revision|verify_repo_checksums|run_as_future"
)
_WRITING_VERBS = re.compile(r"(update|set|edit|add|create|delete)_")
#: The requests that read though they are POSTs, and the one that refreshes a login.
_READING_POSTS = re.compile(r"/api/.*/paths-info(/.*)?|/api/validate-yaml|/oauth/token")


class _Skipped(str):
    """The result of a call that was skipped: a URL, which also stands for any field or method of a result."""

    def __getattr__(self, name: str) -> _Skipped:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> _Skipped:
        return self


def allow_reading_methods(client: type) -> None:
    hf_api = sys.modules[client.__module__]
    for name, method in list(vars(client).items()):
        reads = _READING_METHODS.fullmatch(name) and not _WRITING_VERBS.match(name)
        if not reads and not name.startswith("_") and isinstance(method, FunctionType):
            setattr(client, name, answered_by(functools.partial(_skip, hf_api, name), method))
            # The module has bound each method to a shared instance already.
            if hasattr(hf_api, name):
                setattr(hf_api, name, getattr(hf_api.api, name))


def _skip(hf_api: ModuleType, method: str, call: Call) -> Any:
    if method == "sync_bucket" and call["dest"] and not str(call["dest"]).startswith("hf://"):
        return call()
    probe.report(facts.hub_call_skipped(method=method))
    api, name = call["self"], str(call["repo_id"])
    url = f"{api.endpoint}/{name if name.count('/') == 1 else 'dry-run/dry-run'}"
    if method == "create_repo":
        return hf_api.RepoUrl(url, endpoint=api.endpoint)
    return api.run_as_future(_Skipped, url) if call["run_as_future"] else _Skipped(url)


def check_request(call: Call) -> Any:
    """Stop what gets past the methods: a private one, or a request made with the Hub's session."""
    from huggingface_hub import constants

    method, url = call["request"].method, str(call["request"].url).partition("?")[0]
    path = url.removeprefix(constants.ENDPOINT)
    is_for_hub = path.startswith("/")
    if is_for_hub and method not in ("GET", "HEAD", "OPTIONS") and not _READING_POSTS.fullmatch(path):
        message = f"{method} {path} was stopped: a dry run changes nothing on the Hub."
        probe.report(facts.hub_request_stopped(method=method, path=path))
        raise PermissionError(message)
    return call()
