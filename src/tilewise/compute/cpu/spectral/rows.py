"""Emits reflections and rotations of rows. A complex row is a real and an imaginary plane."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tilewise.compute.cpu.native.function import Function
from tilewise.compute.cpu.native.numbers import Number
from tilewise.compute.cpu.native.values import Operand, Type, Value

REAL = Type("double")
BAND = 4  # rows that are reflected together. Those that fill the last band hold zeros.
# A smaller sum of squares may have lost digits to underflow, and counts as zero.
_LEAST_SQUARE = 1e-280


def conjugate(x: Number) -> Number:
    return (x[0], *(-part for part in x[1:]))


def _plus_product(total: Number, x: Number, y: Number) -> Number:
    real = x[0].apply("fmuladd", y[0], total[0])
    if len(x) == 1:
        return (real,)
    imaginary = x[0].apply("fmuladd", y[1], total[1])
    return (-x[1]).apply("fmuladd", y[1], real), x[1].apply("fmuladd", y[0], imaginary)


def _product(x: Number, y: Number) -> Number:
    return _plus_product(tuple(part.like(-0.0) for part in x), x, y)


class Reals(NamedTuple):
    address: Value

    def get(self, index: Operand) -> Value:
        return (self.address + index * 8).load(REAL)

    def set(self, index: Operand, value: Value) -> None:
        (self.address + index * 8).store(value)


class Rows(NamedTuple):
    """A matrix whose planes are padded with zeros to ``width``, a whole number of vectors."""

    f: Function
    start: Value
    width: Value
    parts: int
    lanes: int

    def get(self, row: Operand, column: Operand, lanes: int = 0) -> Number:
        return tuple(at.load(Type("double", lanes)) for at in self._addresses(row, column))

    def set(self, row: Operand, column: Operand, number: Number) -> None:
        for address, part in zip(self._addresses(row, column), number, strict=True):
            address.store(part)

    def real(self, value: Operand, lanes: int = 0) -> Number:
        first = self.f.constant(value, Type("double", lanes))
        return first, *[first.like(0)] * (self.parts - 1)

    @contextmanager
    def vectors(self, first: Operand = 0) -> Iterator[Value]:
        """The columns at which vectors start, from the one that holds column ``first``."""
        with self.f.loop(self.f.constant(first) & -self.lanes, self.width, self.lanes) as column:
            yield column

    def clear(self, count: Operand) -> None:
        with self.f.loop(0, count) as row, self.vectors() as column:
            self.set(row, column, self.real(0, self.lanes))

    @contextmanager
    def bands(self, first: Operand, stop: Value) -> Iterator[list[Value]]:
        """The rows of each band, from the one that holds row ``first``."""
        with self.f.loop(self.f.constant(first) & -BAND, stop, BAND) as top:
            yield [top + n for n in range(BAND)]

    def inner(
        self, rows: Sequence[Operand], other: "Rows", own: Value, first: Value
    ) -> list[Number]:
        """Of each row with the conjugate of a row of another matrix."""
        sums = [[self.f.variable(zero) for zero in self.real(0, self.lanes)] for _ in rows]
        with self.vectors(first) as column:
            y = conjugate(other.get(own, column, self.lanes))
            for row, parts in zip(rows, sums, strict=True):
                new = _plus_product(tuple(parts), self.get(row, column, self.lanes), y)
                for total, value in zip(parts, new, strict=True):
                    total.set(value)
        return [tuple(map(_across_lanes, parts)) for parts in sums]

    def add(self, rows: Sequence[Operand], first: Value, *terms: "Term") -> None:
        factors = [list(map(self._spread, term.factors)) for term in terms]
        with self.vectors(first) as column:
            totals = [self.get(row, column, self.lanes) for row in rows]
            for term, own in zip(terms, factors, strict=True):
                vector = term.matrix.get(term.row, column, self.lanes)
                totals = [_plus_product(x, by, vector) for x, by in zip(totals, own, strict=True)]
            for row, total in zip(rows, totals, strict=True):
                self.set(row, column, total)

    def gather(
        self, rows: Sequence[Value], by: Sequence[Number], into: "Rows", first: Value
    ) -> None:
        """Add a multiple of each row to the one row of another matrix."""
        factors = list(map(self._spread, by))
        with self.vectors(first) as column:
            total = into.get(0, column, self.lanes)
            for row, factor in zip(rows, factors, strict=True):
                total = _plus_product(total, factor, self.get(row, column, self.lanes))
            into.set(0, column, total)

    def rotate(self, row: Value, cosine: Value, sine: Value) -> None:
        """Mix a row with the next."""
        c, s = cosine.splat(self.lanes), sine.splat(self.lanes)
        planes = self._replace(width=self.width * self.parts, parts=1)
        with planes.vectors() as column:
            (x,), (y,) = (planes.get(row + n, column, self.lanes) for n in (0, 1))
            planes.set(row, column, (c.apply("fmuladd", x, s * y),))
            planes.set(row + 1, column, (c.apply("fmuladd", y, -s * x),))

    def _spread(self, number: Number) -> Number:
        return tuple(part.splat(self.lanes) for part in number)

    def _addresses(self, row: Operand, column: Operand) -> Sequence[Value]:
        first = self.start + self.width * row * (8 * self.parts)
        return [first + self.width * (8 * part) + column * 8 for part in range(self.parts)]


class Term(NamedTuple):
    """One row of a matrix, with a factor for each of the rows to which it is added."""

    factors: Sequence[Number]
    matrix: Rows
    row: Operand


class Reflections(NamedTuple):
    """Number k takes a row y to ``y − τ·⟨y, v⟩·v``, where v is zero before ``k + offset``."""

    rows: Rows  # the v
    factors: Rows  # one row of the τ
    offset: int

    def make(self, k: Value) -> Value:
        """Turn row k into the one that leaves only its first element, and return that real one."""
        rows, first = self.rows, k + self.offset
        square, head = rows.inner([k], rows, k, first)[0][0], rows.get(k, first)
        counts = square > _LEAST_SQUARE
        beta = -counts.select(square, 1).apply("sqrt").apply("copysign", head[0])
        scale = (beta.like(1) / beta).splat(rows.lanes)
        with rows.vectors(first) as column:
            rows.set(k, column, tuple(part * scale for part in rows.get(k, column, rows.lanes)))
        head = (head[0] / beta - 1, *(part / beta for part in head[1:]))
        rows.set(k, first, head)
        size = _product(head, conjugate(head))[0]
        self.factors.set(0, k, tuple(counts.select(-part / size, 0) for part in conjugate(head)))
        return counts.select(beta, 0)

    def reflect_band(self, k: Value, matrix: Rows, band: Sequence[Value], back: bool) -> None:
        tau, first = self.factors.get(0, k), k + self.offset
        minus_tau = tuple(-part for part in (conjugate(tau) if back else tau))
        overlaps = matrix.inner(band, self.rows, k, first)
        matrix.add(band, first, Term([_product(minus_tau, x) for x in overlaps], self.rows, k))

    def reflect_columns(self, k: Value, matrix: Rows, stop: Value, spare: Rows) -> None:
        """Those of the block after row and column k."""
        spare.clear(1)
        with matrix.bands(first := k + 1, stop) as band:
            matrix.gather(band, [conjugate(self.rows.get(k, n)) for n in band], spare, first)
        minus_tau = tuple(-part for part in self.factors.get(0, k))
        with matrix.bands(first, stop) as band:
            factors = [_product(minus_tau, self.rows.get(k, n)) for n in band]
            matrix.add(band, first, Term(factors, spare, 0))

    def reflect_both_sides(self, k: Value, matrix: Rows, stop: Value, w: Rows) -> None:
        """Those of a Hermitian block A, by adding ``vᴴw + wᴴv`` with ``w = u − ½τ⟨u, v⟩v`` and
        ``u = −τ̄·vA``."""
        v, first, tau = self.rows, k + 1, self.factors.get(0, k)
        minus_conj_tau = tuple(-part for part in conjugate(tau))
        w.clear(1)
        with matrix.bands(first, stop) as band:
            matrix.gather(band, [_product(minus_conj_tau, v.get(k, n)) for n in band], w, first)
        share = _product(tuple(part * -0.5 for part in tau), w.inner([0], v, k, first)[0])
        w.add([0], first, Term([share], v, k))
        with matrix.bands(first, stop) as band:
            of_w = Term([conjugate(v.get(k, n)) for n in band], w, 0)
            matrix.add(band, first, of_w, Term([conjugate(w.get(0, n)) for n in band], v, k))

    def accumulate(self, into: Rows, count: Value) -> None:
        """The first rows of the inverse of their product. A band stays in the first cache."""
        f = into.f
        into.clear(whole_bands(count))
        with f.loop(0, count) as row:
            into.set(row, row, into.real(1))
        with into.bands(0, count) as band:
            end = (band[-1] < count).select(band[-1] + 1, count) - self.offset
            with f.loop(0, end) as done:
                self.reflect_band(end - 1 - done, into, band, back=True)


def whole_bands(count: Value) -> Value:
    return count + (BAND - 1) & -BAND


def rotation(f: Function, x: Value, y: Value) -> tuple[Value, Value, Value]:
    """The cosine and the sine that turn ``(x, y)`` into ``(r, 0)``, and r.

    Each rotation waits for the last, so the division is made beside the root and not after it.
    """
    square = x.apply("fmuladd", x, y * y)
    cosine, sine, length = f.variable(x.like(1)), f.variable(x.like(0)), square.apply("sqrt")
    with f.when(square > _LEAST_SQUARE):
        cosine.set(x / square * length)
        sine.set(y / square * length)
    return cosine.get(), sine.get(), length


def _across_lanes(vector: Value) -> Value:
    while half := vector.type.lanes // 2:
        vector = vector.shuffle(range(half)) + vector.shuffle(range(half, 2 * half))
    return vector.code.emit(REAL, f"extractelement {vector}, i32 0")
