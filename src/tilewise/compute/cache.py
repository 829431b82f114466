"""An on-disk cache of bytes by key. It only saves time, so none of its failures is an error."""

import contextlib
import hashlib
import os
import re
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

from tilewise.disk import name_beside

SECTION_BYTES = 512 << 20
_NEW_FILE = os.O_CREAT | os.O_EXCL | os.O_WRONLY | getattr(os, "O_BINARY", 0)
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# An entry, or a part of one. Nothing else in a directory is ours to delete.
_OUR_FILE = re.compile(r"[0-9a-f]{64}(\.\w+\.partial)?")


def cached(section: str, key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under ``key``; if they are absent or damaged, ``build`` makes them anew.

    The key must hold everything that the bytes depend on. Processes that race both build.
    """
    name = hashlib.sha256(key.encode()).hexdigest()
    for directory in _directories(create=False):
        with contextlib.suppress(OSError):
            stored = (directory / section / name).read_bytes()
            data = stored[_CHECKSUM_BYTES:]
            if stored[:_CHECKSUM_BYTES] == _checksum(name, data):
                return data
    data = build()
    for directory in _directories(create=True):
        with contextlib.suppress(OSError):
            _write_atomically(directory / section / name, _checksum(name, data) + data)
            if name.startswith("00"):  # one write in 256, with no count to share among processes
                _trim(directory / section)
            break
    return data


def house_cupy_cache() -> None:
    """Call before importing CuPy, which fails if it cannot write a cache in the home directory."""
    if "CUPY_CACHE_DIR" in os.environ or "cupy" in sys.modules or not find_spec("cupy"):
        return
    if _writable(Path(os.path.expanduser("~/.cupy/kernel_cache"))):
        return
    for directory in _directories(create=True):
        if _writable(place := directory.absolute() / "cupy"):
            os.environ["CUPY_CACHE_DIR"] = str(place)
            return


def _directories(*, create: bool) -> Iterator[Path]:
    """The chosen cache; or else the user's, and then a private one among the temporary files."""
    if chosen := os.environ.get("TILEWISE_CACHE_DIR"):
        yield Path(os.path.expanduser(chosen))
        return
    variable, default = {
        "win32": ("LOCALAPPDATA", "~/AppData/Local"),
        "darwin": ("XDG_CACHE_HOME", "~/Library/Caches"),
    }.get(sys.platform, ("XDG_CACHE_HOME", "~/.cache"))
    # "~" stays as it is for a user with no home, and must not become a folder where they work.
    for base in (os.environ.get(variable, ""), os.path.expanduser(default)):
        if os.path.isabs(base):
            yield Path(base, "tilewise")
            break
    if spare := _private_temporary(create):
        yield spare


def _private_temporary(create: bool) -> Path | None:
    if not hasattr(os, "getuid"):
        return None
    try:
        spare = Path(tempfile.gettempdir(), f"tilewise-{os.getuid()}")
        if create:
            spare.mkdir(mode=0o700, exist_ok=True)
        status = spare.lstat()
    except OSError:
        return None
    # Entries are machine code, so nobody else may have been able to put them there.
    ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
    return spare if ours and not status.st_mode & 0o077 else None


def _writable(directory: Path) -> bool:
    if not directory.is_absolute():
        return False
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        return os.access(directory, os.W_OK)
    return False


def _checksum(name: str, data: bytes) -> bytes:
    # With the name in it, a sound entry in the wrong place is rejected too.
    return hashlib.sha256(name.encode() + data).digest()


def _write_atomically(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError):
        path.rmdir()  # a rename replaces anything else that is in the way
    with name_beside(path) as draft:
        with open(os.open(draft, _NEW_FILE, 0o600), "wb") as file:
            file.write(data)
        os.replace(draft, path)


def _trim(section: Path) -> None:
    """Delete the files that were read or written longest ago, until the rest fit."""
    files = []
    for path in section.iterdir():
        if _OUR_FILE.fullmatch(path.name):
            with contextlib.suppress(OSError):  # another process may be trimming too
                status = path.stat()
                files.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    room = SECTION_BYTES
    for _, size, path in sorted(files, reverse=True):
        if (room := room - size) < 0:
            with contextlib.suppress(OSError):
                path.unlink()
