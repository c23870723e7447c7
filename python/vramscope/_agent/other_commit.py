"""`gate` runs a copy of the project at another commit. This keeps that run from the working tree's code."""

from __future__ import annotations

import importlib.util
import json
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from . import outcome


class _Redirect:
    """An editable install, or `PYTHONPATH`, still leads to the working tree."""

    def __init__(self, tree: Path, copy: Path) -> None:
        self._tree, self._copy = tree, copy

    def in_copy(self, path: str) -> str | None:
        """The copy's own version of a file in the working tree. What git does not track is only linked."""
        real = Path(path).resolve()
        other = self._copy / real.relative_to(self._tree) if real.is_relative_to(self._tree) else real
        return str(other) if other.exists() and other.resolve() != real else None

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        later = [
            each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")
        ]
        spec = next(filter(None, (finder.find_spec(name, *arguments) for finder in later)), None)
        if spec and spec.has_location and (other := self.in_copy(spec.origin or "")):
            return importlib.util.spec_from_file_location(name, other)
        return spec


def install(trees: str) -> None:
    tree, copy = map(Path, json.loads(trees))
    redirect = _Redirect(tree, copy)
    if script := next(
        (word for word in sys.orig_argv if word.endswith((".py", ".ipynb")) and redirect.in_copy(word)), None
    ):
        outcome.give_up(f"{script} is the working tree's file. Give its path from the working directory")
    for record in (each for folder in sys.path for each in Path(folder).glob("*.dist-info/direct_url.json")):
        source = json.loads(record.read_bytes())
        is_ours = f"{source['url']}/".startswith(f"{tree.as_uri()}/")
        if is_ours and not source.get("dir_info", {}).get("editable") and "dir_info" in source:
            outcome.give_up(
                "the project is installed as a copy of the working tree. Install it with `pip install -e`"
            )
    sys.meta_path.insert(0, redirect)
