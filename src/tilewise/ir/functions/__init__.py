"""The one table of elementwise functions: their types, where they vanish, and their programs."""

from collections.abc import Callable, Sequence
from functools import partial
from math import pi
from operator import and_, invert, methodcaller, or_, xor
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewise.dtypes import (
    BOOL,
    DType,
    WeakType,
    is_bfloat16,
    is_half,
    promote,
    real_type,
    stand_in,
)
from tilewise.errors import InvalidError
from tilewise.ir.functions import complex as cx
from tilewise.ir.functions import real
from tilewise.ir.functions.complex import mirrored, of_parts
from tilewise.tables.trace import Traced

Body: TypeAlias = Callable[..., Traced]
# Sets of arguments: where all those of one set are zero, so is the result.
Zeros: TypeAlias = tuple[tuple[int, ...], ...]
Nominal: TypeAlias = DType | WeakType

_NEVER: Zeros = ()
_FIRST: Zeros = ((0,),)
_BOTH: Zeros = ((0, 1),)
_EITHER: Zeros = ((0,), (1,))

COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
# The functions that give booleans, whatever they are given.
PREDICATES = (
    *COMPARISONS,
    *("logical_and", "logical_or", "logical_xor", "logical_not"),
    *("isnan", "isinf", "isfinite", "is_apart", "signbit"),
)
# Whether a function of zeros and given numbers vanishes is tried in these, since a number may
# round to 0 in one of them. bfloat16 has the range of float32.
PROBED_TYPES = ("int64", "float16", "float32", "float64")


class Function(NamedTuple):
    zeros: Zeros
    body: Body
    complex_body: Body | None = None  # if it differs

    def trace(self, *args: Traced) -> Traced:
        return ((args[0].kind == "c" and self.complex_body) or self.body)(*args)


def _math(op: str, zeros: Zeros, of_complex: cx.OfParts | None = None) -> Function:
    return Function(zeros, lambda x, *rest: x.apply(op, *rest), of_complex and of_parts(of_complex))


def _compare(op: str, x: Traced, y: Traced) -> Traced:
    return (cx.compare if x.kind == "c" else real.compare)(op, x, y)


def _in_either_part(test: Body) -> Body:
    return lambda x: test(x.real) | test(x.imag) if x.kind == "c" else test(x)


_equal, _less, _less_equal = (partial(_compare, op) for op in ("equal", "less", "less_equal"))
_isnan = _in_either_part(real.isnan)


def _isfinite(x: Traced) -> Traced:
    return real.isfinite(x.real) & real.isfinite(x.imag) if x.kind == "c" else real.isfinite(x)


def _is_apart(x: Traced, y: Traced, rtol: Traced, atol: Traced, equal_nan: Traced) -> Traced:
    """The opposite of ``isclose``, which unlike that is false where both are zero."""
    near = (abs(x - y) <= atol + rtol * abs(y)) & _isfinite(y)
    return ~(near | _equal(x, y) | (equal_nan & _isnan(x) & _isnan(y)))


def _complex_nan_to_num(z: Traced, *numbers: Traced) -> Traced:
    return cx.joined(real.nan_to_num(z.real, *numbers), real.nan_to_num(z.imag, *numbers))


# Under NumPy's names, where it has them.
FUNCTIONS: dict[str, Function] = {
    "equal": Function(_NEVER, _equal),
    "not_equal": Function(_BOTH, lambda x, y: ~_equal(x, y)),
    "less": Function(_BOTH, _less),
    "less_equal": Function(_NEVER, _less_equal),
    "greater": Function(_BOTH, lambda x, y: _less(y, x)),
    "greater_equal": Function(_NEVER, lambda x, y: _less_equal(y, x)),
    "where": Function(((0, 2), (1, 2)), Traced.select),
    "minimum": Function(_BOTH, lambda x, y: (_isnan(x) | _less_equal(x, y)).select(x, y)),
    "maximum": Function(_BOTH, lambda x, y: (_isnan(x) | _less_equal(y, x)).select(x, y)),
    "fmin": Function(_BOTH, lambda x, y: (_isnan(y) | _less_equal(x, y)).select(x, y)),
    "fmax": Function(_BOTH, lambda x, y: (_isnan(y) | _less_equal(y, x)).select(x, y)),
    "logical_and": Function(_EITHER, and_),
    "logical_or": Function(_BOTH, or_),
    "logical_xor": Function(_BOTH, xor),
    "logical_not": Function(_NEVER, invert),
    "bitwise_and": Function(_EITHER, and_),
    "bitwise_or": Function(_BOTH, or_),
    "bitwise_xor": Function(_BOTH, xor),
    "invert": Function(_NEVER, invert),
    "left_shift": Function(_FIRST, real.left_shift),
    "right_shift": Function(_FIRST, real.right_shift),
    "isnan": Function(_FIRST, _isnan),
    "isinf": Function(_FIRST, _in_either_part(real.isinf)),
    "isfinite": Function(_NEVER, _isfinite),
    "is_apart": Function(_BOTH, _is_apart),
    "nan_to_num": Function(_FIRST, real.nan_to_num, _complex_nan_to_num),
    "signbit": Function(_FIRST, real.signbit),
    "sign": Function(_FIRST, real.sign, of_parts(cx.sign)),
    "heaviside": Function(_BOTH, real.heaviside),
    "real": Function(_FIRST, lambda x: x.real),
    "imag": Function(_FIRST, lambda x: x.imag),
    "absolute": Function(_FIRST, abs),
    "fabs": Function(_FIRST, abs),
    "abs2": Function(_FIRST, methodcaller("apply", "abs2")),
    "square": Function(_FIRST, lambda x: x * x),
    "reciprocal": Function(_NEVER, real.reciprocal),
    "power": Function(_NEVER, real.power, cx.power),
    "float_power": Function(_NEVER, real.power, cx.power),
    "floor_divide": Function(_NEVER, real.floor_divide),
    "remainder": Function(_NEVER, real.remainder),
    "fmod": Function(_NEVER, real.fmod),
    "floor": Function(_FIRST, real.rounding("floor")),
    "ceil": Function(_FIRST, real.rounding("ceil")),
    "trunc": Function(_FIRST, real.rounding("trunc")),
    "rint": _math("rint", _FIRST, lambda x, y: (x.apply("rint"), y.apply("rint"))),
    "copysign": _math("copysign", _FIRST),
    "nextafter": _math("nextafter", _BOTH),
    "sqrt": _math("sqrt", _FIRST, cx.sqrt),
    "cbrt": _math("cbrt", _FIRST),
    "hypot": _math("hypot", _BOTH),
    "exp": _math("exp", _NEVER, cx.exp),
    "exp2": _math("exp2", _NEVER, cx.exp2),
    "expm1": _math("expm1", _FIRST, cx.expm1),
    "log": _math("log", _NEVER, cx.log),
    "log2": _math("log2", _NEVER, cx.log_to(2)),
    "log10": _math("log10", _NEVER, cx.log_to(10)),
    "log1p": _math("log1p", _FIRST, cx.log1p),
    "logaddexp": Function(_NEVER, real.logaddexp),
    "logaddexp2": Function(_NEVER, real.logaddexp2),
    "sin": _math("sin", _FIRST, mirrored(cx.sinh)),
    "cos": _math("cos", _NEVER, cx.cos),
    "tan": _math("tan", _FIRST, mirrored(cx.tanh)),
    "arcsin": _math("asin", _FIRST, cx.arcsin),
    "arccos": _math("acos", _NEVER, cx.arccos),
    "arctan": _math("atan", _FIRST, mirrored(cx.arctanh)),
    "arctan2": _math("atan2", _BOTH),
    "sinh": _math("sinh", _FIRST, cx.sinh),
    "cosh": _math("cosh", _NEVER, cx.cosh),
    "tanh": _math("tanh", _FIRST, cx.tanh),
    "arcsinh": _math("asinh", _FIRST, mirrored(cx.arcsin)),
    "arccosh": _math("acosh", _NEVER, cx.arccosh),
    "arctanh": _math("atanh", _FIRST, cx.arctanh),
    **dict.fromkeys(("deg2rad", "radians"), Function(_FIRST, lambda x: x * (pi / 180))),
    **dict.fromkeys(("rad2deg", "degrees"), Function(_FIRST, lambda x: x * (180 / pi))),
}

UFUNCS = tuple(name for name in FUNCTIONS if isinstance(getattr(np, name, None), np.ufunc))


def probed_type(dtype: DType) -> str:
    """The one of ``PROBED_TYPES`` that speaks for a type."""
    if dtype.kind in "biu":
        return "int64"
    return "float32" if is_bfloat16(dtype) else real_type(dtype).name


def signature(name: str, given: Sequence[Nominal]) -> tuple[DType, ...]:
    """The types to which NumPy converts the arguments, and then that of the result."""
    if name == "where":
        return (BOOL, *[promote(given[1:])] * 3)
    if name in ("real", "imag", "abs2"):
        return promote(given), real_type(promote(given))
    if name == "nan_to_num":
        return promote(given[:1]), *[real_type(promote(given[:1]))] * 3, promote(given[:1])
    if name == "is_apart":
        common = promote([*given[:2], WeakType.FLOAT])
        return common, common, real_type(common), real_type(common), BOOL, BOOL
    if name.startswith("logical"):
        return (BOOL,) * (len(given) + 1)
    if name in COMPARISONS and WeakType.INT in given and promote(given).kind in "iu":
        # A Python integer is compared by its value, even if the array's type cannot hold it.
        given = [np.dtype(np.int64) if t is WeakType.INT else t for t in given]
    plain = [BOOL if t is WeakType.BOOL else t for t in given]
    try:
        loop = getattr(np, name).resolve_dtypes(
            (*(t.value if isinstance(t, WeakType) else stand_in(t) for t in plain), None)
        )
        # NumPy chose float16 for bfloat16 too, which the two mixed outgrow.
        halves = [t for t in given if isinstance(t, np.dtype) and is_half(t)]
        if name == "nextafter" and is_half(loop[0]):
            raise TypeError("16-bit floats are computed in float32, whose steps are shorter")
        return tuple(promote(halves if halves and is_half(t) else [t]) for t in loop)
    except TypeError as error:
        types = " and ".join(str(promote([t])) for t in given)
        raise InvalidError(f"{name} is not defined for {types}") from error
