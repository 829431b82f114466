"""The table's functions under their own names, spelled out so that type checkers see them."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

import numpy as _np

from tilewise.api.numpy_like import elementwise as _elementwise


def _ufunc(name: str) -> _Callable[..., _Any]:
    def unary(x: _Any, /, out: _Any = None, *, where: _Any = True, dtype: _Any = None) -> _Any:
        return _elementwise.elementwise(name, x, out=out, where=where, dtype=dtype)

    def binary(
        x1: _Any, x2: _Any, /, out: _Any = None, *, where: _Any = True, dtype: _Any = None
    ) -> _Any:
        return _elementwise.elementwise(name, x1, x2, out=out, where=where, dtype=dtype)

    function = unary if getattr(_np, name).nin == 1 else binary
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"``numpy.{name}`` of arrays, or of index expressions, where it fuses."
    return function


abs = absolute = _ufunc("absolute")
add = _ufunc("add")
acos = arccos = _ufunc("arccos")
acosh = arccosh = _ufunc("arccosh")
asin = arcsin = _ufunc("arcsin")
asinh = arcsinh = _ufunc("arcsinh")
atan = arctan = _ufunc("arctan")
atan2 = arctan2 = _ufunc("arctan2")
atanh = arctanh = _ufunc("arctanh")
bitwise_and = _ufunc("bitwise_and")
bitwise_or = _ufunc("bitwise_or")
bitwise_xor = _ufunc("bitwise_xor")
cbrt = _ufunc("cbrt")
ceil = _ufunc("ceil")
conj = conjugate = _ufunc("conjugate")
copysign = _ufunc("copysign")
cos = _ufunc("cos")
cosh = _ufunc("cosh")
deg2rad = _ufunc("deg2rad")
degrees = _ufunc("degrees")
true_divide = divide = _ufunc("divide")
equal = _ufunc("equal")
exp = _ufunc("exp")
exp2 = _ufunc("exp2")
expm1 = _ufunc("expm1")
fabs = _ufunc("fabs")
float_power = _ufunc("float_power")
floor = _ufunc("floor")
floor_divide = _ufunc("floor_divide")
fmax = _ufunc("fmax")
fmin = _ufunc("fmin")
fmod = _ufunc("fmod")
greater = _ufunc("greater")
greater_equal = _ufunc("greater_equal")
heaviside = _ufunc("heaviside")
hypot = _ufunc("hypot")
bitwise_invert = invert = _ufunc("invert")
isfinite = _ufunc("isfinite")
isinf = _ufunc("isinf")
isnan = _ufunc("isnan")
bitwise_left_shift = left_shift = _ufunc("left_shift")
less = _ufunc("less")
less_equal = _ufunc("less_equal")
log = _ufunc("log")
log10 = _ufunc("log10")
log1p = _ufunc("log1p")
log2 = _ufunc("log2")
logaddexp = _ufunc("logaddexp")
logaddexp2 = _ufunc("logaddexp2")
logical_and = _ufunc("logical_and")
logical_not = _ufunc("logical_not")
logical_or = _ufunc("logical_or")
logical_xor = _ufunc("logical_xor")
maximum = _ufunc("maximum")
minimum = _ufunc("minimum")
multiply = _ufunc("multiply")
negative = _ufunc("negative")
nextafter = _ufunc("nextafter")
not_equal = _ufunc("not_equal")
positive = _ufunc("positive")
pow = power = _ufunc("power")
rad2deg = _ufunc("rad2deg")
radians = _ufunc("radians")
reciprocal = _ufunc("reciprocal")
mod = remainder = _ufunc("remainder")
bitwise_right_shift = right_shift = _ufunc("right_shift")
rint = _ufunc("rint")
sign = _ufunc("sign")
signbit = _ufunc("signbit")
sin = _ufunc("sin")
sinh = _ufunc("sinh")
sqrt = _ufunc("sqrt")
square = _ufunc("square")
subtract = _ufunc("subtract")
tan = _ufunc("tan")
tanh = _ufunc("tanh")
trunc = _ufunc("trunc")
