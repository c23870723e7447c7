"""Sends new downloads to the inbox of their cache, from which vramscope keeps them after the run.

The program finds a link to each download in its usual place. That link is thrown away like any other write.
Where the guard refuses writes to a cache, the libraries get a mirror of it, made of links, in scratch.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._protocol import variables
from .._protocol.files import DOWNLOAD_FINISHED, MIRROR_FOLDER
from .hooks import Call
from .scratch import SCRATCH, takes_files, written_whole

_INBOXES: dict[str, str] = json.loads(os.environ[variables.INBOXES])
#: How a user namespace shows the users and groups that it does not know.
_UNKNOWN_ID = 65534
_MIRROR = SCRATCH / "caches"
#: Where else a cache is seen: in that mirror, or in the one that Landlock has of the working directory.
_ROOTS = (Path("/"), _MIRROR, SCRATCH / MIRROR_FOLDER)


def keep_checkpoint(call: Call) -> None:
    _download(Path(call["dst"]).expanduser(), call, lambda path: call(dst=str(path)))


def checkpoint_folder(call: Call) -> str:
    return _writable(os.fspath(call()), "")


def keep_blob(call: Call) -> None:
    def download_to(path: Path) -> None:
        call(destination_path=path, incomplete_path=path.with_name(f"{path.name}.incomplete"))

    target = Path(call["destination_path"])
    # With `local_dir`, the target is a file of the program's own.
    is_blob = target.parent.name == "blobs"
    # Another rank may have fetched it already.
    if is_blob and (call["force_download"] or not target.exists()):
        _download(target, call, download_to)
    else:
        call()


def _download(target: Path, as_asked: Callable[[], None], download_to: Callable[[Path], None]) -> None:
    kept = _in_inbox(target)
    if kept is None:
        as_asked()
        return
    _add(kept, download_to)
    with written_whole(target) as link:
        link.symlink_to(kept)


def use_hub_cache(call: Call) -> Any:
    from huggingface_hub import constants

    if call["local_dir"] is not None:
        return call()
    cache = os.fspath(call["cache_dir"] or constants.HF_HUB_CACHE)
    name = f"{call['repo_type'] or 'model'}s--{call['repo_id']}".replace("/", "--")
    cache = _writable(cache, name)
    try:
        return call(cache_dir=cache)
    finally:
        file = call["filename"] and os.path.join(call["subfolder"] or "", call["filename"])
        _keep_index(Path(cache, name).expanduser(), call["revision"] or "main", file)


def _keep_index(repository: Path, revision: str, file: str | None) -> None:
    """Keep what leads from a revision and a file's name to its blob, or says that there is no such file."""
    kept = _in_inbox(repository)
    if kept is None:
        return
    notes, links = [Path("refs", revision)], []
    if file:
        notes += [path.relative_to(repository) / file for path in repository.glob(".no_exist/*")]
        links += [path.relative_to(repository) / file for path in repository.glob("snapshots/*")]
    for name in notes:
        if os.path.isfile(repository / name):
            _add(kept / name, functools.partial(shutil.copyfile, repository / name))
    for name in links:
        # A mirror's links are absolute, and lead to what the cache has already.
        if os.path.islink(repository / name) and not os.path.isabs(blob := os.readlink(repository / name)):
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                (kept / name).symlink_to(blob)


def _add(kept: Path, write: Callable[[Path], object]) -> None:
    """Write a file in an inbox, and mark it as finished. Several ranks may do so at once."""
    with written_whole(kept) as draft:
        write(draft)
        os.utime(draft, (DOWNLOAD_FINISHED, DOWNLOAD_FINISHED))


def _in_inbox(path: Path) -> Path | None:
    """The place in an inbox that stands for a path, if that is in a cache."""
    path = path.parent.resolve() / path.name
    for cache, inbox in _INBOXES.items():
        for root in _ROOTS:
            if path.is_relative_to(folder := root / cache.lstrip("/")):
                return Path(inbox) / path.relative_to(folder)
    return None


@functools.cache
def _writable(cache: str, part: str) -> str:
    """A cache, or if the guard refuses writes to it then a mirror that has this part of it."""
    real = Path(cache).expanduser().resolve()
    if takes_files(real) and not _has_foreign_files(real, part):
        return cache
    mirror = _MIRROR / real.relative_to("/")
    for folder, _, files in os.walk(real / part, followlinks=True):
        inside = Path(folder).relative_to(real)
        (mirror / inside).mkdir(parents=True, exist_ok=True)
        for file in files:
            _mirror_file(Path(folder, file), mirror / inside / file, copy="refs" in inside.parts[1:2])
    return str(mirror)


def _mirror_file(real: Path, place: Path, copy: bool) -> None:
    """Link to a file, unless another rank has. A ref needs a `copy`, as older clients rewrite it in place."""
    with contextlib.suppress(FileExistsError):
        if copy:
            os.link(shutil.copyfile(real, SCRATCH / uuid.uuid4().hex), place)
        else:
            place.symlink_to(real)


def _has_foreign_files(cache: Path, part: str) -> bool:
    """Whether others own files here, as in a team's cache. An unprivileged overlay cannot write to those."""
    trees = (cache / part, cache / ".locks" / part)
    paths = [cache / ".locks", *trees, *(path for tree in trees for path in tree.rglob("*"))]
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            status = path.lstat()
            if _UNKNOWN_ID in (status.st_uid, status.st_gid):
                return True
    return False
