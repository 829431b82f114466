"""Paths as users give them, and files that are replaced whole or not at all."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from tilewise.errors import FileError, InvalidError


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
    with reporting("write", path):
        create_beside(followed(path)).unlink()


def create_beside(path: Path) -> Path:
    """A new, empty file that can later take the place of ``path``."""
    earlier = _status(path)
    if earlier and not stat.S_ISREG(earlier.st_mode):
        kind = "a directory" if stat.S_ISDIR(earlier.st_mode) else "not a regular file"
        raise OSError(errno.EINVAL, f"it is {kind}")
    if earlier and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    # The name is cut so that the longest that a file system allows still has room for the rest.
    draft = path.with_name(f".{path.name[:48]}.{os.urandom(6).hex()}.tmp")
    try:
        os.close(os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600 if earlier else 0o666))
    except FileNotFoundError as error:
        raise OSError(error.errno, f"there is no directory {path.parent}") from None
    except PermissionError as error:
        raise OSError(error.errno, f"its directory {path.parent} cannot be written") from None
    return draft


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
    draft = create_beside(final)
    try:
        with draft.open("wb") as file:
            yield file
            make_durable(file)
        commit(draft, final)
    finally:
        draft.unlink(missing_ok=True)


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
