"""Paths as users give them, files that are replaced whole or not at all, and interrupts."""

import errno
import os
import platform
import re
import signal
import stat
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from tilewise.errors import FileError, InvalidError

_Result = TypeVar("_Result")

# A draft's name ends in its writer's machine and process, and a number of its own.
_DRAFT = re.compile(r"\..*\.tilewise-([0-9a-f]{8})-([0-9]{1,9})-[0-9a-f]{12}\.tmp", re.DOTALL)
# Seconds without a write after which a draft is abandoned, whoever made it.
_DRAFT_LIFE = 24 * 3600
# A directory is listed again after one write for each so many of its files.
_FILES_PER_WRITE = 256
_writes_until_sweep: dict[Path, int] = {}
_SIGNALS = [
    number
    for name in ("SIGINT", "SIGBREAK", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
    if (number := getattr(signal, name, None))
]


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C, and the handlers of like signals, until the block ends."""
    handlers: dict[int, Any] = {}
    due: list[int] = []
    holding = True

    def hold(number: int, frame: Any) -> None:
        if holding:
            due.append(number)  # the frame would keep its objects alive beyond the block
        else:  # another signal cut short the putting back of the handlers
            handlers[number](number, frame)

    try:
        # Python runs handlers in the main thread alone.
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                handlers[number] = handler
                signal.signal(number, hold)
        yield
    finally:
        try:
            for number, handler in reversed(handlers.items()):
                signal.signal(number, handler)
        finally:
            holding = False
            if due:
                with ExitStack() as calls:  # each is made, even if another raises
                    for number in reversed(due):
                        calls.callback(handlers[number], number, sys._getframe())


def call_uninterrupted(work: Callable[[], _Result]) -> _Result:
    """For all use of h5py, in whose callbacks an interrupt is lost or crashes HDF5.

    The release of its objects runs such callbacks too, so ``work`` must return none of them. If it
    raises, they are dropped from the traceback.
    """
    with uninterrupted():
        try:
            return work()
        except BaseException as error:
            for link in (error, error.__cause__):
                traceback.clear_frames(link.__traceback__ if link else None)
            raise


def as_path(path: Any, what: str = "a file") -> Path:
    try:
        text = os.fsdecode(path)
        os.fsencode(text)
    except TypeError:
        kind = type(path).__name__
        raise InvalidError(f"{what} must be named by a string or a path, not {kind}") from None
    except UnicodeError:
        raise InvalidError(f"{text!r} cannot be a name on this file system") from None
    # A ``Path`` would drop the last slash, and so make a file of what was meant as a directory.
    if not text or "\0" in text or text.endswith(os.sep):
        raise InvalidError(f"{text!r} is not the name of a file")
    return Path(text)


def file_error(action: str, path: Path, error: OSError) -> FileError:
    failure = FileError(f"cannot {action} {path}: {error.strerror or error}")
    failure.errno = error.errno
    return failure


@contextmanager
def reporting(action: str, path: Path) -> Iterator[None]:
    """Turn the system's errors into ours."""
    try:
        yield
    except (FileError, BrokenPipeError):
        raise
    except OSError as error:
        raise file_error(action, path, error) from error


def followed(path: Path) -> Path:
    """The file that a path leads to. Replacing that one lets a link stay a link."""
    return Path(os.path.realpath(path))


def require_writable(path: Path) -> None:
    """Refuse, before any long work, a file that could not be replaced at its end."""
    with reporting("write", path), drafting(followed(path)):
        pass


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """A new, empty file that can take the place of ``path``, and is deleted if it has not."""
    with name_beside(path) as draft:
        _create(draft, path)
        yield draft


@contextmanager
def name_beside(path: Path) -> Iterator[Path]:
    """A hidden name for a file that goes when the block ends, or after a kill at a later call."""
    _sweep(path.parent)
    # The name is cut so that the longest that a file system allows still has room for the rest.
    mark = f"tilewise-{_machine()}-{os.getpid()}-{os.urandom(6).hex()}"
    draft = path.with_name(f".{path.name[:48]}.{mark}.tmp")
    try:
        yield draft
    finally:
        with suppress(OSError):
            draft.unlink()


@cache
def _machine() -> str:
    """Tells apart the places within which a process's number names that process."""
    container = ""
    with suppress(OSError):
        container = os.readlink("/proc/self/ns/pid")
    return f"{zlib.crc32(os.fsencode(platform.node() + container)):08x}"


def _sweep(directory: Path) -> None:
    if wait := _writes_until_sweep.pop(directory, 0):
        _writes_until_sweep[directory] = wait - 1
        return
    with suppress(OSError):
        names = os.listdir(directory)
        if len(names) >= _FILES_PER_WRITE:
            _writes_until_sweep[directory] = len(names) // _FILES_PER_WRITE
        for found in filter(None, map(_DRAFT.fullmatch, names)):
            with suppress(OSError):  # another process may be sweeping too
                draft = directory / found[0]
                is_old = time.time() - draft.lstat().st_mtime > _DRAFT_LIFE
                if is_old or (found[1] == _machine() and not _is_running(int(found[2]))):
                    draft.unlink()


def _is_running(process: int) -> bool:
    import psutil

    try:
        return bool(psutil.Process(process).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:  # another user's process may be hidden
        return bool(psutil.pid_exists(process))


def _create(draft: Path, path: Path) -> None:
    earlier = _status(path)
    if earlier and not stat.S_ISREG(earlier.st_mode):
        kind = "a directory" if stat.S_ISDIR(earlier.st_mode) else "not a regular file"
        raise OSError(errno.EINVAL, f"it is {kind}")
    if earlier and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    try:
        os.close(os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600 if earlier else 0o666))
    except FileNotFoundError as error:
        raise OSError(error.errno, f"there is no directory {path.parent}") from None
    except PermissionError as error:
        raise OSError(error.errno, f"its directory {path.parent} cannot be written") from None


def make_durable(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def commit(draft: Path, path: Path) -> None:
    """Put a draft, whose contents are on disk, in the place of ``path``."""
    if earlier := _status(path):
        _inherit(draft, earlier)
    os.replace(draft, path)
    # The new name lasts only once its directory is on disk too. Not every system lets us ask, and
    # an error now would deny a replacement that has happened.
    with suppress(OSError):
        directory = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream whose contents replace the file if the block ends well."""
    final = followed(path)
    with drafting(final) as draft:
        with draft.open("wb") as file:
            yield file
            make_durable(file)
        commit(draft, final)


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _inherit(draft: Path, earlier: os.stat_result) -> None:
    """The earlier file's group and owner, as far as this user may give them, and its mode."""
    if hasattr(os, "chown"):
        for ids in ((-1, earlier.st_gid), (earlier.st_uid, -1)):
            with suppress(OSError):
                os.chown(draft, *ids)
    if stat.S_IMODE(draft.stat().st_mode) != stat.S_IMODE(earlier.st_mode):
        draft.chmod(stat.S_IMODE(earlier.st_mode))
