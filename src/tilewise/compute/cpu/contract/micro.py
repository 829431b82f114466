"""The micro-kernel: a tile of C held in registers, updated by one outer product for each k.

Rows come from A, a scalar at a time, and columns from B, a vector at a time. A complex row is two
real ones, whose sums are combined only when the tile is stored.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tilewise.compute.cpu.elementwise.formula import combine
from tilewise.compute.cpu.machine import Machine
from tilewise.compute.cpu.native.function import Function
from tilewise.compute.cpu.native.numbers import (
    cast,
    decode,
    encode,
    parts_of,
    scalar_of,
    stored_type,
)
from tilewise.compute.cpu.native.values import Operand, Type, Value
from tilewise.compute.cpu.native.vectors import end_lanes, load_masked, store_masked
from tilewise.dtypes import DType, arithmetic_type

UNROLL = 4  # terms in each turn of the innermost loop
DEEP = 96  # terms that take about as long as a fetch from memory
Stores: TypeAlias = Literal["vectors", "streamed", "scattered"]


class Shape(NamedTuple):
    """The largest tile: ``rows`` by ``vectors`` of ``lanes`` elements of the type ``dtype``."""

    dtype: DType
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def depth(self) -> int:
        """The most terms between two stores, such that a strip of A stays in the first cache."""
        return {4: 384, 8: 256, 16: 192}[self.dtype.itemsize]

    def __str__(self) -> str:
        return f"{self.rows}×{self.columns} tiles"


def register_type(dtype: DType) -> DType:
    """Integers wrap round alike whatever their sign, and narrow ones and booleans are widened."""
    if dtype.kind in "biu":
        return np.dtype(np.int64 if dtype.itemsize == 8 else np.int32)
    return arithmetic_type(dtype)


def shape_for(machine: Machine, dtype: DType) -> Shape:
    dtype = register_type(dtype)
    rows = machine.registers // 4 // parts_of(dtype)
    return Shape(dtype, rows, 3, machine.vector_bytes // dtype.itemsize)


def to_registers(stored: Value, dtype: DType) -> Value:
    target = register_type(dtype)
    return stored if dtype == target else cast(decode(stored, dtype), dtype, target)[0]


def each_size(f: Function, shape: Shape, rows: Value, vectors: Value) -> Iterator[tuple[int, int]]:
    """Branch to the least tile that holds ``rows`` and has exactly ``vectors``."""

    def widths(most: int) -> Iterator[int]:
        if most == 1:
            yield 1
            return
        for matches in f.either(vectors.equals(most)):
            yield from (most,) if matches else widths(most - 1)

    for tall in f.either(rows > shape.rows // 2):
        for width in widths(shape.vectors):
            yield shape.rows if tall else shape.rows // 2, width


class Target(NamedTuple):
    """How sums become elements of C."""

    dtype: DType
    alpha: Value  # its address
    signs: tuple[Value, Value]  # -1 where A and B are conjugated, otherwise 1
    adds: Value  # whether to add to what C holds


class Tile:
    def __init__(self, f: Function, shape: Shape, rows: int, vectors: int) -> None:
        self.f, self.shape, self.rows, self.vectors = f, shape, rows, vectors
        self.parts = parts_of(shape.dtype)
        zero = f.constant(0, stored_type(shape.dtype, shape.lanes))
        self.sums = [[f.variable(zero) for _ in range(vectors)] for _ in range(rows * self.parts)]

    def update(self, dtype: DType, rows: Sequence[Value], columns: Sequence[Value]) -> None:
        """Add the outer product of the elements and the vectors at these addresses."""
        lanes, size = self.shape.lanes, dtype.itemsize
        vectors = [
            to_registers(column.load(stored_type(dtype, lanes)), dtype) for column in columns
        ]
        for n, sums in enumerate(self.sums):
            row, part = divmod(n, self.parts)
            factor = (rows[row] + part * size // 2).load(Type(scalar_of(dtype), 1))
            factor = to_registers(factor, dtype).shuffle([0] * lanes * self.parts)
            for total, vector in zip(sums, vectors, strict=True):
                total.set(_multiply_add(factor, vector, total))

    def store(
        self, target: Target, rows: Sequence[Value], columns: Sequence[tuple[Operand, Operand]]
    ) -> None:
        """Store at ``rows[i] + offset`` the first ``count`` lanes, for each ``(offset, count)``.

        A negative count stands for the last lanes, of a vector that overlaps the one before.
        Rows beyond the edge repeat the last true one's address; it is written after them.
        """
        for vector, (offset, count) in enumerate(columns):
            addresses = [row + offset for row in rows]
            values = self._scaled(target, vector)
            if not isinstance(count, Value):
                self._store_vectors(target, addresses, values, None)
                continue
            # Writing an element twice is harmless and quicker than a mask; adding twice is not.
            repeats = (count < 0) & target.adds.equals(0)
            for whole in self.f.either(repeats | (count >= self.shape.lanes)):
                mask = None if whole else end_lanes(count * self.parts, values[0].type.lanes)
                self._store_vectors(target, addresses, values, mask)

    def stream(self, target: Target, rows: Sequence[Value], offsets: Sequence[Operand]) -> None:
        """Overwrite whole aligned vectors, past the caches, in the order that fills their lines."""
        columns = [self._scaled(target, vector) for vector in range(self.vectors)]
        for row, values in zip(rows, zip(*columns, strict=True), strict=True):
            for offset, value in zip(offsets, values, strict=True):
                (row + offset).stream(value)

    def _store_vectors(
        self, target: Target, addresses: list[Value], values: list[Value], mask: Value | None
    ) -> None:
        results = [self.f.variable(value) for value in values]
        with self.f.when(target.adds):
            for result, address in zip(results, addresses, strict=True):
                type = result.type
                old = address.load(type) if mask is None else load_masked(address, type, mask)
                result.set(_add(old, result, target.dtype))
        for result, address in zip(results[::-1], addresses[::-1], strict=True):
            if mask is None:
                address.store(result)
            else:
                store_masked(address, result, mask)

    def spill(self, target: Target, scratch: Value) -> None:
        """Write the scaled tile, row-major and ``shape.columns`` wide, for ``scatter``."""
        for vector in range(self.vectors):
            for row, value in enumerate(self._scaled(target, vector)):
                position = row * self.shape.columns + vector * self.shape.lanes
                (scratch + position * target.dtype.itemsize).store(value)

    def _scaled(self, target: Target, vector: int) -> list[Value]:
        """One column of vectors times α, as C stores them."""
        dtype, lanes = target.dtype, self.shape.lanes
        alpha = target.alpha.load(stored_type(dtype, 1))
        sums = [row[vector].get() for row in self.sums]
        if self.parts == 1:
            scale = decode(alpha.shuffle([0] * lanes), dtype)
            numbers = (cast((total,), self.shape.dtype, dtype) for total in sums)
            return [encode(combine("mul", scale, number, dtype), dtype) for number in numbers]

        def pairs(real: Value, imaginary: Value) -> Value:
            return real.shuffle([0, 1] * lanes, imaginary)

        swap = [lane ^ 1 for lane in range(2 * lanes)]
        a, b = (sign.convert("sitofp", scalar_of(dtype)).splat(1) for sign in target.signs)
        direct, crossed = pairs(b.like(1), b), pairs(-a * b, a)
        real, imaginary = decode(alpha, dtype)
        along, across = pairs(real, real), pairs(-imaginary, imaginary)
        totals = (
            _multiply_add(by_imaginary.shuffle(swap), crossed, by_real * direct)
            for by_real, by_imaginary in zip(sums[::2], sums[1::2], strict=True)
        )
        return [_multiply_add(total.shuffle(swap), across, total * along) for total in totals]


def scatter(
    f: Function,
    shape: Shape,
    target: Target,
    scratch: Value,
    extents: tuple[Value, Value],
    address: Callable[[Value, Value], Value],
) -> None:
    """Store a spilled tile element by element, for outputs with no contiguous run to speak of."""
    one, size = stored_type(target.dtype, 1), target.dtype.itemsize
    for adds in f.either(target.adds):
        with f.loop(0, extents[0]) as row, f.loop(0, extents[1]) as column:
            value = (scratch + (row * shape.columns + column) * size).load(one)
            out = address(row, column)
            out.store(_add(out.load(one), value, target.dtype) if adds else value)


def _add(old: Value, new: Value, dtype: DType) -> Value:
    return old | new if dtype.kind == "b" else old + new


def _multiply_add(x: Value, y: Value, total: Value) -> Value:
    return x.apply("fmuladd", y, total) if x.type.is_float else x * y + total
