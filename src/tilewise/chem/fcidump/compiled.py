"""A compiled parser for the plain lines of large files. Whatever else it meets, it declines."""

from fractions import Fraction

import numba
import numpy as np
from numpy.typing import NDArray

from tilewise.chem.hamiltonian import Floats, Indices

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


def parse_plain(text: str) -> tuple[Floats, Indices] | None:
    """The values and the indices [4, line], if every line is ``number p q r s`` or blank."""
    if not text.isascii() or not text.endswith("\n"):
        return None
    most = len(text) // len("1 1 1 1 1\n")
    values, indices = np.empty(most), np.empty((4, most), np.int64)
    count = _parse(np.frombuffer(text.encode("ascii"), np.uint8), _POWERS, values, indices)
    return None if count < 0 else (values[:count], indices[:, :count])


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _halves(x: float) -> tuple[float, float]:
    """Veltkamp's split into parts whose products are exact."""
    scaled = x * 134217729.0
    high = scaled - (scaled - x)
    return high, x - high


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _times(mantissa: int, power: float, power_rest: float) -> float:
    """The product, carried to 106 bits by Dekker's method and rounded once."""
    x = float(mantissa)
    (a, b), (c, d) = _halves(x), _halves(power)
    product = x * power
    error = ((a * c - product) + a * d + b * c) + b * d
    return float(product + (error + (x * power_rest + (mantissa - int(x)) * power)))


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _digits(text: NDArray[np.uint8], at: int, number: int) -> tuple[int, int]:
    """Append digits to ``number``, as far as it holds them."""
    while _ZERO <= text[at] <= _NINE and number < 10 ** (_DIGITS - 1):
        number = 10 * number + (text[at] - _ZERO)
        at += 1
    return at, number


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _after_spaces(text: NDArray[np.uint8], at: int) -> int:
    while text[at] == _SPACE or text[at] == _TAB:
        at += 1
    return at


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _sign(text: NDArray[np.uint8], at: int) -> tuple[int, int]:
    minus = text[at] == _MINUS
    return at + (minus | (text[at] == _PLUS)), 1 - 2 * minus


def _lines(text: NDArray[np.uint8], powers: Floats, values: Floats, indices: Indices) -> int:
    """The number of records, or -1. The final newline stops every loop."""
    at = count = 0
    while at < len(text):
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
        if not _LEAST <= exponent <= _MOST or count == len(values):
            return -1
        row = exponent - _LEAST
        values[count] = sign * _times(mantissa, powers[row, 0], powers[row, 1])
        for field in range(4):
            start = _after_spaces(text, at)
            if start == at:
                return -1
            at, indices[field, count] = _digits(text, start, 0)
            if at == start:
                return -1
        at = _after_spaces(text, at)
        if text[at] != _NEWLINE:
            return -1
        count += 1
    return count


try:
    _parse = numba.njit(cache=True)(_lines)
except RuntimeError:  # no directory for the cache can be written
    _parse = numba.njit(_lines)
