"""From the bytes of a user's file to its text. Both steps stream, so that pipes work too."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain

from tilewise.errors import InvalidError

_PIECE = 1 << 19
# These only make the refusal clearer than a quotation of their first bytes would.
_OTHER_CONTAINERS = {
    b"BZh": "a bzip2 file",
    b"\xfd7zX": "an xz file",
    b"\x28\xb5\x2f\xfd": "a Zstandard file",
    b"PK\x03\x04": "a zip archive",
    b"\x89HDF": "an HDF5 file",
}


def unpacked(file: io.BufferedReader) -> Iterator[bytes]:
    """The content of a plain or gzipped file, in pieces, of which the first has four bytes."""
    # The first byte of gzip's signature is enough, and a pipe may have delivered no more.
    stream = gzip.GzipFile(fileobj=file) if file.peek(1)[:1] == b"\x1f" else file
    try:
        start = stream.read(4)
        if container := _OTHER_CONTAINERS.get(start) or _OTHER_CONTAINERS.get(start[:3]):
            raise InvalidError(f"this is {container}; only plain and gzipped files are read")
        yield start
        yield from iter(lambda: stream.read1(_PIECE), b"")
    except EOFError:
        raise InvalidError("the gzip stream ends early: the file is truncated") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InvalidError(f"the gzip stream is damaged ({error})") from None


def decoded(pieces: Iterable[bytes]) -> Iterator[str]:
    """UTF-8, UTF-16 or UTF-32 as text, whose lines end with a line feed.

    Bytes that are not UTF-8 become surrogates, from which writing can restore them.
    """
    pieces = iter(pieces)
    start = next(pieces)
    encoding = json.detect_encoding(start)
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), True)
    yield from map(decoder.decode, chain([start], pieces))
    yield decoder.decode(b"", final=True)


def quoted(text: str) -> str:
    """A piece of a file, short and printable enough for a message."""
    text = " ".join(text.split())
    return repr(text if len(text) <= 70 else text[:67] + "...")
