"""Functions of complex numbers in terms of real ones, so that no back end has to write them.

Branch cuts, signed zeros and infinities follow Annex G of C99, as NumPy's do. The inverse functions
use the formulas of Kahan's "Branch Cuts for Complex Elementary Functions".
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from tilewise.ir.functions import real
from tilewise.ir.functions.real import isfinite, isinf, isnan, limits
from tilewise.tables.trace import Traced

Parts: TypeAlias = tuple[Traced, Traced]
OfParts: TypeAlias = Callable[[Traced, Traced], Parts]

_LN2 = math.log(2)
# Past this, exp(-x) is lost beside exp(x) in any precision.
_ONE_SIDED = 20


def joined(x: Traced, y: Traced) -> Traced:
    return x.apply("complex", y)


def of_parts(function: OfParts) -> Callable[[Traced], Traced]:
    return lambda z: joined(*function(z.real, z.imag))


def mirrored(function: OfParts) -> OfParts:
    """``f(iz) / i`` of an odd function that is real on the real axis, as sin is of sinh."""

    def mirror(x: Traced, y: Traced) -> Parts:
        u, v = function(y, x)
        return v, u

    return mirror


def compare(op: str, z: Traced, w: Traced) -> Traced:
    """By the real parts, and then by the imaginary ones."""
    tied = z.real.equals(w.real) & z.imag.apply(op, w.imag)
    return tied if op == "equal" else tied | ((z.real < w.real) & ~isnan(z.imag) & ~isnan(w.imag))


def sign(x: Traced, y: Traced) -> Parts:
    length = x.apply("hypot", y)
    is_zero = length.equals(0)
    length = is_zero.select(1, length)

    def part(own: Traced, other: Traced) -> Traced:
        alone = isinf(own) & ~isinf(other)
        beside = (isinf(other) & ~isinf(own)) | is_zero
        return alone.select(real.sign(own), beside.select(0, own / length))

    return part(x, y), part(y, x)


def sqrt(x: Traced, y: Traced) -> Parts:
    scale = _scale(x, y)
    a, b = abs(x) * scale, y * scale
    large = ((a + a.apply("hypot", b)) * 0.5).apply("sqrt") / scale.apply("sqrt")
    small = large.equals(0).select(0, abs(y) / (large * 2))
    u, v = (x < 0).select(small, large), (x < 0).select(large, small).copysign(y)
    return isinf(y).select(math.inf, u), isinf(y).select(y, v)


def _scale(x: Traced, y: Traced) -> Traced:
    """A power of 4 that takes a number away from overflow and from subnormal numbers."""
    tiny, _, most = limits(x)
    size = abs(x) + abs(y)
    return (size > most / 4).select(0.25, (size < 8 * tiny).select(4.0**30, x.like(1)))


def exp(x: Traced, y: Traced) -> Parts:
    u, v = _exp_times(x, y.apply("cos"), y.apply("sin"))
    lost = isinf(x) & ~isfinite(y)
    return lost.select((x > 0).select(x, 0), u), (lost & (x < 0)).select(0, v)


def _exp_times(x: Traced, u: Traced, v: Traced) -> Parts:
    """``exp(x)·u`` and ``exp(x)·v``, also where ``exp(x)`` alone would overflow."""
    splits = x > math.log(limits(x)[2]) - 1
    first = splits.select(x * 0.5, x).apply("exp")
    second = splits.select(first, 1)
    return first * u * second, v.equals(0).select(v, first * v * second)


def exp2(x: Traced, y: Traced) -> Parts:
    return exp(x * _LN2, y * _LN2)


def expm1(x: Traced, y: Traced) -> Parts:
    u, v = exp(x, y)
    half = (y * 0.5).apply("sin")
    return (abs(x) < 1).select(x.apply("expm1") * y.apply("cos") - half * half * 2, u - 1), v


def log(x: Traced, y: Traced) -> Parts:
    wide = abs(x) > abs(y)
    a, b = wide.select(abs(x), abs(y)), wide.select(y, x)
    near_one = ((a - 1) * (a + 1) + b * b).apply("log1p") * 0.5
    return ((a > 0.5) & (a < 2)).select(near_one, _log_length(x, y)), y.apply("atan2", x)


def _log_length(x: Traced, y: Traced) -> Traced:
    scale = _scale(x, y)
    return (x * scale).apply("hypot", y * scale).apply("log") - scale.apply("log")


def log_to(base: float) -> OfParts:
    def scaled(x: Traced, y: Traced) -> Parts:
        u, v = log(x, y)
        return u / math.log(base), v / math.log(base)

    return scaled


def log1p(x: Traced, y: Traced) -> Parts:
    u, v = log(x + 1, y)
    near_zero = (x * (x + 2) + y * y).apply("log1p") * 0.5
    return (abs(x) + abs(y) < 0.5).select(near_zero, u), v


def sinh(x: Traced, y: Traced) -> Parts:
    u, v = _hyperbolic(x, y.apply("cos"), y.apply("sin"))
    return (isinf(x) & ~isfinite(y)).select(math.inf, u), v


def cosh(x: Traced, y: Traced) -> Parts:
    v, u = _hyperbolic(x, y.apply("sin"), y.apply("cos"))
    return (isinf(x) & ~isfinite(y)).select(math.inf, u), v


def cos(x: Traced, y: Traced) -> Parts:
    return cosh(-y, x)


def _hyperbolic(x: Traced, u: Traced, v: Traced) -> Parts:
    """``sinh(x)·u`` and ``cosh(x)·v``, in which a factor of 0 outweighs infinity and NaN."""
    far, unit = abs(x) > _ONE_SIDED, x.like(1).copysign(x)
    far_u, far_v = _exp_times(abs(x), u * unit * 0.5, v * 0.5)
    odd, even = far.select(far_u, x.apply("sinh") * u), far.select(far_v, x.apply("cosh") * v)
    odd = (x.equals(0) | u.equals(0)).select(x.like(0).copysign(u) * unit, odd)
    return odd, v.equals(0).select(v, even)


def tanh(x: Traced, y: Traced) -> Parts:
    t, s = y.apply("tan"), x.apply("sinh")
    beta = t * t + 1
    divisor = beta * s * s + 1
    far = (abs(x) > _ONE_SIDED) & (isfinite(y) | isinf(x))
    u = far.select(x.like(1).copysign(x), beta * (s * s + 1).apply("sqrt") * s / divisor)
    v = far.select(t / beta * 4 * (abs(x) * -2).apply("exp"), t / divisor)
    v = (isinf(x) & ~isfinite(y)).select(x.like(0).copysign(y), v)
    return x.equals(0).select(x, u), y.equals(0).select(y, v)


def arcsin(x: Traced, y: Traced) -> Parts:
    (a, b), (c, d) = sqrt(1 - x, -y), sqrt(x + 1, y)
    far = _is_far(x, y)
    u = x.apply("atan2", far.select(abs(y), a * c - b * d))
    v = far.select(_log_length(x, y) + _LN2, (a * d - b * c).apply("asinh"))
    return x.equals(0).select(x, u), v.copysign(y)


def arccos(x: Traced, y: Traced) -> Parts:
    a, c = sqrt(1 - x, -y)[0], sqrt(x + 1, y)[0]
    u = _is_far(x, y).select(abs(y).apply("atan2", x), a.apply("atan2", c) * 2)
    return x.equals(0).select(math.pi / 2, u), -arcsin(x, y)[1]


def arccosh(x: Traced, y: Traced) -> Parts:
    u, v = arccos(x, y)
    return abs(v), u.copysign(y)


def arctanh(x: Traced, y: Traced) -> Parts:
    a, far = abs(x), _is_far(x, y)
    u = (a * 4 / ((1 - a) * (1 - a) + y * y)).apply("log1p") * 0.25
    at_pole = a.equals(1) & (abs(y) < limits(x)[1])  # where y² may underflow
    u = at_pole.select((_LN2 - abs(y).apply("log")) * 0.5, u)
    length = (x * 0.5).apply("hypot", y * 0.5)
    u = far.select(isinf(length).select(0, a * 0.25 / length / length), u)
    v = (y * 2).apply("atan2", (1 - a) * (a + 1) - y * y) * 0.5
    v = (far & ~isnan(y) & (isinf(y) | ~isnan(x))).select(x.like(math.pi / 2).copysign(y), v)
    return x.equals(0).select(x, u.copysign(x)), v


def _is_far(x: Traced, y: Traced) -> Traced:
    """Whether 1 is lost beside the number."""
    bound = 1 / limits(x)[1]
    return (abs(x) > bound) | (abs(y) > bound)


def power(z: Traced, w: Traced) -> Traced:
    if w.known in (2, -1):
        return z * z if w.known == 2 else 1 / z
    if w.known == 0.5:
        return of_parts(sqrt)(z)
    general = of_parts(exp)(of_parts(log)(z) * w)
    # As in NumPy, small whole exponents multiply, so that 1j ** 4 is exactly 1.
    n = w.real
    is_small = w.imag.equals(0) & n.equals(n.apply("floor")) & (abs(n) < 100)
    count, square = is_small.select(abs(n), 0).astype("i4"), z
    product = (count & 1).equals(0).select(1, z)
    for bit in range(1, 7):
        square *= square
        product = (count & 1 << bit).equals(0).select(product, product * square)
    result = is_small.select((n < 0).select(1 / product, product), general)
    undefined = n.like(math.inf) * 0
    of_zero = (n > 0).select(0, joined(undefined, undefined))
    return (z.astype(bool) | ~w.astype(bool)).select(result, of_zero)
