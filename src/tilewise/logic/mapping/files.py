"""Reading files however they were saved, and writing them whole or not at all."""

import codecs
import gzip
import os
import stat
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from tilewise import InvalidError, TooLargeError

FileName: TypeAlias = str | os.PathLike[str]
_CHUNK = 1 << 20


def read_bytes(path: FileName, limit: int) -> bytes:
    """The content, unzipped, and as UTF-8 without a byte order mark if it had one."""
    _check_name(path)
    data = bytearray()
    try:
        with open(path, "rb") as raw:
            file = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # noqa: SIM115
            while len(data) <= limit and (chunk := file.read(_CHUNK)):
                data += chunk
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InvalidError(f"cannot read {path}: {_reason(error)}") from error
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
    _check_name(path)
    encoded = (part.encode("utf-8", "surrogateescape") for part in parts)
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device
            with open(path, "wb") as stream:
                stream.writelines(encoded)
        else:
            _replace(Path(os.path.realpath(path)), encoded)
    except BrokenPipeError:
        raise
    except (OSError, ValueError) as error:
        raise InvalidError(f"cannot write {path}: {_reason(error)}") from error


def _replace(target: Path, parts: Iterable[bytes]) -> None:
    partial = target.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            file.writelines(parts)
        if target.exists():
            partial.chmod(stat.S_IMODE(target.stat().st_mode))
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _check_name(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise InvalidError(f"expected the name of a file, not {type(path).__name__}")


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
