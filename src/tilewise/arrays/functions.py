"""NumPy's elementwise functions, applied to expressions."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tilewise.arrays.expression import Expression, as_expression, checked
from tilewise.arrays.traced import NeedsValues, TracedNumber
from tilewise.errors import InvalidError
from tilewise.ir.functions import COMPARISONS, FUNCTIONS, PROBED_TYPES, UFUNCS
from tilewise.notation.form import SCALAR, Form, Names

# The functions that have forms of their own, through which the planner sees.
_ARITHMETIC: dict[str, Callable[..., Expression]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "positive": operator.pos,
    "conjugate": Expression.conj,
}
SUPPORTED = (*_ARITHMETIC, *UFUNCS)  # of NumPy's ufuncs


def applied(name: str, *operands: Any) -> Expression:
    """The function of expressions and numbers."""
    args = [as_expression(operand) for operand in operands]
    if name in _ARITHMETIC:
        return _ARITHMETIC[name](*args)
    if name not in FUNCTIONS:
        raise InvalidError(f"tilewise has no elementwise function {name}")
    numbers = [_number(name, arg._scalars[0]) if arg._form is SCALAR else None for arg in args]
    if TracedNumber in map(type, numbers):
        return _of_traced_numbers(name, args)
    literals = tuple(_literal(x, n == 1 and name.endswith("power")) for n, x in enumerate(numbers))
    parts = tuple(
        Form("literal", (SCALAR,), (literal,)) if literal else arg._form
        for arg, literal in zip(args, literals, strict=True)
    )
    scalars = [arg._scalars if n is None else (n,) for arg, n in zip(args, numbers, strict=True)]
    return checked(
        Form("function", parts, (name, *_vanishing(name, literals, *numbers))),
        tuple(array for arg in args for array in arg._arrays),
        sum(scalars, ()),
        1 + max(arg._depth for arg in args),
    )


def _of_traced_numbers(name: str, args: Sequence[Expression]) -> Expression:
    """Their values would tell whether absent tiles stay so, and whether a power is refused."""
    arrays: tuple[Any, ...] = tuple(array for arg in args for array in arg._arrays)
    if any(x.sparse or x.dtype.kind in "biu" for x in arrays):
        raise NeedsValues
    form = Form("function", tuple(arg._form for arg in args), (name,))
    scalars = tuple(scalar for arg in args for scalar in arg._scalars)
    return checked(form, arrays, scalars, 1 + max(arg._depth for arg in args))


def _number(name: str, number: Any) -> Any:
    """Comparisons read a Python integer as int64, so a larger one needs a type that holds it."""
    if name not in COMPARISONS or type(number) is not int or -(2**63) <= number < 2**63:
        return number
    if 0 < number < 2**64:
        return np.uint64(number)
    # Twice the range of int64 keeps the number clear of integers that round to its ends.
    size = max(abs(number), 2**65) if abs(number) < 2**1023 else math.inf
    return np.float64(size if number > 0 else -size)


def _literal(number: Any, is_exponent: bool) -> str:
    """The text of a number that deserves a plan of its own."""
    if number is None or isinstance(number, complex | np.complexfloating):
        return ""
    if number == 0:
        return "0" if math.copysign(1, number) > 0 else ""
    # Integers to negative powers are refused, and only the planner knows the type.
    is_negative = isinstance(number, int | np.integer) and -(2**63) <= number < 0
    return repr(float(number)) if is_exponent and (is_negative or number in (2, 0.5, -1)) else ""


@lru_cache(maxsize=1024, typed=True)
def _vanishing(name: str, literals: Names, *numbers: Any) -> Names:
    """The types in which the function of these numbers is 0, with 0 in place of each None.

    ``literals`` only lets the cache tell 0.0 from -0.0.
    """
    if name not in UFUNCS or all(number is None for number in numbers):
        return ()
    return tuple(dtype for dtype in PROBED_TYPES if _vanishes(name, numbers, dtype))


def _vanishes(name: str, numbers: Sequence[Any], dtype: str) -> bool:
    args = [np.zeros(1, dtype) if number is None else number for number in numbers]
    try:
        with np.errstate(all="ignore"):
            return not getattr(np, name)(*args).any()
    except (TypeError, ValueError, OverflowError):
        return False
