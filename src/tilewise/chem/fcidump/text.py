"""A file's text as runs of whole lines."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

from tilewise.errors import InvalidError
from tilewise.text import decoded, unpacked

# Large enough to hide the cost of a NumPy call, small enough to stay in cache.
_CHUNK = 1 << 19
_LONGEST_LINE = 1 << 16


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


def read_chunks(file: io.BufferedReader) -> Iterator[Chunk]:
    """Read ``file`` once from start to end, so that pipes work too."""
    line, pending = 1, ""
    pieces = decoded(unpacked(file))
    while True:
        try:
            piece = next(pieces, None)
        except InvalidError as error:
            raise LineError(line + pending.count("\n"), str(error)) from None
        pending += piece or ""
        if piece is not None and len(pending) < _CHUNK:
            continue
        end = pending.rfind("\n") + 1
        if len(pending) - end > _LONGEST_LINE:
            cause = f"the line is longer than {_LONGEST_LINE:,} characters"
            raise LineError(line + pending.count("\n"), cause)
        if piece is None:
            yield Chunk(pending, line)
            return
        chunk, pending = Chunk(pending[:end], line), pending[end:]
        if end:
            yield chunk
        line = chunk.line_at(end)
