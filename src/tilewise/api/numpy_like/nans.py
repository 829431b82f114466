"""Reductions that leave NaN out. Nothing is gathered or made dense for them."""

from functools import partial
from math import inf, nan
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewise.api.numpy_like import positions, reductions, scans
from tilewise.api.numpy_like.elementwise import fused
from tilewise.api.numpy_like.operands import Axes, as_array, as_real, computed, exact
from tilewise.api.numpy_like.reductions import Along, correction_of
from tilewise.api.shaping.arguments import axis_number
from tilewise.api.shaping.native import is_quicker_by_numpy
from tilewise.arrays.array import Array
from tilewise.arrays.expression import Expression
from tilewise.arrays.functions import applied
from tilewise.compute.scope import current
from tilewise.dtypes import arithmetic_type, as_dtype, kind_of, real_type
from tilewise.errors import InvalidError

__all__ = [
    "nanargmax",
    "nanargmin",
    "nancumprod",
    "nancumsum",
    "nanmax",
    "nanmean",
    "nanmin",
    "nanprod",
    "nanstd",
    "nansum",
    "nanvar",
]

_FEW = 2**21  # elements, times the threads that statements would have


def _is_exact(a: Array) -> bool:
    return kind_of(a.dtype) not in "fc"


def _replaced(x: Expression, fill: Any) -> Expression:
    return applied("where", applied("isnan", x), fill, x)


@exact
def _filled(a: Any, fill: Any) -> Array:
    array = as_array(a)
    # An absent element is no NaN, so it stays absent whatever the fill is.
    formula = (lambda x, y: _replaced(x, y).mask(x)) if array.sparse else _replaced
    result: Array = array if _is_exact(array) else fused(formula, [array, fill])
    return result


def _along(a: Any, axis: Axes, fill: float) -> Along:
    """NaN is replaced as the elements are read."""
    along = Along(a, axis)
    if not _is_exact(along.array):
        along.values = _replaced(along.values, fill)
    return along


def _count(a: Array, axis: Axes) -> Expression:
    """Of the elements that are not NaN, under the names of the axes that stay."""
    along = Along(a, axis)
    return along.length - along.stored(along.over("total", applied("isnan", along.values)))


def nansum(
    a: Any,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    keepdims: bool = False,
) -> Array:
    """The sum, with NaN as 0."""
    return reductions.accumulated("total", _along(a, axis, 0), dtype, out, keepdims)


def nanprod(
    a: Any,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    keepdims: bool = False,
) -> Array:
    """The product, with NaN as 1."""
    return reductions.accumulated("prod", _along(a, axis, 1), dtype, out, keepdims)


def nancumsum(
    a: Any, axis: int | None = None, dtype: DTypeLike | None = None, out: Any = None
) -> Array:
    """The running sum, with NaN as 0."""
    return scans.cumsum(_filled(a, 0), axis, dtype, out)


def nancumprod(
    a: Any, axis: int | None = None, dtype: DTypeLike | None = None, out: Any = None
) -> Array:
    """The running product, with NaN as 1."""
    return scans.cumprod(_filled(a, 1), axis, dtype, out)


def nanmin(a: Any, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Array:
    """The least element that is not NaN; NaN if all are."""
    return _extreme("min", _along(a, axis, inf), out, keepdims)


def nanmax(a: Any, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Array:
    """The greatest element that is not NaN; NaN if all are."""
    return _extreme("max", _along(a, axis, -inf), out, keepdims)


def _extreme(kind: positions.Extreme, along: Along, out: Any, keepdims: bool) -> Array:
    if _is_for_numpy(along):
        reduce = partial(getattr(np, f"f{kind}").reduce, axis=along.axes)
        return along.result(along.by_numpy(f"nan{kind}", reduce), out, keepdims)
    best = along.over(kind, along.values)
    if not _is_exact(along.array):
        best = applied("where", _count(along.array, along.axes) == 0, nan, along.stored(best))
    return along.result(best, out, keepdims)


def _is_for_numpy(along: Along) -> bool:
    """Whether NumPy's single thread is done before several statements would be."""
    a = along.array
    return a.dtype.kind == "f" and 0 < a.size * current().threads <= _FEW and is_quicker_by_numpy(a)


def nanargmin(a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Array:
    """The position of the first least element that is not NaN; an error if all are."""
    return _position("min", as_array(a), axis, out, keepdims)


def nanargmax(a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Array:
    """The position of the first greatest element that is not NaN; an error if all are."""
    return _position("max", as_array(a), axis, out, keepdims)


def _position(
    kind: positions.Extreme, a: Array, axis: int | None, out: Any, keepdims: bool
) -> Array:
    along, name = Along(a, axis), f"nanarg{kind}"
    number = None if axis is None else axis_number(axis, a.ndim)
    if _is_for_numpy(along):
        return along.result(
            along.by_numpy(name, partial(getattr(np, name), axis=number)), out, keepdims
        )
    found = positions.on_card(kind, a, number, skips_nan=True)
    if not _is_exact(a) and (
        computed(_count(a, axis) == 0, along.kept).any()
        if found is None
        else int(reductions.min(found)) < 0
    ):
        raise InvalidError(f"a slice holds nothing but NaN, so it has no {name}")
    if found is None:
        found = getattr(positions, f"arg{kind}")(_filled(a, inf if kind == "min" else -inf), axis)
    return along.result(found, out, keepdims)


def nanmean(
    a: Any,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    keepdims: bool = False,
) -> Array:
    """The mean of the elements that are not NaN."""
    along = _along(a, axis, 0)
    if _is_exact(along.array) or not along.length:
        return reductions.mean(along.array, axis, dtype, out, keepdims)
    wanted = along.array.dtype if dtype is None else as_dtype(dtype)
    total = along.stored(along.over("total", along.typed(arithmetic_type(wanted))))
    count = _count(along.array, axis)
    return along.result(applied("where", count, total / count, nan).astype(wanted), out, keepdims)


def nanvar(
    a: Any,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float | None = None,
) -> Array:
    """The variance of the elements that are not NaN."""
    return _variance(as_array(a), axis, dtype, out, correction_of(ddof, correction), keepdims, 1)


def nanstd(
    a: Any,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float | None = None,
) -> Array:
    """The square root of ``nanvar``."""
    return _variance(as_array(a), axis, dtype, out, correction_of(ddof, correction), keepdims, 0.5)


def _variance(
    a: Array, axis: Axes, dtype: Any, out: Any, ddof: float, keepdims: bool, power: float
) -> Array:
    if _is_exact(a):
        plain = reductions.var if power == 1 else reductions.std
        return plain(a, axis, dtype, out, ddof, keepdims)
    along, working = Along(a, axis), arithmetic_type(a.dtype)
    # The mean in place of each NaN changes neither the mean nor the sum of squares.
    filled = _filled(a, reductions.unlisted(nanmean(a, axis, working, keepdims=True)))
    squares = reductions.var(filled, axis, ddof=along.length - 1)._indexed(along.kept)
    freedom = _count(a, axis) - as_real(ddof, "ddof")
    variance = applied("where", freedom > 0, squares / freedom, nan)
    wanted = real_type(a.dtype) if dtype is None else as_dtype(dtype)
    return along.result((variance**power).astype(wanted), out, keepdims)
