"""Helps the guard, which closes the network below Python. Nothing here decides what may leave.

It tells the guard which line opens a connection, and has Python's clients trust the guard's certificates.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

from .._protocol import variables
from .._protocol.files import AUTHORITY_FILE, LINES_FOLDER, TRUSTED_FOLDER, UNLIMITED_FOLDER
from . import stack
from .files import Owner, owner_of
from .hooks import precede
from .imports import when_imported

_FOLDER = os.environ.get(variables.NETWORK)
_WRITES = {b"PUT ", b"POST", b"PATC", b"DELE"}


def install() -> None:
    if _FOLDER:
        precede("socket:socket.connect | socket:socket.connect_ex | socket:socket.sendto", _note_socket)
        precede("socket:socket.send | socket:socket.sendall", _note_request)
        precede("ssl:SSLSocket.send | ssl:SSLSocket.write | ssl:SSLObject.write", _note_request)
        precede("socket:socket.sendmsg", _note_message)
        precede(
            "subprocess:Popen.__init__ | os:system", lambda *_, **__: _note_line(f"process-{os.getpid()}")
        )
        when_imported("ssl", _trust_the_guard)


def give_up_allowed_hosts() -> None:
    """Close the hosts of `--allow-host` to this process, and to all that it starts."""
    if _FOLDER:
        _write(UNLIMITED_FOLDER, str(os.getpid()), b"")


def _note_request(_socket: object, data: Any = b"", *_: object, **__: object) -> None:
    """Note the line of a write. A session sends it on the connection that another line opened for a read."""
    if isinstance(data, bytes | bytearray | memoryview) and bytes(data[:4]) in _WRITES:
        _note_line(f"request-{os.getpid()}")


def _note_message(socket: Any, *arguments: Any) -> None:
    if arguments and isinstance(arguments[0], list | tuple):
        _note_request(socket, *arguments[0][:1])
    # The fourth is the address. Without one, the socket is connected already.
    if arguments[3:]:
        _note_socket(socket)


def _note_socket(socket: Any, *_: object) -> None:
    with contextlib.suppress(OSError):
        _note_line(f"socket-{os.fstat(socket.fileno()).st_ino}")


def _note_line(name: str) -> None:
    # An interpreter that was built without ctypes cannot ask whose a file is.
    with contextlib.suppress(OSError, ImportError):
        for frame in _frames():
            if owner_of(frame.f_code.co_filename) is Owner.USER:
                _write(LINES_FOLDER, name, os.fsencode(f"{frame.f_code.co_filename}:{frame.f_lineno}"))
                return


def _frames() -> Iterator[FrameType]:
    """This thread's frames, and then the main thread's, which waits while a library's thread uploads."""
    yield from stack.frames()
    if threading := sys.modules.get("threading"):
        yield from stack.frames(sys._current_frames().get(threading.main_thread().ident))


def _trust_the_guard(ssl: ModuleType) -> None:
    """Add the guard's authority to every context, since a program may ignore the environment's bundle."""
    authority, load = f"{_FOLDER}/{AUTHORITY_FILE}", ssl.SSLContext.load_verify_locations

    def trust(context: Any, cafile: Any = None, capath: Any = None, cadata: Any = None) -> None:
        load(context, authority)
        # The program's own call reports what is wrong with its arguments.
        with contextlib.suppress(OSError, TypeError):
            text = ssl.DER_cert_to_PEM_cert(cadata) if cadata and not isinstance(cadata, str) else cadata
            _share(cafile, capath, text)

    def trust_default(context: Any) -> None:
        trust(context, ssl.get_default_verify_paths().cafile)

    if os.path.exists(authority):
        precede("ssl:SSLContext.load_verify_locations", trust)
        precede("ssl:SSLContext.set_default_verify_paths", trust_default)


@functools.cache
def _share(file: str | None, folder: str | None, text: str | None) -> None:
    """Give the guard the authorities that the program trusts, since it checks the true server for it."""
    import binascii

    bundle = (text or "").encode()
    for path in filter(None, [file, *(os.scandir(folder) if folder else ())]):
        with contextlib.suppress(OSError), open(path, "rb") as certificates:
            bundle += b"\n" + certificates.read()
    # Another process may be writing the same bundle, and the guard reading it.
    draft = _write(TRUSTED_FOLDER, os.urandom(8).hex(), bundle)
    os.replace(draft, f"{_FOLDER}/{TRUSTED_FOLDER}/{binascii.crc32(bundle)}.pem")


def _write(folder: str, name: str, content: bytes) -> str:
    path = f"{_FOLDER}/{folder}/{name}"
    with open(path, "wb") as file:
        file.write(content)
    return path
