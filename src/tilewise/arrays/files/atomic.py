"""Replaces a file so that, whenever the process or the machine dies, one whole version is left."""

import errno
import os
import secrets
import stat
from pathlib import Path


def create_beside(path: Path) -> Path:
    """A new, empty file that can later take the place of ``path``."""
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file")
    if path.exists() and not os.access(path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    # The name is cut so that the longest that a file system allows still has room for the rest.
    draft = path.with_name(f".{path.name[:48]}.{secrets.token_hex(6)}.tmp")
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
    os.close(os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666 if mode is None else 0o600))
    return draft


def commit(draft: Path, path: Path) -> None:
    """The draft's contents must be on disk already."""
    if path.exists():
        draft.chmod(stat.S_IMODE(path.stat().st_mode))
    os.replace(draft, path)
    if os.name != "posix":
        return
    # The new name lasts only once its directory is on disk too.
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(directory)
