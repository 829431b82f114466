"""Writes the CPU kernels that walk a compressed matrix row by row.

Each sum runs from its first entry to its last, with no fused multiplication, so its bits depend
neither on the number of threads nor on which of these kernels takes it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.launch import KernelFunction
from tilewise.compute.cpu.native.numbers import stored_type
from tilewise.compute.cpu.native.pool import each_task
from tilewise.compute.cpu.native.values import I64, Operand, Type, Value
from tilewise.compute.cpu.sparse.tables import index_at, set_index
from tilewise.dtypes import BOOL, DType

WORD_SHIFT = 6  # a word of a bitmap has 2⁶ bits
_UNROLLED, _UNROLLED_IF_UNEVEN = 4, 8  # entries
_NARROW = 32  # bytes of a panel that is worth unrolling
_AHEAD = 4  # entries, whose rows of the other factor are asked for early


class Matrix(NamedTuple):
    starts: Address
    columns: Address
    values: Address
    height: Field  # of a product that is being made, its width


class Dense(NamedTuple):
    """It follows the matrix among a kernel's arguments."""

    factor: Address
    out: Address
    width: Field


class Scratch(NamedTuple):
    """Zeros, and the bytes of them that each thread has. It follows both factors and the result."""

    zeros: Address
    nbytes: Field


class _Rows:
    """One of the matrices among a kernel's arguments."""

    def __init__(self, f: KernelFunction, index: DType, number: int = 0) -> None:
        self.f, self.index, self.own = f, index, f.read(Matrix, f.header.scalars, number)
        self.following = f.header.scalars + 8 * len(Matrix._fields) * (number + 1)

    def start(self, row: Operand) -> Value:
        return index_at(self.own.starts, row, self.index)

    def column(self, entry: Value) -> Value:
        return index_at(self.own.columns, entry, self.index)

    def value(self, entry: Value, dtype: DType) -> Value:
        value: Value = (self.own.values + entry * dtype.itemsize).load(stored_type(dtype, 1))
        return value

    @contextmanager
    def each_row(self) -> Iterator[Value]:
        """Tasks are runs of rows, with about equal numbers of rows and entries together."""
        f, height = self.f, self.own.height
        share = (self.start(height) + height) // f.header.tasks + 1

        def first_row(task: Value) -> Value:
            low, high = f.variable(0), f.variable(height)
            with f.while_(lambda: low < high):
                middle = (low + high) >> 1
                is_before = self.start(middle) + middle < task * share
                low.set(is_before.select(middle + 1, low))
                high.set(is_before.select(high, middle))
            return low.get()

        with (
            each_task(f, f.counter, f.header.tasks) as task,
            f.loop(first_row(task), first_row(task + 1)) as row,
        ):
            yield row

    def entries(self, row: Value) -> AbstractContextManager[Value]:
        return self.f.loop(self.start(row), self.start(row + 1))

    def terms(
        self, row: Value, is_uneven: bool, term: Callable[[Value], Value]
    ) -> Iterator[tuple[Value, Value]]:
        """Emit the body of an unrolled ``for`` loop over a row's entries and their terms.

        Uneven rows cost more in mispredicted branches than in arithmetic. So their last steps have
        no branch, and repeat the last entry with a term of zero.
        """
        f, unrolled = self.f, _UNROLLED_IF_UNEVEN if is_uneven else _UNROLLED
        entry, stop = f.variable(self.start(row)), self.start(row + 1)
        for step in (unrolled,) if is_uneven else (unrolled, 1):
            with f.steps(entry, stop, step) as first:
                yield from ((first + n, term(first + n)) for n in range(step))
        if is_uneven:
            with f.when(entry < stop):
                yield entry, term(entry)
                for n in range(1, unrolled - 1):
                    own = (entry + n).min(stop - 1)
                    yield own, _kept_if(entry + n < stop, term(own))


def _kept_if(condition: Value, x: Value) -> Value:
    """Or else zero. LLVM would turn a selection back into a branch."""
    bits = f"i{x.type.bits}"
    mask = condition.convert("sext", "i64").opaque().convert("trunc", bits).splat(x.type.lanes)
    kept: Value = x.convert("bitcast", bits) & mask
    return kept.convert("bitcast", x.type.scalar)


def _plus(x: Value, y: Value, dtype: DType) -> Value:
    return x | y if dtype == BOOL else x + y


def _scaled(one: Value, many: Value, dtype: DType) -> Value:
    """One element times each of several. Complex ones have their parts in neighbouring lanes."""
    lanes = many.type.lanes
    real = one.shuffle([0] * lanes)
    if dtype.kind != "c":
        return real.differs(0).select(many, 0) if dtype == BOOL else real * many
    imaginary = one.shuffle([3, 1] * (lanes // 2), -one)
    product: Value = real * many + imaginary * many.shuffle([n ^ 1 for n in range(lanes)])
    return product


def _add_into(address: Value, term: Value, dtype: DType) -> None:
    address.store(_plus(address.load(term.type), term, dtype))


def times_dense(
    dtype: DType, index: DType, is_uneven: bool, lanes: int, is_one_panel: bool
) -> Function:
    """In panels of ``lanes`` columns, whose sums stay in registers. The last may overlap."""
    f = KernelFunction(0, ())
    a, panel, size = _Rows(f, index), stored_type(dtype, lanes), dtype.itemsize
    dense = f.read(Dense, a.following)
    pitch = (lanes if is_one_panel else dense.width) * size

    def multiply(row: Value, offset: Operand) -> None:
        total, factor = f.variable(f.constant(0, panel)), dense.factor + offset

        def term(entry: Value) -> Value:
            many = (factor + a.column(entry) * pitch).load(panel)
            return _scaled(a.value(entry, dtype), many, dtype)

        if lanes * size <= _NARROW:
            for _, found in a.terms(row, is_uneven, term):
                total.set(_plus(total, found, dtype))
        else:
            with a.entries(row) as entry:
                total.set(_plus(total, term(entry), dtype))
        (dense.out + row * pitch + offset).store(total)

    with a.each_row() as row:
        if is_one_panel:
            multiply(row, 0)
        else:
            with f.loop(0, pitch, lanes * size) as offset:
                multiply(row, offset.min(pitch - lanes * size))
    return f


def vector_times(dtype: DType, index: DType, is_uneven: bool) -> Function:
    """Adds each row, times its element of a vector, into the result. For one thread."""
    f = KernelFunction(0, ())
    a, size = _Rows(f, index), dtype.itemsize
    dense = f.read(Dense, a.following)
    with a.each_row() as row:
        factor = (dense.factor + row * size).load(stored_type(dtype, 1))
        for entry, term in a.terms(
            row, is_uneven, lambda x: _scaled(a.value(x, dtype), factor, dtype)
        ):
            _add_into(dense.out + a.column(entry) * size, term, dtype)
    return f


def sums(dtype: DType, index: DType, is_uneven: bool, wide: DType, of_columns: bool) -> Function:
    """In the type ``wide``. Those of columns are added into the result, by one thread."""
    f = KernelFunction(0, ())
    a, kind = _Rows(f, index), stored_type(wide, 1)
    out = f.read(Dense, a.following).out
    with a.each_row() as row:
        total = f.variable(f.constant(0, kind))
        for entry, term in a.terms(
            row, is_uneven, lambda x: a.value(x, dtype).convert("fpext", kind.scalar)
        ):
            if of_columns:
                _add_into(out + a.column(entry) * wide.itemsize, term, wide)
            else:
                total.set(_plus(total, term, wide))
        if not of_columns:
            (out + row * wide.itemsize).store(total)
    return f


class _Product:
    """Gustavson's product of two compressed matrices: each row is a sum of rows of the second."""

    def __init__(self, indices: tuple[DType, ...]) -> None:
        self.f = f = KernelFunction(0, ())
        self.a, self.b, self.c = (_Rows(f, index, n) for n, index in enumerate(indices))
        scratch = f.read(Scratch, self.c.following)
        self.zeros: Value = scratch.zeros + f.thread * scratch.nbytes
        self._last = self.a.start(self.a.own.height) - 1

    def pairs(self, row: Value, itemsize: int) -> Iterator[tuple[Value, Value]]:
        """The entries of both factors that meet in a row. ``itemsize`` is 0 if no value is read."""
        a, b = self.a, self.b
        with a.entries(row) as entry:
            later, soon = (a.column((entry + n * _AHEAD).min(self._last)) for n in (2, 1))
            (b.own.starts + later * b.index.itemsize).prefetch(1)
            for end in (b.start(soon), b.start(soon + 1)):
                (b.own.columns + end * b.index.itemsize).prefetch(1)
                if itemsize:
                    (b.own.values + end * itemsize).prefetch(1)
            with b.entries(a.column(entry)) as other:
                yield entry, other


def count_product(mark: DType, *indices: DType) -> Function:
    """Writes each row's length where its end will be. Scratch has each column's latest row."""
    product = _Product(indices)
    f, a, c = product.f, product.a, product.c
    with a.each_row() as row:
        count = f.variable(0)
        for _, other in product.pairs(row, 0):
            column = product.b.column(other)
            count.add(index_at(product.zeros, column, mark).differs(row + 1).convert("zext", "i64"))
            set_index(product.zeros, column, mark, row + 1)
        set_index(c.own.starts, row + 1, c.index, count)
    return f


def fill_product(dtype: DType, depth: int, *indices: DType) -> Function:
    """Scratch has a row's sums, and a tree of bitmaps that gives their columns with no sorting.

    Each level has a bit for each word of the one below, and the top one is a single word.
    """
    product = _Product(indices)
    f, a, b, c = product.f, product.a, product.b, product.c
    width, size, one = c.own.height, dtype.itemsize, stored_type(dtype, 1)
    levels, totals = [], product.zeros
    for level in range(1, depth):
        levels.append(totals)
        totals = totals + ((width >> WORD_SHIFT * level) + 1) * 8

    def bit(number: Value) -> Value:
        bits: Value = f.constant(1) << (number & 63)
        return bits

    def drain(word: Value, first: Value, level: int) -> None:
        """Write out all that lies under a word's bits, and leave zeros there."""
        left = f.variable(word)
        with f.until(lambda: left.equals(0)):
            number = first + f.intrinsic("cttz.i64", I64, left.get(), f.constant(1, Type("i1")))
            left.set(left & (left - 1))
            if level:
                below, levels[level - 1][number] = levels[level - 1][number], 0
                drain(below, number << WORD_SHIFT, level - 1)
            else:
                set_index(c.own.columns, place, c.index, number)
                (c.own.values + place * size).store((totals + number * size).load(one))
                (totals + number * size).store(f.constant(0, one))
                place.add(1)

    with a.each_row() as row:
        top, place = f.variable(0), f.variable(c.start(row))
        for entry, other in product.pairs(row, size):
            number = b.column(other)
            term = _scaled(a.value(entry, dtype), b.value(other, dtype), dtype)
            _add_into(totals + number * size, term, dtype)
            for words in levels:
                words[number >> WORD_SHIFT] = words[number >> WORD_SHIFT] | bit(number)
                number = number >> WORD_SHIFT
            top.set(top | bit(number))
        with f.when(top.differs(0)):
            drain(top, f.constant(0), depth - 1)
    return f
