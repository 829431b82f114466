"""NumPy's functions of booleans, integers and floats, in terms of a program's operations."""

from collections.abc import Callable
from math import inf, log

import numpy as np

from tilewise.dtypes import BOOL
from tilewise.tables.trace import Traced


def false(x: Traced) -> Traced:
    return Traced.emit(x.steps, "zero", BOOL)


def isnan(x: Traced) -> Traced:
    return ~x.equals(x) if x.kind == "f" else false(x)


def isinf(x: Traced) -> Traced:
    return abs(x).equals(inf) if x.kind == "f" else false(x)


def isfinite(x: Traced) -> Traced:
    return abs(x) < inf if x.kind == "f" else ~false(x)


def signbit(x: Traced) -> Traced:
    return x.like(1).copysign(x) < 0


def sign(x: Traced) -> Traced:
    others = isnan(x).select(x, 0)
    return (x > 0).select(1, others if x.kind == "u" else (x < 0).select(-1, others))


def compare(op: str, x: Traced, y: Traced) -> Traced:
    """One of a program's comparisons, also of booleans, and of int64 with uint64."""
    if x.dtype == y.dtype:
        return x.astype("u1").apply(op, y.astype("u1")) if x.kind == "b" else x.apply(op, y)
    unsigned = x.astype("u8").apply(op, y.astype("u8"))
    if x.kind == "i":
        return (x < 0).select(op != "equal", unsigned)
    return (y >= 0) & unsigned


def rounding(op: str) -> Callable[[Traced], Traced]:
    return lambda x: x.apply(op) if x.kind == "f" else x


def reciprocal(x: Traced) -> Traced:
    return 1 / x if x.kind in "fc" else _truncated(x.like(1), x)


def fmod(x: Traced, y: Traced) -> Traced:
    if x.kind == "f":
        return x.apply("fmod", y)
    return y.equals(0).select(0, x - _truncated(x, y) * y)


def remainder(x: Traced, y: Traced) -> Traced:
    """With the sign of ``y``, as in Python."""
    rest = fmod(x, y)
    result = _overshoots(rest, y).select(rest + y, rest)
    return rest.equals(0).select(x.like(0).copysign(y), result) if x.kind == "f" else result


def floor_divide(x: Traced, y: Traced) -> Traced:
    rest = fmod(x, y)
    overshoot = _overshoots(rest, y).astype(x.dtype)
    if x.kind != "f":
        return _truncated(x, y) - overshoot
    # The floor of x / y would be wrong where that quotient rounds up to a whole number.
    nearly_whole = (x - rest) / y - overshoot
    whole = nearly_whole.apply("floor")
    whole += (nearly_whole - whole > 0.5).astype(x.dtype)
    return y.equals(0).select(x / y, whole.equals(0).select(whole.copysign(x / y), whole))


def _overshoots(rest: Traced, y: Traced) -> Traced:
    """Whether a division that left this remainder rounded up."""
    return ((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0))


def _truncated(x: Traced, y: Traced) -> Traced:
    """The integer quotient, rounded towards 0; as in NumPy it is 0 for a divisor of 0."""
    if x.kind == "i":
        trivial = y.equals(0) | y.equals(-1)
        return trivial.select(x * y, x.apply("quotient", trivial.select(1, y)))
    if x.dtype.itemsize < 8:
        wider = f"i{2 * x.dtype.itemsize}"
        return _truncated(x.astype(wider), y.astype(wider)).astype(x.dtype)
    # Half of x fits the signed type, and twice its quotient is at most 1 short.
    halved = _truncated((x >> 1).astype("i8"), y.astype("i8")).astype("u8")
    low = (y < 2**63).select(halved << 1, 0)
    return low + ((x - low * y >= y) & (y > 0)).astype("u8")


def power(x: Traced, y: Traced) -> Traced:
    if y.known == 2:
        return x * x
    if x.kind == "f":
        if y.known in (0.5, -1):
            return x.apply("sqrt") if y.known == 0.5 else 1 / x
        return x.apply("pow", y)
    if x.kind == "i":
        # The true value, rounded towards 0: only 1 and -1 outlast a negative exponent.
        result = x.apply("pow", (y < 0).select(y & 1, y))
        return ((y < 0) & ~abs(x).equals(1)).select(0, result)
    # Modulo 2ⁿ the powers of odd numbers repeat after 2ⁿ⁻², and those of even ones are long 0.
    signed, top = f"i{x.dtype.itemsize}", 2 ** (8 * x.dtype.itemsize - 1)
    y = (y < top).select(y, (y - top) | top // 2)
    return x.astype(signed).apply("pow", y.astype(signed)).astype(x.dtype)


def left_shift(x: Traced, y: Traced) -> Traced:
    places, fits = _places(y)
    return fits.select(x << places, 0)


def right_shift(x: Traced, y: Traced) -> Traced:
    places, fits = _places(y)
    return fits.select(x >> places, -(x < 0).astype(x.dtype))


def _places(y: Traced) -> tuple[Traced, Traced]:
    places = y & (8 * y.dtype.itemsize - 1)
    return places, places.equals(y)


def logaddexp(x: Traced, y: Traced) -> Traced:
    larger, gap = (x > y).select(x, y), -abs(x - y)
    return x.equals(y).select(x + log(2), larger + gap.apply("exp").apply("log1p"))


def logaddexp2(x: Traced, y: Traced) -> Traced:
    larger, gap = (x > y).select(x, y), -abs(x - y)
    return x.equals(y).select(x + 1, larger + gap.apply("exp2").apply("log1p") / log(2))


def heaviside(x: Traced, at_zero: Traced) -> Traced:
    return x.equals(0).select(at_zero, isnan(x).select(x, (x > 0).astype(x.dtype)))


def nan_to_num(x: Traced, nan: Traced, high: Traced, low: Traced) -> Traced:
    return isnan(x).select(nan, isinf(x).select((x > 0).select(high, low), x))


def limits(x: Traced) -> tuple[float, float, float]:
    """The least normal number of a float's type, its precision, and its greatest number."""
    info = np.finfo(x.dtype)
    return float(info.tiny), float(info.eps), float(info.max)
