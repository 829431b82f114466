"""From a file's bytes, compressed or not and in any Unicode encoding, to runs of whole lines."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from tilewise.errors import InvalidError

# Large enough to hide the cost of a NumPy call, small enough to stay in cache.
_CHUNK = 1 << 19
_LONGEST_LINE = 1 << 16
_GZIP = b"\x1f"  # the first byte alone, since a pipe may have delivered no more
_OTHER_CONTAINERS = {
    b"BZh": "a bzip2 file",
    b"\xfd7zXZ": "an xz file",
    b"\x28\xb5\x2f\xfd": "a Zstandard file",
    b"PK\x03\x04": "a zip archive",
    b"\x89HDF": "an HDF5 file",
}


class LineError(InvalidError):
    """A fault at one line of a file."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


@dataclass(frozen=True)
class Chunk:
    """Whole lines. Only the file's last one can lack its newline."""

    text: str
    first_line: int

    def line_at(self, offset: int) -> int:
        return self.first_line + self.text.count("\n", 0, offset)

    def after(self, offset: int) -> "Chunk":
        return Chunk(self.text[offset:], self.line_at(offset))


def quoted(text: str) -> str:
    """A piece of the file, short and printable enough for a message."""
    text = " ".join(text.split())
    return repr(text if len(text) <= 70 else text[:67] + "...")


def read_chunks(file: io.BufferedReader) -> Iterator[Chunk]:
    """Read ``file`` once from start to end, so that pipes work too."""
    line, pending = 1, ""
    try:
        for piece in _decoded(file):
            pending += piece
            if len(pending) < _CHUNK:
                continue
            end = pending.rfind("\n") + 1
            chunk, pending = Chunk(pending[:end], line), pending[end:]
            if end:
                yield chunk
            line = chunk.line_at(end)
            if len(pending) > _LONGEST_LINE:
                raise LineError(line, f"the line is longer than {_LONGEST_LINE:,} characters")
    except EOFError:
        cause = "the gzip stream ends early: the file is truncated"
        raise LineError(line + pending.count("\n"), cause) from None
    except (gzip.BadGzipFile, zlib.error) as error:
        cause = f"the gzip stream is damaged ({error})"
        raise LineError(line + pending.count("\n"), cause) from None
    yield Chunk(pending, line)


def _decoded(file: io.BufferedReader) -> Iterator[str]:
    stream = gzip.GzipFile(fileobj=file) if file.peek(1)[:1] == _GZIP else file
    data = stream.read(8)
    for magic, container in _OTHER_CONTAINERS.items():
        if data.startswith(magic):
            raise InvalidError(f"this is {container}; only text and gzipped text are read")
    # Bytes that do not decode are harmless in a comment, and refused anywhere else.
    characters = codecs.getincrementaldecoder(_encoding(data))(errors="replace")
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    while data:
        yield decoder.decode(data)
        data = stream.read1(_CHUNK)
    yield decoder.decode(b"", final=True)


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark, UTF-16 shows as a zero byte beside every ASCII character.
    if not any(start[1::2]):
        return "utf-16-le"
    if not any(start[::2]):
        return "utf-16-be"
    return "utf-8-sig"
