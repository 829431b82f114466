"""The lines ``value p q r s`` that follow the header, parsed a chunk at a time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from tilewise.chem.fcidump.compiled import parse_plain
from tilewise.chem.fcidump.text import Chunk, LineError
from tilewise.chem.hamiltonian import Floats, Indices
from tilewise.text import quoted

# Programs that work in complex arithmetic leave noise in the imaginary parts of real integrals.
_IMAGINARY_NOISE = 1e-10
# Far above any integral, and far enough below overflow that products of them stay finite.
_LARGEST = 1e12

_REAL = np.dtype([("real", np.float64), ("indices", np.int64, 4)])
_COMPLEX = np.dtype([("real", np.float64), ("imag", np.float64), ("indices", np.int64, 4)])
_PLAIN_SPELLING = str.maketrans("DdQq(),;", "EEEE    ")
_COMMENT = re.compile(r"[!#\x1a].*")  # \x1a ends a DOS text file
_COMPLEX_VALUE = re.compile(r"\s*\(([^()]*)\)(.*)")
# Fortran drops the letter from an exponent of three digits: 0.5-100.
_BARE_EXPONENT = re.compile(r"(?<=[0-9.])(?=[+-][0-9]{3}$)")
_NUMBER = re.compile(
    r"[+-]?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:E[+-]?[0-9]++)?|NAN|INF(?:INITY)?)"
)
_INDEX = re.compile(r"[+-]?[0-9]{1,18}")


@dataclass(frozen=True)
class Records:
    """The integrals of one chunk, in its order."""

    chunk: Chunk
    values: Floats
    indices: Indices  # shape (4, len(values)), as written: orbitals count from 1

    def line(self, row: int) -> tuple[int, str]:
        """The number and text of the line that gave a record."""
        return next(islice(_filled_lines(self.chunk), row, None))

    def refuse(self, faulty: NDArray[np.bool_], cause: str) -> None:
        """Raise for the first faulty record, if there is one."""
        if faulty.any():
            number, text = self.line(int(faulty.argmax()))
            raise LineError(number, f"{quoted(text)} {cause}")


def parse_records(chunk: Chunk, compiled: bool) -> Records:
    """Parse a chunk; every value that comes back is real and finite."""
    plain = parse_plain(chunk.text) if compiled else None
    if plain and not (np.abs(plain[0]) > _LARGEST).any():
        return Records(chunk, *plain)
    table = _parse_whole(chunk.text)
    if table is None:
        rows = [_parse_line(number, text, chunk) for number, text in _filled_lines(chunk)]
        table = np.array(rows, _COMPLEX)
    records = Records(chunk, table["real"].copy(), table["indices"].T.copy())
    records.refuse(~np.isfinite(records.values), "holds a value that is not a finite number")
    records.refuse(np.abs(records.values) > _LARGEST, "holds too large a value for an integral")
    if table.dtype == _COMPLEX:
        real = np.abs(table["imag"]) <= _IMAGINARY_NOISE
        records.refuse(~real, "has an imaginary part; only real integrals are supported")
    return records


def _parse_whole(text: str) -> NDArray[np.void] | None:
    """NumPy's parser, or None where the lines have to be looked at one by one."""
    if any(mark in text for mark in "!#\x1a"):
        text = _COMMENT.sub("", text)
    bracketed = text.count("(") if "(" in text else 0
    if any(mark in text for mark in "Dd(),"):
        text = text.translate(_PLAIN_SPELLING)
    if not text or text.isspace():
        return np.empty(0, _REAL)
    try:
        table = np.loadtxt(
            text.split("\n"), _COMPLEX if bracketed else _REAL, comments=None, ndmin=1
        )
    except ValueError:
        return None
    return table if bracketed in (0, len(table)) else None


def _filled_lines(chunk: Chunk) -> Iterator[tuple[int, str]]:
    for number, text in enumerate(_COMMENT.sub("", chunk.text).split("\n"), chunk.first_line):
        if _fields(text):
            yield number, text


def _fields(text: str) -> list[str]:
    return text.translate(_PLAIN_SPELLING).split()


def _parse_line(number: int, text: str, chunk: Chunk) -> tuple[float, float, list[int]]:
    bracket = _COMPLEX_VALUE.fullmatch(text)
    if bracket:
        parts, indices = _fields(bracket[1]), _fields(bracket[2])
    else:
        first, *indices = _fields(text)
        parts = [first, "0"]
    parts = [_BARE_EXPONENT.sub("E", part.upper().replace("−", "-")) for part in parts]
    if (
        (len(parts), len(indices)) == (2, 4)
        and all(map(_NUMBER.fullmatch, parts))
        and all(map(_INDEX.fullmatch, indices))
    ):
        return float(parts[0]), float(parts[1]), [int(index) for index in indices]

    if len(indices) < 4 and number == chunk.line_at(len(chunk.text)):
        raise LineError(number, f"the file is truncated: it ends in the middle of {quoted(text)}")
    hint = ""
    if re.search(r"[&$]FCI", text, re.IGNORECASE):
        hint = "; a file holds one header and one set of integrals"
    elif re.match(r"\s*+[+-]?[0-9]++,[0-9]\S*+\s", text):
        hint = "; write the decimal comma as a point"
    raise LineError(number, f"expected a value and four orbital indices, not {quoted(text)}{hint}")
