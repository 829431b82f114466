"""Reading files up to a limit, and writing them whole or not at all."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from tilewise import FileError, InvalidError, TooLargeError
from tilewise.disk import as_path, replacing, reporting
from tilewise.errors import printable
from tilewise.text import decoded, unpacked

FileName: TypeAlias = str | os.PathLike[str]


@contextmanager
def reading(path: FileName, limit: int) -> Iterator[bytes]:
    """The content, unzipped. The file is named in whatever fault is then found in it."""
    name, opening = as_path(path), "cannot read "
    try:
        with reporting("read", name), open(name, "rb") as file:
            data = _at_most(limit, unpacked(file))
        opening = ""
        yield data
    except FileError:
        raise
    except InvalidError as error:
        raise FileError(f"{opening}{name}: {error}") from None
    except TooLargeError as error:
        raise TooLargeError(f"{printable(name)}: {error}") from None


def _at_most(limit: int, pieces: Iterable[bytes]) -> bytes:
    data = bytearray()
    for piece in pieces:
        data += piece
        if len(data) > limit:
            raise TooLargeError(f"it holds more than {limit >> 20} MiB, which is the limit")
    return bytes(data)


def as_text(data: bytes) -> str:
    """Every line, the last too, ends with one line feed, and DOS's end mark is gone."""
    return "".join(decoded([data])).removesuffix("\x1a") + "\n"


def write_text(path: FileName, parts: Iterable[str]) -> None:
    name = as_path(path)
    with reporting("write", name), _opened_for_writing(name) as file:
        file.writelines(part.encode("utf-8", "surrogateescape") for part in parts)


def _opened_for_writing(path: Path) -> AbstractContextManager[BinaryIO]:
    """Streams are written to, and files replaced. ``/dev/stdout`` is a stream wherever it leads."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return open(descriptor, "wb", closefd=False)
    return path.open("wb") if is_stream(path) else replacing(path)


def is_stream(path: Path) -> bool:
    """A pipe or a device."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
