"""A compiled parser for the plain lines of large files. Whatever else it meets, it declines."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.chem.hamiltonian import Floats, Indices
from tilewise.compute import HostKernel

_DIGITS = 18  # what an int64 holds
_LEAST, _MOST = -80, 20
# Each power of ten as a sum of two floats, which carries 106 bits.
_POWERS = np.array(
    [
        (float(power), float(power - Fraction(float(power))))
        for power in (Fraction(10) ** exponent for exponent in range(_LEAST, _MOST + 1))
    ]
)
_SPACE, _TAB, _NEWLINE, _PLUS, _MINUS, _POINT, _ZERO, _NINE, _D, _E = b" \t\n+-.09de"
_LOWER_CASE = 32


class _Halves(NamedTuple):
    high: float
    low: float


class _Read(NamedTuple):
    at: int
    value: int


def parse_plain(text: str) -> tuple[Floats, Indices] | None:
    """The values and the indices [4, line], if every line is ``number p q r s`` or blank."""
    if not text.isascii() or not text.endswith("\n"):
        return None
    most = len(text) // len("1 1 1 1 1\n")
    values, indices = np.empty(most), np.empty((4, most), np.int64)
    letters = np.frombuffer(text.encode("ascii"), np.uint8)
    count = _parse(letters, len(letters), _POWERS, values, indices, most)
    return None if count < 0 else (values[:count], indices[:, :count])


def _halves(x: float) -> _Halves:
    """Veltkamp's split into parts whose products are exact."""
    scaled = x * 134217729.0
    high = scaled - (scaled - x)
    return _Halves(high, x - high)


def _times(mantissa: int, power: float, power_rest: float) -> float:
    """The product, carried to 106 bits by Dekker's method and rounded once."""
    x = float(mantissa)
    (a, b), (c, d) = _halves(x), _halves(power)
    product = x * power
    error = ((a * c - product) + a * d + b * c) + b * d
    return float(product + (error + (x * power_rest + (mantissa - int(x)) * power)))


def _digits(text: NDArray[np.uint8], at: int, number: int) -> _Read:
    """Append digits to ``number``, as far as it holds them."""
    while _ZERO <= text[at] <= _NINE and number < 10 ** (_DIGITS - 1):
        number = 10 * number + (text[at] - _ZERO)
        at += 1
    return _Read(at, number)


def _after_spaces(text: NDArray[np.uint8], at: int) -> int:
    while text[at] == _SPACE or text[at] == _TAB:
        at += 1
    return at


def _sign(text: NDArray[np.uint8], at: int) -> _Read:
    minus = text[at] == _MINUS
    return _Read(at + (minus | (text[at] == _PLUS)), 1 - 2 * minus)


@HostKernel
def _parse(
    text: NDArray[np.uint8],
    length: int,
    powers: Floats,
    values: Floats,
    indices: Indices,
    most: int,
) -> int:
    """The number of records, or -1. The final newline stops every loop."""
    at = count = 0
    while at < length:
        at = _after_spaces(text, at)
        if text[at] == _NEWLINE:
            at += 1
            continue
        start, sign = _sign(text, at)
        at, mantissa = _digits(text, start, 0)
        exponent = 0
        if text[at] == _POINT:
            start, point = start + 1, at + 1
            at, mantissa = _digits(text, point, mantissa)
            exponent = point - at
            # Further decimals change the value by less than a tenth of its last bit.
            while _ZERO <= text[at] <= _NINE:
                at += 1
        if at == start:
            return -1
        if _D <= text[at] | _LOWER_CASE <= _E:
            start, direction = _sign(text, at + 1)
            at, written = _digits(text, start, 0)
            if at == start:
                return -1
            exponent += direction * written
        if not _LEAST <= exponent <= _MOST or count == most:
            return -1
        row = 2 * (exponent - _LEAST)
        values[count] = sign * _times(mantissa, powers[row], powers[row + 1])
        for field in range(4):
            start = _after_spaces(text, at)
            if start == at:
                return -1
            at, indices[field * most + count] = _digits(text, start, 0)
            if at == start:
                return -1
        at = _after_spaces(text, at)
        if text[at] != _NEWLINE:
            return -1
        count += 1
    return count
