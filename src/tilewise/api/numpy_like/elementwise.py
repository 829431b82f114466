"""Elementwise functions with broadcasting. Given an index expression, they return one."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import inf, pi
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewise.api.einsum import as_target
from tilewise.api.nested import with_inner_names
from tilewise.api.numpy_like.operands import as_array, as_arrays, broadcast, names_of, read_only
from tilewise.api.numpy_like.queries import finfo, result_type
from tilewise.api.numpy_like.sets import nonzero
from tilewise.arrays.array import Array, nested_of, result_of
from tilewise.arrays.expression import Expression, as_expression, is_number
from tilewise.arrays.functions import applied
from tilewise.dtypes import FLOAT16, DType, as_dtype, kind_of, promote, stand_in
from tilewise.errors import InvalidError
from tilewise.notation.form import Form, Names
from tilewise.runtime.tensor import Tensor
from tilewise.storage.compressed.storage import Compressed
from tilewise.storage.symmetric.storage import Symmetric
from tilewise.structure.axis import as_integer

__all__ = [
    "allclose",
    "angle",
    "array_equal",
    "clip",
    "divmod",
    "imag",
    "isclose",
    "nan_to_num",
    "real",
    "round",
    "where",
]

_FROM_VALUES = (Tensor, Compressed, Symmetric)  # the kinds whose statements need only those
# The functions whose statements do not depend on the values of their numbers.
_ARITHMETIC, _ANY_NUMBER = frozenset(["add", "subtract", "multiply", "divide"]), (1.0, "")


def fused(formula: Callable[..., Expression], operands: Sequence[Any], out: Any = None) -> Any:
    """``formula`` of the operands in one pass, or unevaluated if they are expressions."""
    if Expression in map(type, operands):
        if out is not None:
            raise InvalidError('an expression takes no out=; assign it, as in C["i,j"] = …')
        return formula(*map(as_expression, operands))
    target = None if out is None else as_target(out)
    terms, left = broadcast(operands, None if target is None or target._is_empty else target)
    result = Array() if target is None else target
    if any(map(nested_of, operands)):
        terms, left = with_inner_names(terms, left)
    result._evaluate(left, formula(*terms))
    return result if out is None else out


def elementwise(
    name: str, *operands: Any, out: Any = None, where: Any = True, dtype: DTypeLike | None = None
) -> Any:
    """One of NumPy's ufuncs, with their common keywords."""
    is_plain = out is None and where is True and dtype is None
    if is_plain and (result := _without_broadcasting(name, operands)) is not None:
        return result
    formula: Callable[..., Expression] = partial(applied, name)
    if name in ("add", "subtract") and dtype is None and where is True:
        for n, x in enumerate(operands[:2]):
            is_negated = n > 0 and name != "add"
            if (own := _type_if_kept(x, operands[1 - n], is_negated)) is not None:
                return fused(partial(_converted, own, is_negated), [x], out)
    if dtype is not None:
        formula = _in_type(name, operands, as_dtype(dtype))
    if name == "power" and (dtype is None or as_dtype(dtype).kind == "i"):
        _refuse_negative_powers(*operands)
    if where is True:
        return fused(formula, operands, out)
    if out is None:
        raise InvalidError("where= needs out=, for the values that it leaves as they are")
    return fused(
        lambda mask, old, *terms: applied("where", mask, formula(*terms), old),
        (where, as_target(out), *operands),
        out,
    )


def _type_if_kept(x: Any, addend: Any, is_negated: bool) -> DType | None:
    """That of the sum, if this adds 0 to a sparse array, which must not fill it."""
    if not isinstance(x, Array) or x._is_empty or not x.sparse:
        return None
    if not isinstance(addend, int | float | complex | np.number) or addend:
        return None
    # Negating gives -0.0 where 0 - x gives 0.0, so only a symmetry is worth that.
    if x.dtype.kind == "b" or (is_negated and not (x.rule or x.symmetries)):
        return None
    return result_type(x, addend)


def _converted(dtype: DType, is_negated: bool, x: Expression) -> Expression:
    return -x.astype(dtype) if is_negated else x.astype(dtype)


def _without_broadcasting(name: str, operands: Sequence[Any]) -> Array | None:
    """The commonest case, in which no shapes have to be fitted: arrays of one shape or of rank 0,
    and Python's numbers. None for any other."""
    values, numbers, terms, common = [], [], list[Any](), ()
    for x in operands:
        if isinstance(x, Array) and isinstance(value := x._value, _FROM_VALUES):
            if (shape := value.structure.shape) and common and shape != common:
                return None
            values.append(value)
            terms.append(len(shape))
            common = shape or common  # type: ignore[assignment]
        elif type(x) in (float, int, complex):
            numbers.append(x)
            terms.append(_ANY_NUMBER if name in _ARITHMETIC else (x, repr(x)))
        else:
            return None
    if not values or (numbers and name in ("add", "subtract") and values[0].structure.sparse):
        return None
    if name == "power" and isinstance(terms[-1], int) and values[-1].dtype.kind == "i":
        return None
    form, left, scalars = _statement(name, *terms)
    return result_of(form, left, values, *(numbers if name in _ARITHMETIC else scalars))


@lru_cache(maxsize=1024)
def _statement(name: str, *terms: int | tuple[complex, str]) -> tuple[Form, Names, tuple[Any, ...]]:
    """A term is an array's rank, or a number and its text, which tells 0 from 0.0 and -0.0."""
    ranks = [x for x in terms if isinstance(x, int)]
    given = [Array()._indexed(names_of(x)) if isinstance(x, int) else x[0] for x in terms]
    value = applied(name, *given)
    return value._form, names_of(max(ranks)), value._scalars


def _in_type(name: str, operands: Sequence[Any], dtype: DType) -> Callable[..., Expression]:
    """The function for ``dtype=``. NumPy tells to which types the operands are converted first."""

    def type_of(x: Any) -> Any:
        if isinstance(x, Expression):
            return stand_in(dtype)
        return type(x) if type(x) in (int, float, complex) else stand_in(as_array(x).dtype)

    given, unknown = tuple(map(type_of, operands)), (None,) * len(operands)
    try:
        loop = getattr(np, name).resolve_dtypes(
            (*given, None), signature=(*unknown, stand_in(dtype))
        )
    except TypeError as error:
        raise InvalidError(
            f"{name} cannot give {dtype} from these operands (NumPy's same_kind rule): {error}"
        ) from None
    if dtype.kind == "b" and name not in ("add", "multiply", "minimum", "maximum"):
        return lambda *terms: applied(name, *terms).astype(dtype)
    types = [dtype if own == FLOAT16 else own for own in loop]
    return lambda *terms: applied(name, *map(Expression.astype, terms, types))


def _refuse_negative_powers(base: Any, exponent: Any) -> None:
    """The planner refuses a negative number; an array of exponents has to be read."""
    if is_number(exponent) or Expression in (type(base), type(exponent)):
        return
    base, exponent = as_arrays([base, exponent], keep_numbers=True)
    own = base.dtype if isinstance(base, Array) else np.result_type(base)
    is_integer = exponent.dtype.kind == promote([own, exponent.dtype]).kind == "i"
    if is_integer and exponent.size and exponent.min().item() < 0:
        raise InvalidError("integers cannot be raised to negative integer powers")


def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    """``x`` where ``condition`` holds, else ``y``; with neither, the ``nonzero`` positions."""
    if x is None and y is None:
        return nonzero(condition)
    return elementwise("where", condition, x, y)


def real(x: Any) -> Any:
    """The real parts: a view of a real array, and a read-only copy from a complex one."""
    if not isinstance(x, Array) or x.dtype.kind == "c":
        return _part("real", x)
    return x if nested_of(x) else x[...]


def imag(x: Any) -> Any:
    """The imaginary parts, as a read-only copy."""
    return _part("imag", x)


def _part(name: str, x: Any) -> Any:
    part = elementwise(name, x)
    return read_only(part) if isinstance(part, Array) and not nested_of(part) else part


def angle(z: Any, deg: bool = False) -> Any:
    """The argument of each complex number."""

    def formula(x: Expression) -> Expression:
        radians = applied("arctan2", x.imag, x.real)
        return radians * (180 / pi) if deg else radians

    return fused(formula, [z])


def divmod(x: Any, y: Any) -> tuple[Any, Any]:
    """``x // y`` and ``x % y``."""
    return elementwise("floor_divide", x, y), elementwise("remainder", x, y)


def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    """``a`` held between two bounds, either of which may be None."""
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise InvalidError("clip takes each bound once: min is a_min, and max is a_max")
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if not isinstance(a, Expression) and not is_number(a):
        a = as_arrays([a, *(bound for bound in (low, high) if isinstance(bound, Array))])[0]
    if isinstance(a, Array) and a.dtype.kind in "iu":
        # A Python integer beyond the type's range binds nothing.
        low = None if type(low) is int and low < np.iinfo(a.dtype).min else low
        high = None if type(high) is int and high > np.iinfo(a.dtype).max else high
    bounds = {name: x for name, x in (("maximum", low), ("minimum", high)) if x is not None}

    def formula(value: Expression, *limits: Expression) -> Expression:
        for name, limit in zip(bounds, limits, strict=True):
            value = applied(name, value, limit)
        return value

    return fused(formula, [a, *bounds.values()], out)


def round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    """To a number of decimal places, halves to even."""
    places = as_integer(decimals, "decimals")
    a = a if isinstance(a, Expression) else as_array(a)
    is_whole = isinstance(a, Array) and a.dtype.kind in "iu"
    scale = 10.0 ** abs(places) if abs(places) < 309 else inf

    def formula(x: Expression) -> Expression:
        if places < 0:
            rounded = applied("rint", x / scale) * scale
            return rounded.astype(a.dtype) if is_whole else rounded
        if is_whole:
            return x
        return applied("rint", x * scale) / scale if places else applied("rint", x)

    return fused(formula, [a], out)


def nan_to_num(
    x: Any, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Array:
    """A copy with numbers for NaN and the infinities; by default 0 and the type's extremes."""
    a = as_array(x)
    if kind_of(a.dtype) not in "fc":
        return a.copy()
    most = finfo(a.dtype).max
    high, low = most if posinf is None else posinf, -most if neginf is None else neginf
    result: Array = elementwise("nan_to_num", a, *_reals(nan, high, low))
    return result


def _reals(*values: Any) -> tuple[Any, ...]:
    for value in values:
        if not isinstance(value, Expression) and np.iscomplexobj(
            value if is_number(value) else as_array(value)
        ):
            raise InvalidError(f"this argument must be real, not {value!r}")
    return values


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    """Whether ``|a - b| <= atol + rtol·|b|``; infinities are close to themselves."""
    return fused(
        lambda *terms: ~applied("is_apart", *terms), [a, b, *_reals(rtol, atol), equal_nan]
    )


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> bool:
    """Whether all elements are close, as ``isclose`` has it."""
    return _none(partial(applied, "is_apart"), [a, b, *_reals(rtol, atol), equal_nan])


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    """Whether the shapes and all elements are equal."""
    a, b = as_arrays([a1, a2])
    return a.shape == b.shape and _none(partial(_differ, equal_nan), [a, b])


def _differ(equal_nan: bool, x: Expression, y: Expression) -> Expression:
    differ = applied("not_equal", x, y)
    return differ & ~(applied("isnan", x) & applied("isnan", y)) if equal_nan else differ


def _none(test: Callable[..., Expression], operands: Sequence[Any]) -> bool:
    terms, left = broadcast(operands)
    found = test(*terms)
    return not (found.keep(",".join(left)) if left else found).sum()
