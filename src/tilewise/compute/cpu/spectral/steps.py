"""Emits the implicit QR steps that make a real bidiagonal or tridiagonal matrix diagonal."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tilewise.compute.cpu.native.function import Function
from tilewise.compute.cpu.native.values import BIT, Value
from tilewise.compute.cpu.spectral.rows import REAL, Reals, Rows, rotation

_ROUNDING = 2.0**-50  # with less, a step's own errors keep a cluster of values from splitting
_NEGLIGIBLE = 1e-120  # beside any element that the kernels accept
_MOST_STEPS = 30  # for each value


class Band(NamedTuple):
    """``e[k]`` joins ``d[k]`` and the next. A zero comes before the first, and after the last."""

    f: Function
    d: Reals
    e: Reals
    size: Value
    failed: Value  # the address of a word that is set if the steps do not converge

    @contextmanager
    def blocks(self) -> Iterator[tuple[Value, Value, Value]]:
        """Until none is left: the ends of the last unsplit block, and what is negligible in it."""
        f, (d, e) = self.f, self[1:3]
        last, left = f.variable(self.size - 1), f.variable(self.size * _MOST_STEPS)
        with f.while_(lambda: (last > 0) & (left > 0)):
            first, largest = f.variable(last), f.variable(d.get(last).apply("fabs"))
            with f.while_(lambda: e.get(first - 1).differs(0)):
                first.add(-1)
                largest.set(most(largest, most(*(x.get(first).apply("fabs") for x in (d, e)))))
            least = most(largest * _ROUNDING, largest.like(_NEGLIGIBLE))
            is_whole = f.variable(first < last)
            with f.loop(first, last) as k, f.when(e.get(k).apply("fabs") <= least):
                e.set(k, least.like(0))
                is_whole.set(0)
            with f.when(is_whole):
                yield first.get(), last.get(), least
                left.add(-1)
            last.add(first.equals(last).convert("sext", "i64"))
        self.failed[0] = (last > 0).convert("zext", "i64")


def most(x: Value, y: Value) -> Value:
    return (x > y).select(x, y)


def _length(x: Value, y: Value) -> Value:
    return (x * x + y * y).apply("sqrt")


def diagonalise_symmetric(band: Band, vectors: Rows) -> None:
    """With Wilkinson's shift."""
    f, d, e = band[:3]
    with band.blocks() as (first, last, _):
        half, tie = (d.get(last - 1) - d.get(last)) * 0.5, e.get(last - 1)
        shift = d.get(last) - tie * tie / (half + _length(half, tie).apply("copysign", half))
        x, bulge = f.variable(d.get(first) - shift), f.variable(e.get(first))
        upper, tie = f.variable(d.get(first)), f.variable(e.get(first))
        with f.loop(first, last) as k:
            c, s, r = rotation(f, x.get(), bulge.get())
            lower, following = d.get(k + 1), e.get(k + 1)
            mixed = s.apply("fmuladd", lower - upper, c * (tie + tie))
            e.set(k - 1, (k > first).select(r, 0))
            d.set(k, upper + s * mixed)
            upper.set(lower - s * mixed)
            x.set(c.apply("fmuladd", mixed, -tie))
            bulge.set(s * following)
            tie.set(c * following)
            vectors.rotate(k, c, s)
        d.set(last, upper)
        e.set(last - 1, x)


def diagonalise_upper(band: Band, left: Rows, right: Rows) -> None:
    """By Golub and Kahan's steps. The values may come out negative."""
    f, d = band[:2]
    with band.blocks() as (first, last, least):
        is_singular = f.variable(f.constant(0, BIT))
        with f.loop(first, last + 1) as k, f.when(d.get(k).apply("fabs") <= least):
            d.set(k, least.like(0))
            is_singular.set(1)
        for singular in f.either(is_singular):
            (_unshifted_step if singular else _shifted_step)(band, first, last, left, right)


def _shifted_step(band: Band, first: Value, last: Value, left: Rows, right: Rows) -> None:
    f, d, e = band[:3]
    above, below = (d.get(k).apply("fabs") for k in (last - 1, last))
    sums = _length(above + below, e.get(last - 1)) + _length(above - below, e.get(last - 1))
    shift, top = (above + above) * below / sums, d.get(first)  # the last 2×2 block's lesser value
    x = f.variable((top - shift) * ((top + shift) / top))
    bulge, upper, tie = f.variable(e.get(first)), f.variable(top), f.variable(e.get(first))
    with f.loop(first, last) as k:
        c, s, r = rotation(f, x.get(), bulge.get())
        e.set(k - 1, (k > first).select(r, 0))
        beside, lower = c * tie - s * upper, c * d.get(k + 1)
        cosine, sine, r = rotation(f, c.apply("fmuladd", upper, s * tie), s * d.get(k + 1))
        d.set(k, r)
        x.set(cosine.apply("fmuladd", beside, sine * lower))
        upper.set(cosine * lower - sine * beside)
        bulge.set(sine * e.get(k + 1))
        tie.set(cosine * e.get(k + 1))
        right.rotate(k, c, s)
        left.rotate(k, cosine, sine)
    d.set(last, upper)
    e.set(last - 1, x)


def _unshifted_step(band: Band, first: Value, last: Value, left: Rows, right: Rows) -> None:
    """Demmel and Kahan's step, which moves a zero of the diagonal to the end and splits it off."""
    f, d, e = band[:3]
    c, cosine, sine = (f.variable(f.constant(start, REAL)) for start in (1, 1, 0))
    with f.loop(first, last) as k:
        new_c, s, r = rotation(f, d.get(k) * c, e.get(k))
        e.set(k - 1, sine * r)
        new_cosine, new_sine, r = rotation(f, cosine * r, d.get(k + 1) * s)
        d.set(k, r)
        for variable, value in (c, new_c), (cosine, new_cosine), (sine, new_sine):
            variable.set(value)
        right.rotate(k, new_c, s)
        left.rotate(k, new_cosine, new_sine)
    end = d.get(last) * c
    d.set(last, end * cosine)
    e.set(last - 1, end * sine)
