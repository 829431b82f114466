"""The micro-kernel: a tile of C held in registers, updated by one outer product for each k.

Rows come from A, a scalar at a time, and columns from B, a vector at a time. A complex row is two
real ones, whose sums are combined only when the tile is stored.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tilewise.compute.cpu.elementwise.formula import combine
from tilewise.compute.cpu.machine import Machine
from tilewise.compute.cpu.native.function import Field, Function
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
Sizes: TypeAlias = tuple[Sequence[int], Sequence[int]]  # rising heights, and widths in vectors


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
    def masks(self) -> bool:
        """Whether storing some lanes of a vector is about as quick as storing all."""
        return self.lanes * self.dtype.itemsize == 64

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


def each_size(f: Function, sizes: Sizes, rows: Value, vectors: Value) -> Iterator[tuple[int, int]]:
    """Branch to the least of the heights that holds ``rows``, or else the most; widths likewise."""

    def least(options: Sequence[int], needed: Value) -> Iterator[int]:
        if len(options) == 1:
            yield options[0]
            return
        for most in f.either(needed > options[-2]):
            yield from options[-1:] if most else least(options[:-1], needed)

    for height in least(sizes[0], rows):
        for width in least(sizes[1], vectors):
            yield height, width


class Run(NamedTuple):
    """Columns of a tile that are contiguous in C. They are at most a vector's."""

    offset: Field
    length: Field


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

    def update(
        self,
        dtype: DType,
        rows: Sequence[Value],
        columns: Sequence[Value],
        column_dtype: DType | None = None,
        mask: Value | None = None,
    ) -> None:
        """Add the outer product of the elements and the vectors at these addresses."""
        lanes, size = self.shape.lanes, dtype.itemsize
        column_dtype = dtype if column_dtype is None else column_dtype
        type = stored_type(column_dtype, lanes)
        vectors = [to_registers(load_masked(c, type, mask), column_dtype) for c in columns]
        for n, sums in enumerate(self.sums):
            row, part = divmod(n, self.parts)
            factor = (rows[row] + part * size // 2).load(Type(scalar_of(dtype), 1))
            factor = to_registers(factor, dtype).shuffle([0] * lanes * self.parts)
            for total, vector in zip(sums, vectors, strict=True):
                total.set(_multiply_add(factor, vector, total))

    def update_lanes(
        self,
        dtype: DType,
        rows: Sequence[Value],
        columns: Sequence[Value],
        mask: Value | None,
        new: Value | None,
    ) -> None:
        """Like ``update``, with a vector for each row too. Of those read, ``new`` lanes count."""

        def load(address: Value) -> Value:
            vector = load_masked(address, stored_type(dtype, self.shape.lanes), mask)
            return to_registers(vector if new is None else new.select(vector, 0), dtype)

        vectors, lanes = [*map(load, columns)], range(self.shape.lanes * self.parts)
        for n, sums in enumerate(self.sums):
            row, part = divmod(n, self.parts)
            factor = load(rows[row]).shuffle([lane - lane % self.parts + part for lane in lanes])
            for total, vector in zip(sums, vectors, strict=True):
                total.set(_multiply_add(factor, vector, total))

    def add(self, other: "Tile") -> None:
        for total, term in zip(chain(*self.sums), chain(*other.sums), strict=True):
            total.add(term)

    def across_lanes(self) -> "Tile":
        """The tile of one lane that holds the sum of each vector."""
        narrow = Tile(self.f, self.shape._replace(lanes=1), self.rows, self.vectors)
        for total, vector in zip(chain(*narrow.sums), chain(*self.sums), strict=True):
            rest = vector.get()
            while (half := rest.type.lanes // 2) >= self.parts:
                rest = rest.shuffle(range(half)) + rest.shuffle(range(half, 2 * half))
            total.set(rest)
        return narrow

    def blend(
        self,
        target: Target,
        rows: Sequence[Value],
        columns: Sequence[tuple[Value, Value]],
        mask: Value | None,
    ) -> None:
        """Like ``store``, given masks of the lanes to add to. The others are written again."""
        addresses = [row + offset for row in rows for offset, _ in columns]
        by_row = zip(*(self._scaled(target, v) for v in range(self.vectors)), strict=True)
        new = [lanes for _, lanes in columns]
        _store_all(self.f, target, addresses, [*chain(*by_row)], mask, new * len(rows))

    def store(
        self, target: Target, rows: Sequence[Value], columns: Sequence[tuple[Operand, Operand]]
    ) -> None:
        """Store at ``rows[i] + offset`` the first ``count`` lanes, for each ``(offset, count)``.

        A negative count stands for the last lanes, of a vector that overlaps the one before.
        Rows beyond the edge repeat the last true one's address; it is written after them.
        Vectors whose count is a plain number are whole, and may overlap each other.
        """
        whole = [v for v, (_, count) in enumerate(columns) if not isinstance(count, Value)]
        if whole:
            by_row = zip(
                rows, zip(*(self._scaled(target, v) for v in whole), strict=True), strict=True
            )
            entries = [
                (row + columns[v][0], x)
                for row, xs in by_row
                for v, x in zip(whole, xs, strict=True)
            ]
            _store_all(self.f, target, [e[0] for e in entries], [e[1] for e in entries], None)
        for vector, (offset, count) in enumerate(columns):
            if not isinstance(count, Value):
                continue
            addresses, values = [row + offset for row in rows], self._scaled(target, vector)
            # Writing an element twice is harmless and quicker than a mask; adding twice is not.
            repeats = (count < 0) & target.adds.equals(0)
            for full in self.f.either(repeats | (count >= self.shape.lanes)):
                mask = None if full else end_lanes(count * self.parts, values[0].type.lanes)
                _store_all(self.f, target, addresses, values, mask)

    def stream(self, target: Target, rows: Sequence[Value], offsets: Sequence[Operand]) -> None:
        """Overwrite whole aligned vectors, past the caches, in the order that fills their lines."""
        columns = [self._scaled(target, vector) for vector in range(self.vectors)]
        for row, values in zip(rows, zip(*columns, strict=True), strict=True):
            for offset, value in zip(offsets, values, strict=True):
                (row + offset).stream(value)

    def spill(self, target: Target, scratch: Value, firsts: Sequence[Operand]) -> None:
        """Write the scaled tile for ``scatter``, given each vector's first column."""
        for vector, first in enumerate(firsts):
            for row, value in enumerate(self._scaled(target, vector)):
                position = first + row * self.shape.columns
                (scratch + position * target.dtype.itemsize).store(value)

    def _scaled(self, target: Target, vector: int) -> list[Value]:
        """One column of vectors times α, as C stores them."""
        dtype, lanes = target.dtype, self.shape.lanes
        alpha = target.alpha.load(stored_type(dtype, 1))
        sums = [row[vector].get() for row in self.sums]
        if dtype == self.shape.dtype and dtype.kind == "f":
            # After a short sum, multiplying by 1 would take a twentieth of the time.
            scaled = [self.f.variable(total) for total in sums]
            with self.f.when(target.alpha.load(Type(scalar_of(dtype))).differs(1)):
                for total in scaled:
                    total.set(total * alpha.shuffle([0] * lanes))
            return [total.get() for total in scaled]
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


class PairedTile:
    """Real sums of one vector's width, which take two terms at once and so half as many loads.

    Neighbouring lanes hold the two terms. One vector has the even columns, and another the odd.
    """

    def __init__(self, f: Function, shape: Shape, rows: int) -> None:
        self.shape, self.sums = shape, Tile(f, shape, rows, 2).sums

    def update(self, rows: Sequence[Value], terms: Sequence[Value], mask: Value | None) -> None:
        """Given each row's two adjacent elements, and the two terms' vectors."""
        dtype, lanes = self.shape.dtype, self.shape.lanes
        vectors = self._unzipped(*(load_masked(x, stored_type(dtype, lanes), mask) for x in terms))
        for row, sums in zip(rows, self.sums, strict=True):
            factors = row.load(stored_type(dtype, 2)).shuffle([0, 1] * (lanes // 2))
            for total, vector in zip(sums, vectors, strict=True):
                total.set(_multiply_add(factors, vector, total))

    def add_to(self, tile: Tile, has_sums: bool) -> None:
        for (total,), (even, odd) in zip(tile.sums, self.sums, strict=True):
            first, second = self._unzipped(even.get(), odd.get())
            total.set(first + second + total if has_sums else first + second)

    def _unzipped(self, x: Value, y: Value) -> list[Value]:
        """The even lanes of both in turn, and then the odd ones."""
        lanes = self.shape.lanes
        evens = [lane - lane % 2 + lane % 2 * lanes for lane in range(lanes)]
        return [x.shuffle([lane + odd for lane in evens], y) for odd in (0, 1)]


def scatter(
    f: Function,
    shape: Shape,
    target: Target,
    scratch: Value,
    rows: Sequence[Value],
    columns: Value,
    run_at: Callable[[Value, Value], Run],
) -> None:
    """Store a spilled tile a run at a time; ``run_at`` takes its number and its first column.

    Rows beyond the edge repeat the last true one's address.
    """
    dtype, size = target.dtype, target.dtype.itemsize
    number, column = f.variable(0), f.variable(0)

    def store(offset: Value, start: Value, lanes: int, mask: Value | None) -> None:
        first = scratch + start * size
        type = stored_type(dtype, lanes)
        values = [(first + row * shape.columns * size).load(type) for row in range(len(rows))]
        _store_all(f, target, [row + offset for row in rows], values, mask)

    with f.until(lambda: column >= columns):
        offset, length = run_at(number.get(), column.get())
        length = f.constant(length)
        for masked in f.either(length > 1) if shape.masks else [False]:
            if masked:
                parts = parts_of(dtype)
                store(offset, column, shape.lanes, end_lanes(length * parts, shape.lanes * parts))
                continue
            with f.loop(0, length) as element:
                store(offset + element * size, column + element, 1, None)
        number.add(1)
        column.add(length)


def _store_all(
    f: Function,
    target: Target,
    addresses: list[Value],
    values: list[Value],
    mask: Value | None,
    new: Sequence[Value] = (),
) -> None:
    """All old values are read before any is written, and the first address is written last.

    Given masks of ``new`` lanes, only these are added to.
    """
    results = [f.variable(value) for value in values]
    with f.when(target.adds):
        for n, (result, address) in enumerate(zip(results, addresses, strict=True)):
            old = load_masked(address, result.type, mask)
            total = _add(old, result, target.dtype)
            result.set(new[n].select(total, old) if new else total)
    for result, address in zip(results[::-1], addresses[::-1], strict=True):
        if mask is None:
            address.store(result)
        else:
            store_masked(address, result, mask)


def _add(old: Value, new: Value, dtype: DType) -> Value:
    return old | new if dtype.kind == "b" else old + new


def _multiply_add(x: Value, y: Value, total: Value) -> Value:
    return x.apply("fmuladd", y, total) if x.type.is_float else x * y + total
