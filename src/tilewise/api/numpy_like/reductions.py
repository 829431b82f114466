"""Reductions along axes. Over all they give an array of rank 0, which stays on its device."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewise.api.numpy_like.operands import (
    Axes,
    as_array,
    as_arrays,
    as_real,
    chosen_axes,
    computed,
    delivered,
    names_of,
    widened,
    with_unit_axes,
)
from tilewise.api.shaping.arguments import compressed
from tilewise.api.shaping.native import by_library
from tilewise.arrays.array import Array, holding, warn_if_imaginary_is_lost
from tilewise.arrays.expression import Expression
from tilewise.arrays.functions import applied
from tilewise.dtypes import (
    BOOL,
    COMPLEX128,
    FLOAT64,
    DType,
    arithmetic_type,
    as_dtype,
    kind_of,
    promote,
    real_type,
    sum_type,
)
from tilewise.errors import InvalidError
from tilewise.notation.form import SCALAR, Form, Kind, Names
from tilewise.storage.compressed import tiled

__all__ = [
    "all",
    "any",
    "average",
    "count_nonzero",
    "max",
    "mean",
    "min",
    "prod",
    "ptp",
    "std",
    "sum",
    "var",
]


class Along:
    """An array, and the axes that a reduction takes away."""

    def __init__(self, a: Any, axis: Axes) -> None:
        self.array = a = as_array(a)
        shape = a.shape
        self.axes, self._names = chosen_axes(axis, len(shape)), names_of(len(shape))
        self.kept = tuple([name for n, name in enumerate(self._names) if n not in self.axes])
        self.length = math.prod(map(shape.__getitem__, self.axes))
        self.values = self.array._indexed(self._names)

    def typed(self, dtype: DType) -> Expression:
        if dtype == (own := self.array.dtype):
            return self.values
        warn_if_imaginary_is_lost(own, dtype)
        return self.values.astype(dtype)

    def over(self, kind: Kind, values: Expression, axes: Sequence[int] | None = None) -> Expression:
        names = map(self._names.__getitem__, self.axes if axes is None else axes)
        return values._wrap(kind, tuple(names))

    def stored(self, values: Expression) -> Expression:
        """A reduction's values, computed once for use in a later statement."""
        return unlisted(computed(values, self.kept))._indexed(self.kept)

    def by_numpy(self, name: str, reduce: Callable[[Any], Any]) -> Array:
        """For an array that ``is_quicker_by_numpy``."""
        kept = tuple([x for n, x in enumerate(self.array.axes) if n not in self.axes])
        found: Array = by_library(name, lambda _, x: reduce(x), self.array, tiling=lambda _: kept)
        return found

    def result(self, values: Expression | Array, out: Any = None, keepdims: bool = False) -> Array:
        result = values if isinstance(values, Array) else computed(values, self.kept)
        if keepdims:
            # A view of special storage would be slow or read-only, and the result is nobody's.
            view = with_unit_axes(result, self.axes)
            result = view if result._storage is None else view.copy()
        final: Array = delivered(result, out)
        return final


def sum(
    a: Any,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    keepdims: bool = False,
) -> Array:
    """The sum. Booleans and integers are added in 64 bits."""
    return accumulated("total", Along(a, axis), dtype, out, keepdims)


def prod(
    a: Any,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    keepdims: bool = False,
) -> Array:
    """The product. Booleans and integers are multiplied in 64 bits."""
    return accumulated("prod", Along(a, axis), dtype, out, keepdims)


def accumulated(
    kind: Kind, along: Along, dtype: DTypeLike | None, out: Any, keepdims: bool
) -> Array:
    wanted = widened(sum_type(along.array.dtype), out) if dtype is None else as_dtype(dtype)
    total = along.over(kind, along.typed(wanted))
    return along.result(
        total if wanted == sum_type(wanted) else total.astype(wanted), out, keepdims
    )


def min(a: Any, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Array:
    """The least element; NaN if there is one."""
    along = Along(a, axis)
    return along.result(along.over("min", along.values), out, keepdims)


def max(a: Any, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Array:
    """The greatest element; NaN if there is one."""
    along = Along(a, axis)
    return along.result(along.over("max", along.values), out, keepdims)


def any(a: Any, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Array:
    """Whether some element is not zero."""
    along = Along(a, axis)
    found = along.over("max" if along.length else "total", along.typed(BOOL))
    return along.result(found.astype(BOOL), out, keepdims)


def all(a: Any, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Array:
    """Whether no element is zero."""
    along = Along(a, axis)
    found = along.over("min" if along.length else "prod", along.typed(BOOL))
    return along.result(found.astype(BOOL), out, keepdims)


def count_nonzero(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """How many elements are not zero."""
    along = Along(a, axis)
    return along.result(along.over("total", along.typed(BOOL)), None, keepdims)


def mean(
    a: Any,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    keepdims: bool = False,
) -> Array:
    """The arithmetic mean; float64 for booleans and integers."""
    along = Along(a, axis)
    if not along.length:  # 0 / 0, which the absent entries of a compressed array would hide
        along = Along(plain(a), axis)
    wanted = widened(_inexact(along.array.dtype), out) if dtype is None else as_dtype(dtype)
    return along.result(_mean(along, arithmetic_type(wanted)).astype(wanted), out, keepdims)


def var(
    a: Any,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float | None = None,
) -> Array:
    """``Σ |a - mean|² / (count - ddof)``, in two passes so that a large mean costs no digits."""
    along, variance, wanted = _variance(a, axis, dtype, correction_of(ddof, correction))
    return along.result(variance.astype(wanted), out, keepdims)


def std(
    a: Any,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float | None = None,
) -> Array:
    """The square root of ``var``."""
    along, variance, wanted = _variance(a, axis, dtype, correction_of(ddof, correction))
    return along.result(applied("sqrt", variance).astype(wanted), out, keepdims)


def correction_of(ddof: float, correction: float | None) -> float:
    if correction is not None and ddof != 0:
        raise InvalidError("correction is another name for ddof; give only one")
    return ddof if correction is None else correction


def average(a: Any, axis: Axes = None, weights: Any = None, *, keepdims: bool = False) -> Array:
    """The mean with ``weights``, which have the shape of the array or of the axes."""
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    array, given = as_arrays([a, weights])
    along, names = Along(array, axis), names_of(array.ndim)
    if given.shape != array.shape:
        if axis is None or given.shape != tuple(array.shape[n] for n in along.axes):
            raise InvalidError(f"weights of shape {given.shape} do not fit shape {array.shape}")
        names = tuple(names[n] for n in along.axes)
    dtype = promote([_inexact(array.dtype), given.dtype])
    weight = given._indexed(names).astype(arithmetic_type(dtype))
    kept = tuple(name for name in along.kept if name in names)
    total = computed(along.over("total", weight), kept)
    if not all(total):
        raise InvalidError("the weights add up to zero")
    value = along.over("total", along.values * weight) / total._indexed(kept)
    return along.result(value.astype(dtype), None, keepdims)


def ptp(a: Any, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Array:
    """The greatest element less the least."""
    along = Along(a, axis)
    most, least = along.over("max", along.values), along.over("min", along.values)
    return along.result(along.stored(most) - along.stored(least), out, keepdims)


def _inexact(dtype: DType) -> DType:
    return dtype if kind_of(dtype) in "fc" else FLOAT64


def _divided(total: Expression, count: float) -> Expression:
    # Divided by 0, an absent tile would stay zero.
    return total / float(count) if count > 0 else (total + 0.0) / 0.0


def _mean(along: Along, dtype: DType) -> Expression:
    return _divided(along.over("total", along.typed(dtype)), along.length)


def _variance(
    a: Any, axis: Axes, dtype: DTypeLike | None, ddof: float
) -> tuple[Along, Expression, DType]:
    is_listed = compressed(a := as_array(a)) and a.size
    along, ddof = Along(a if is_listed else plain(a), axis), as_real(ddof, "ddof")
    own = _inexact(along.array.dtype)
    wanted = own if dtype is None else as_dtype(dtype)
    working = arithmetic_type(wanted if kind_of(wanted) == kind_of(own) else own)
    centre = along.stored(_mean(along, working))
    squares = applied("abs2", along.typed(working) - centre)
    total = along.over("total", squares.mask(along.values))
    if along.array.sparse:
        ones = Expression(Form("mask", (SCALAR, along.values._form)), (along.array,), (1,))
        absent = along.length - along.stored(along.over("total", ones)).astype(FLOAT64)
        total = along.stored(total) + applied("abs2", centre) * absent.astype(real_type(working))
    return (
        along,
        _divided(total, along.length - ddof),
        real_type(wanted) if dtype is None else wanted,
    )


def unlisted(a: Array) -> Array:
    """Dense, if it stores single elements: broadcast against others, those would all be listed."""
    return holding(tiled.as_dense(own.by_rows)) if (own := compressed(a)) else a


def plain(a: Any) -> Array:
    """Without special storage, so that its tiles can serve as a mask."""
    array = as_array(a)
    return array if array._storage is None else holding(array._contents())


def norm(
    x: Any,
    ord: float | str | None = None,
    axis: Axes = None,
    keepdims: bool = False,
    of_vectors: bool = False,
) -> Array:
    """The norms that need no singular values. With ``of_vectors``, all the axes count as one."""
    if ord is None and axis is None and not keepdims:
        a = as_array(x)
        return computed(Expression(_length(a.ndim, a.dtype), (a,)), ())
    along = Along(x, axis)
    ord = ord if ord is None or isinstance(ord, str) else as_real(ord, "the order of a norm")
    dtype, count = _inexact(along.array.dtype), 1 if of_vectors else len(along.axes)
    wide = along.typed(COMPLEX128 if dtype.kind == "c" else FLOAT64)
    if (ord is not None or axis is not None) and count not in (1, 2):
        raise InvalidError(f"a norm is taken along one axis or two, not {count}")
    if ord is None or (ord, count) in ((2, 1), ("fro", 2)):
        value = _euclidean(wide, tuple(names_of(along.array.ndim)[n] for n in along.axes))
    elif count == 2:
        value = _matrix_norm(along, abs(wide), ord)
    elif isinstance(ord, str):
        raise InvalidError(f"a vector has no norm of order {ord!r}")
    elif math.isinf(ord):
        value = along.over(_extreme(ord, along.length), abs(wide))
    elif ord == 0:
        value = along.over("total", wide != 0)
    else:
        value = along.over("total", abs(wide) ** ord) ** (1 / ord)
    return along.result(value.astype(real_type(dtype)), None, keepdims)


def _euclidean(values: Expression, names: Names) -> Expression:
    return applied("sqrt", applied("abs2", values)._wrap("total", names))


@lru_cache(maxsize=256)
def _length(rank: int, dtype: DType) -> Form:
    """The norm of all elements, which loops take again and again."""
    values, wide = Array()._indexed(names_of(rank)), COMPLEX128 if dtype.kind == "c" else FLOAT64
    value = _euclidean(values if dtype == wide else values.astype(wide), names_of(rank))
    return value.astype(real_type(_inexact(dtype)))._form


def _matrix_norm(along: Along, sizes: Expression, ord: float | str) -> Expression:
    if ord not in (1, -1, np.inf, -np.inf):
        raise InvalidError(f"a matrix norm's order is 'fro', 'nuc', ±1, ±2 or ±inf, not {ord!r}")
    summed, compared = along.axes if ord in (1, -1) else along.axes[::-1]
    kind = _extreme(float(ord), along.array.shape[compared])
    return along.over(kind, along.over("total", sizes, [summed]), [compared])


def _extreme(ord: float, length: int) -> Kind:
    """The greatest of no magnitudes is 0."""
    return "min" if ord < 0 else "max" if length else "total"
