"""Compiles no more of Triton's kernels than decides an allocation or an error, and each only once."""

from __future__ import annotations

import base64
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..hooks import Call
from . import cache, folders

#: A pointwise, reduction, scan or foreach kernel that Inductor wrote, in Triton's first intermediate form.
_GENERATED = re.compile(r"tt\.func public @(triton_(?:poi|red|per|spl|for)_\w*)\(")
#: With these a kernel may need scratch memory on the card, or more than the card has to offer.
_DEMANDING = re.compile(r"tt\.dot|tensordesc|tensor_descriptor|tensormap|inline_asm")
#: What the stages that are skipped would have found.
_STUB_METADATA = {
    "shared": 0,
    "tmem_size": 0,
    "tensordesc_meta": [],
    "global_scratch_size": 0,
    "global_scratch_align": 1,
    "profile_scratch_size": 0,
    "profile_scratch_align": 1,
}
_STUB = "// vramscope did not compile this kernel.\n"


def mark_hash(call: Call) -> str:
    """Change the backend's hash, so that a stub is never taken for the kernel, wherever it is copied."""
    return f"{call()}-vramscope"


def stub_generated(call: Call) -> None:
    """Stop compiling Inductor's simple kernels after the first stage. The virtual GPU loads any binary.

    Any other kernel is compiled in full, so that one which the card cannot run still fails.
    """
    call()
    stages = call["stages"]
    for name in ("ttgir", "llir", "ptx", "cubin"):
        stages[name] = functools.partial(_run_stage, name, stages[name])


def _run_stage(name: str, stage: Callable[..., Any], source: Any, metadata: dict[str, Any]) -> Any:
    if source is _STUB:
        return _STUB.encode() if name == "cubin" else _STUB
    if name == "ttgir":
        text = str(source)
        if (generated := _GENERATED.search(text)) and not _DEMANDING.search(text):
            metadata.update(_STUB_METADATA, name=generated[1])
            return _STUB
    return stage(source, metadata)


def keep_kernels(call: Call) -> Any:
    """Replace Triton's cache, even if the program names a folder or a remote one."""
    return _manager()(call["key"])


@functools.cache
def _manager() -> type:
    from triton.runtime.cache import FileCacheManager

    class Manager(FileCacheManager):  # type: ignore[misc]
        """The files of one kernel are a group. Single files, such as an autotuner's timings, are not kept."""

        def __init__(self, key: str) -> None:
            # Inductor looks for a kernel's binary under this name.
            self.key = base64.b32encode(bytes.fromhex(key)).decode().rstrip("=")
            self.folder = folders.of_run(f"triton/{self.key}")
            self.cache_dir, self.lock_path = str(self.folder), str(self.folder / "lock")

        def get_group(self, filename: str) -> Any:
            if group := super().get_group(filename):
                return group
            restored = cache.restore(f"kernel {self.key} {filename}", self.folder)
            return {path.name: str(path) for path in restored} or None

        def put_group(self, filename: str, group: dict[str, str]) -> Any:
            cache.keep(f"kernel {self.key} {filename}", map(Path, group.values()))
            return super().put_group(filename, group)

    return Manager


def keep_launcher(call: Call) -> str:
    """Keep a C module that Triton builds. Its own key for it has the scratch folder's path in it."""
    key = f"module {call['name']} {call['ccflags']} {Path(call['src']).read_bytes()!r}"
    if restored := cache.restore(key, Path(call["srcdir"])):
        return str(restored[0])
    library: str = call()
    cache.keep(key, [Path(library)])
    return library
