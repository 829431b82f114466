"""Reading files however they were saved, and writing them whole or not at all."""

import codecs
import gzip
import os
import zlib
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from tilewise import FileError, TooLargeError
from tilewise.disk import as_path, replacing, reporting

FileName: TypeAlias = str | os.PathLike[str]
_CHUNK = 1 << 20


def read_bytes(path: FileName, limit: int) -> bytes:
    """The content, unzipped, and as UTF-8 without a byte order mark if it had one."""
    name, data = as_path(path), bytearray()
    with reporting("read", name), open(name, "rb") as raw:
        # One byte tells, and a pipe may have delivered no more.
        file = gzip.open(raw) if raw.peek(1)[:1] == b"\x1f" else raw  # noqa: SIM115
        try:
            while len(data) <= limit and (chunk := file.read(_CHUNK)):
                data += chunk
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise FileError(f"cannot read {name}: its gzip stream is damaged ({error})") from None
    if len(data) > limit:
        raise TooLargeError(f"{path} holds more than {limit >> 20} MiB, which is the limit")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace").encode()
    return bytes(data).removeprefix(codecs.BOM_UTF8)


def with_unix_lines(data: bytes) -> bytes:
    """Every line, the last too, then ends with one line feed."""
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").removesuffix(b"\x1a") + b"\n"


def decoded(data: bytes) -> str:
    """Names in any encoding survive: writing restores their bytes."""
    return data.decode("utf-8", "surrogateescape")


def quoted(text: str) -> str:
    return repr(text if len(text) <= 40 else f"{text[:40]}...")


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
