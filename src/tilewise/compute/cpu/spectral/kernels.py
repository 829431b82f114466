"""The two kernels, and their calls on NumPy's arrays."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.cpu.machine import LINE, host_machine
from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.values import BIT, POINTER, Operand, Value
from tilewise.compute.cpu.spectral.rows import (
    BAND,
    REAL,
    Reals,
    Reflections,
    Rows,
    conjugate,
    whole_bands,
)
from tilewise.compute.cpu.spectral.steps import Band, diagonalise_symmetric, diagonalise_upper, most
from tilewise.compute.cpu.workspaces import Workspaces
from tilewise.compute.host import address_of
from tilewise.dtypes import DType

# Nothing is scaled, so the squares of all elements but zeros must be far from the ends of floats.
_SMALLEST, _LARGEST = 1e-100, 1e100
_MOST_ASYMMETRY = 2.0**-28
# Past this many vectors on the shorter side or on the longer, LAPACK's blocked methods win.
_MOST_SHORT, _MOST_LONG = 16, 48


class _Arguments(NamedTuple):
    matrix: Address
    height: Field  # which is at most the width
    width: Field
    row_stride: Field
    column_stride: Field
    values: Address
    short: Address  # vectors, as rows
    long: Address
    scratch: Address  # its first word is set if there is no result


_packed = struct.Struct(f"{len(_Arguments._fields)}q").pack


def suits(a: NDArray[Any]) -> bool:
    """By its type and shape. Extreme elements are found only by the kernels."""
    return _fits(a.shape, a.dtype, host_machine().vector_bytes // 8)


@lru_cache(maxsize=4096)
def _fits(shape: tuple[int, ...], dtype: DType, lanes: int) -> bool:
    short, long = sorted(shape) if len(shape) == 2 else (0, 0)
    return 0 < short <= _MOST_SHORT * lanes and long <= _MOST_LONG * lanes and dtype.char in "dD"


def svd(a: NDArray[Any]) -> tuple[NDArray[Any], ...] | None:
    """The economic ``u, s, vh``; None if the matrix is one for LAPACK."""
    wide = a.T if len(a) > a.shape[1] else a
    if (found := _run(_svd, wide, True)) is None:
        return None
    s, short, long = found
    return (short.T, s, long) if wide is a else (long.T, s, short)


def eigh(a: NDArray[Any]) -> tuple[NDArray[Any], ...] | None:
    """``w, v`` of a square matrix's Hermitian part; None if that is not nearly all of it, or if it
    is one for LAPACK."""
    found = _run(_eigh, a.T, False)
    return found and (found[0], found[1].T)


def _run(build: Any, a: NDArray[Any], has_two_sides: bool) -> tuple[NDArray[Any], ...] | None:
    shape, dtype, lanes = a.shape, a.dtype, host_machine().vector_bytes // 8
    if not _fits(shape, dtype, lanes):
        return None
    values, scratch = np.empty(shape[0]), (pool := _scratches(lanes)).take()
    short = np.empty(shape[:1] * 2, dtype)
    long = np.empty(shape, dtype) if has_two_sides else short
    places = address_of(values), address_of(short), address_of(long), scratch.address
    _loaded(build, dtype.itemsize // 8, lanes)(_packed(address_of(a), *shape, *a.strides, *places))
    has_failed = scratch.words[0]
    pool.give_back(scratch)
    return None if has_failed else (values, short, long)


@cache
def _scratches(lanes: int) -> Workspaces:
    """With room for the largest complex matrix."""
    short, long = _MOST_SHORT * lanes, _MOST_LONG * lanes
    return Workspaces(4 * (short + BAND + 3) * (short + long + 2 * max(lanes, BAND)) + LINE)


@cache
def _loaded(build: Any, parts: int, lanes: int) -> Callable[[bytes], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p)(compiled(build, parts, lanes))


class _Kernel(Function):
    def __init__(self, parts: int, lanes: int) -> None:
        super().__init__(POINTER)
        self.parts, self.lanes = parts, lanes
        self.given = given = self.read(_Arguments, self.args[0])
        self._top = given.scratch + LINE + (-given.scratch.convert("ptrtoint", "i64") & LINE - 1)
        self.matrix = self.rows(whole_bands(given.height), given.width)
        self.spare = self.rows(1, given.width)
        d, e = (self.rows(1, given.height + 1) for _ in range(2))
        e.clear(1)
        self.band = Band(self, Reals(d.start), Reals(e.start + 8), given.height, given.scratch)

    def rows(self, count: Operand, length: Value) -> Rows:
        width = whole_bands(length) + (self.lanes - 1) & -self.lanes
        start, self._top = self._top, self._top + width * count * (8 * self.parts)
        return Rows(self, start, width, self.parts, self.lanes)

    def reflections(self, length: Value, offset: int) -> Reflections:
        own = self.rows(self.given.height, length)
        own.clear(self.given.height)
        return Reflections(own, self.rows(1, self.given.height), offset)

    def copy_in(self) -> Value:
        """Returns whether all elements are in range."""
        given, fits = self.given, self.variable(self.constant(1, BIT))
        self.matrix.clear(whole_bands(given.height))
        with self.loop(0, given.height) as row, self.loop(0, given.width) as column:
            source = given.matrix + row * given.row_stride + column * given.column_stride
            number = tuple((source + 8 * part).load(REAL) for part in range(self.parts))
            self.matrix.set(row, column, number)
            for size in (part.apply("fabs") for part in number):
                fits.set(fits & (size < _LARGEST) & ((size > _SMALLEST) | size.equals(0)))
        given.scratch[0] = 1
        return fits

    def make_hermitian(self) -> Value:
        """Returns whether it was so within the root of the rounding error, with room to spare."""
        gap, largest = (self.variable(self.constant(0, REAL)) for _ in range(2))
        with self.loop(0, self.given.height) as row, self.loop(0, row + 1) as column:
            own, mirror = self.matrix.get(row, column), conjugate(self.matrix.get(column, row))
            mean = tuple((x + y) * 0.5 for x, y in zip(own, mirror, strict=True))
            self.matrix.set(column, row, conjugate(mean))
            self.matrix.set(row, column, mean)
            for x, y in zip(own, mirror, strict=True):
                gap.set(most(gap, (x - y).apply("fabs")))
                largest.set(most(largest, x.apply("fabs")))
        return gap <= largest * _MOST_ASYMMETRY

    def reflection_of_row(self, own: Reflections, k: Value) -> Value:
        """Make the one that clears the end of row k, and return what it leaves of that."""
        with self.loop(k + own.offset, self.given.width) as column:
            own.rows.set(k, column, self.matrix.get(k, column))
        return own.make(k)

    def copy_out(self, sides: Sequence[tuple[Rows, Value, Value]], are_singular: bool) -> None:
        """In order of their values, the rows of each side, given their length and their place."""
        given, d = self.given, self.band.d
        with self.loop(0, given.height) as row:
            value, place = d.get(row), self.variable(0)
            with self.loop(0, given.height) as other:
                x, y = (-z.apply("fabs") if are_singular else z for z in (d.get(other), value))
                place.add(((x < y) | (x.equals(y) & (other < row))).convert("zext", "i64"))
            sign = value.like(1).apply("copysign", value if are_singular else 1)
            Reals(given.values).set(place, value * sign)
            for rows, length, address in sides:
                out = Reals(address + place * length * (8 * self.parts))
                with self.loop(0, length) as column:
                    for n, part in enumerate(rows.get(row, column)):
                        out.set(column * self.parts + n, part * sign)
                sign = sign.like(1)  # one side takes that of a singular value


def _svd(parts: int, lanes: int) -> Function:
    f = _Kernel(parts, lanes)
    height, width, band = f.given.height, f.given.width, f.band
    of_rows, of_columns = f.reflections(width, 0), f.reflections(height, 1)
    short, long = f.rows(whole_bands(height), height), f.matrix
    with f.when(f.copy_in()):
        with f.loop(0, height) as k:
            band.d.set(k, f.reflection_of_row(of_rows, k))
            with f.matrix.bands(k + 1, height) as rows:  # earlier rows are of no more use
                of_rows.reflect_band(k, f.matrix, rows, back=False)
            with f.when(k + 1 < height):
                with f.loop(k + 1, height) as row:
                    of_columns.rows.set(k, row, f.matrix.get(row, k))
                band.e.set(k, of_columns.make(k))
                of_columns.reflect_columns(k, f.matrix, height, f.spare)
        of_rows.accumulate(long, height)
        of_columns.accumulate(short, height)
        diagonalise_upper(band, long, short)  # the transpose of what is left
        f.copy_out([(short, height, f.given.short), (long, width, f.given.long)], are_singular=True)
    return f


def _eigh(parts: int, lanes: int) -> Function:
    """The rows that it gives are the conjugates of the matrix's vectors."""
    f = _Kernel(parts, lanes)
    size, band, own = f.given.height, f.band, f.reflections(f.given.height, 1)
    with f.when(f.copy_in()), f.when(f.make_hermitian()):
        with f.loop(0, size) as k:
            band.d.set(k, f.matrix.get(k, k)[0])
            with f.when(k + 1 < size):
                band.e.set(k, f.reflection_of_row(own, k))
                own.reflect_both_sides(k, f.matrix, size, f.spare)
        own.accumulate(f.matrix, size)
        diagonalise_symmetric(band, f.matrix)
        f.copy_out([(f.matrix, size, f.given.short)], are_singular=False)
    return f
