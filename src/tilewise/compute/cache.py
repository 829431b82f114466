"""An on-disk cache of bytes by key. It only saves time, so none of its failures is an error."""

import contextlib
import hashlib
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    """``$TILEWISE_CACHE_DIR``, or else ``tilewise`` in the user's cache directory."""
    if chosen := os.environ.get("TILEWISE_CACHE_DIR"):
        return Path(chosen)
    variable, default = {
        "win32": ("LOCALAPPDATA", "~/AppData/Local"),
        "darwin": ("XDG_CACHE_HOME", "~/Library/Caches"),
    }.get(sys.platform, ("XDG_CACHE_HOME", "~/.cache"))
    return Path(os.environ.get(variable) or os.path.expanduser(default), "tilewise")


def cached(section: str, key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under ``key``; if they are absent or damaged, ``build`` makes them anew.

    The key must hold everything that the bytes depend on. Processes that race both build.
    """
    name = Path(section, hashlib.sha256(key.encode()).hexdigest())
    for directory in _directories():
        with contextlib.suppress(OSError):
            stored = (directory / name).read_bytes()
            data = stored[_CHECKSUM_BYTES:]
            if stored[:_CHECKSUM_BYTES] == _checksum(name, data):
                return data
    data = build()
    with contextlib.suppress(OSError):
        _write_atomically(directory / name, _checksum(name, data) + data)
    return data


def _directories() -> Iterator[Path]:
    """The cache; then, if it lies in a read-only home, a private one among temporary files."""
    yield (usual := cache_directory())
    if os.environ.get("TILEWISE_CACHE_DIR") or not hasattr(os, "getuid"):
        return
    with contextlib.suppress(OSError):
        usual.mkdir(parents=True, exist_ok=True)
        if os.access(usual, os.W_OK):
            return
    try:
        spare = Path(tempfile.gettempdir(), f"tilewise-{os.getuid()}")
        spare.mkdir(mode=0o700, exist_ok=True)
        status = spare.lstat()
    except OSError:
        return
    # Entries are machine code, so nobody else may have been able to put them there.
    if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077:
        yield spare


def _checksum(path: Path, data: bytes) -> bytes:
    # With the name in it, a sound entry in the wrong place is rejected too.
    return hashlib.sha256(path.name.encode() + data).digest()


def _write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
