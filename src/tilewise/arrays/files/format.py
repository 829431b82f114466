"""What the writer and the reader of the file format agree on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tilewise.dtypes import DType, is_bfloat16
from tilewise.errors import FileError as FileError
from tilewise.errors import InvalidError

VERSION = 1
# Each run of this many bytes of a dataset has a checksum.
SPAN = 2**22


def as_path(path: Any) -> Path:
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise InvalidError(f"a file is named by a string or a path, not {path!r}") from None
    if not text or "\0" in text:
        raise InvalidError(f"{text!r} is not the name of a file")
    return Path(text)


@contextmanager
def reporting(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        failure = FileError(f"cannot {action} {path}: {error.strerror or error}")
        failure.errno = error.errno
        raise failure from error


def check_version(version: Any, source: object) -> None:
    if version != VERSION:
        raise FileError(
            f"{source} has format version {version}, but this tilewise reads version {VERSION}; "
            "a newer release may read it"
        )


def stored_type(dtype: DType) -> DType:
    """HDF5 has no bfloat16, so its bits are kept."""
    return np.dtype("<u2") if is_bfloat16(dtype) else dtype.newbyteorder("<")


def span_count(nbytes: int) -> int:
    return -(-nbytes // SPAN)
