"""`run --no-weights`: fetches only the header of each safetensors file, and leaves the rest of it sparse.

vramscope has pointed the Hub's cache at scratch, so no real run can find these files.
"""

from __future__ import annotations

import os
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

from ...._protocol import variables
from ...checkpoints import unspared
from ...hooks import Call

_SCRATCH = os.environ[variables.NO_WEIGHTS]
#: The limit that safetensors itself sets.
_MAX_HEADER = 100_000_000
#: The statuses that ask for another try, and the seconds to wait before each, unless the server says.
_BUSY, _PAUSES = (429, 500, 502, 503, 504), (1, 2, 4, 8, 16)


def _open(request: urllib.request.Request) -> Any:
    for pause in _PAUSES:
        try:
            return urllib.request.urlopen(request, timeout=60)
        except urllib.error.HTTPError as error:
            if error.code not in _BUSY:
                raise
            asked = error.headers.get("Retry-After", "")
            time.sleep(int(asked) if asked.isdecimal() else pause)
    return urllib.request.urlopen(request, timeout=60)


def _fetch_header(url: str, headers: dict[str, str]) -> bytes:
    request = urllib.request.Request(url, headers={"Range": f"bytes=0-{_MAX_HEADER + 7}"})
    for name, value in headers.items():
        # The token is for the Hub, and not for wherever that sends the request next.
        request.add_unredirected_header(name, value)
    with _open(request) as response:
        prefix: bytes = response.read(8)
        length = int.from_bytes(prefix, "little")
        header: bytes = response.read(min(length, _MAX_HEADER))
    if len(header) != length:
        raise OSError(f"{url} does not begin with a safetensors header")
    return prefix + header


def fetch_only_header(call: Call) -> Any:
    name, size, target = call["filename"], call["expected_size"], Path(call["destination_path"])
    # A dataset's tensors are inputs, whatever their format. With `local_dir`, only the address may show that.
    if "/datasets--" in str(target) or "/datasets/" in call["url_to_download"]:
        return call()
    is_opaque = name.endswith(unspared.OPAQUE) and size > unspared.SMALL
    if not is_opaque and not name.endswith(".safetensors"):
        return call()
    if not target.resolve().is_relative_to(_SCRATCH):
        raise RuntimeError(
            f"--no-weights would leave an empty {name} in {target.parent}. Use the default cache."
        )
    unspared.note_checkpoint()
    if is_opaque:
        return unspared.leave_out(target)
    header = _fetch_header(call["url_to_download"], call["headers"])
    with target.open("wb") as file:
        file.write(header)
        file.truncate(size)
    return None
