"""Sorting, searching and quantiles. They need whole lines, so they gather what is spread."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewise.api.asarray import asarray, on_host
from tilewise.api.numpy_like.axes import flip, listed, ravel
from tilewise.api.numpy_like.operands import (
    Axes,
    as_array,
    as_arrays,
    chosen_axes,
    one_of,
    shape_of,
    with_unit_axes,
)
from tilewise.api.shaping.arguments import axis_number, sortable_entries
from tilewise.api.shaping.indexing import check_positions
from tilewise.api.shaping.native import Work, by_library, sorting, spread_like, tiling_like
from tilewise.arrays.array import Array, holding, scalar_if_rank_0
from tilewise.dtypes import FLOAT64, kind_of, promote
from tilewise.errors import InvalidError
from tilewise.storage.compressed import ordering
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.points import check_count
from tilewise.structure.axis import as_integer

__all__ = [
    "argpartition",
    "argsort",
    "lexsort",
    "median",
    "nanmedian",
    "nanpercentile",
    "nanquantile",
    "partition",
    "percentile",
    "quantile",
    "searchsorted",
    "sort",
]

_KINDS = ("quicksort", "heapsort", "mergesort", "stable")
# How each method rounds a place between two elements.
_ROUNDINGS = {"linear": "", "midpoint": "", "lower": "floor", "higher": "ceil", "nearest": "rint"}


def sort(
    a: Any,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Array:
    """As ``numpy.sort``, with ``descending`` too. A distributed array is gathered for it."""
    return _arranged("sort", a, axis, _sorter("sort", kind, stable, descending), descending)


def argsort(
    a: Any,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> Array:
    """The positions that would ``sort`` an array, as a dense one."""
    return _arranged("argsort", a, axis, _sorter("argsort", kind, stable, descending))


def sort_method(
    a: Array, axis: int = -1, kind: str | None = None, *, stable: bool | None = None
) -> None:
    """Sort in place."""
    a[...] = sort(a, axis_number(axis, a.ndim), kind, stable=stable)


def partition(a: Any, kth: int | Sequence[int], axis: int | None = -1) -> Array:
    """A copy whose ``kth`` element is in its sorted place, with no greater one before it."""
    places, array = on_host(kth).tolist(), as_array(a)
    if sortable_entries(array):
        extent = array.size if axis is None else array.shape[axis_number(axis, array.ndim)]
        check_positions(np.array([as_integer(n, "kth") for n in np.ravel(places)]), extent)
    return _arranged(
        "partition", array, axis, lambda library, x, n: library.partition(x, places, n)
    )


def argpartition(a: Any, kth: int | Sequence[int], axis: int | None = -1) -> Array:
    """The positions that would ``partition`` an array."""
    places = on_host(kth).tolist()
    return _arranged(
        "argpartition", a, axis, lambda library, x, n: library.argpartition(x, places, n)
    )


def _sorter(name: str, kind: str | None, stable: bool | None, descending: bool) -> Work:
    if kind is not None and stable is not None:
        raise InvalidError(f"{name} takes stable= or kind=, not both")
    kind = None if kind is None else one_of(kind, _KINDS, "the kind of sort")
    chosen = "stable" if stable or kind in ("mergesort", "stable") else None

    def work(library: Any, x: Any, axis: int) -> Any:
        function = getattr(library, name)
        if not descending:
            return function(x, axis, chosen)
        # Reversed before and after, equal elements keep their order.
        found = library.flip(function(library.flip(x, axis), axis, chosen), axis)
        return found if name == "sort" else x.shape[axis] - 1 - found

    return work


def _arranged(name: str, a: Any, axis: int | None, work: Work, descending: bool = False) -> Array:
    array = ravel(a) if axis is None else as_array(a)
    number = axis_number(0 if axis is None else axis, array.ndim)
    if not name.startswith("arg") and (own := sortable_entries(array)):
        rising = holding(own.holding(ordering.sorted_along(own.entries, [number])))
        return flip(rising, number).copy() if descending else rising
    along = sorting(lambda library, x: work(library, x, number))
    found = by_library(name, along, array, tiling=tiling_like(array, number))
    if not name.startswith("arg"):
        found = asarray(found, array.dtype, sparse=array.sparse, copy=None)
    return spread_like(found, array)


def lexsort(keys: Any) -> Array:
    """The positions that sort vectors by the last of them, then by the one before, and so on."""
    rows = listed(keys)
    if any(row.ndim != 1 or row.shape != rows[0].shape for row in rows):
        raise InvalidError("lexsort takes one or more vectors of one length")

    # A stable sort for each key, since a stack of them would round integers beside floats.
    def work(library: Any, first: Any, *others: Any) -> Any:
        order = library.argsort(first, kind="stable")
        for key in others:
            order = order[library.argsort(key[order], kind="stable")]
        return order

    found: Array = by_library("lexsort", sorting(work), *rows)
    return found


def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Array:
    """As ``numpy.searchsorted``: where each of ``v`` would go in a sorted vector."""
    line, values = as_arrays([a, v])
    one_of(side, ("left", "right"), "the side")
    if line.ndim != 1:
        raise InvalidError(f"searchsorted takes a vector, not shape {line.shape}")
    if sorter is not None:
        if shape_of(sorter) != line.shape:
            raise InvalidError(f"the sorter must have shape {line.shape}, not {shape_of(sorter)}")
        line = line.take(sorter)
    found = by_library(
        "searchsorted",
        lambda library, x, wanted: library.searchsorted(x, wanted, side),
        line,
        values,
        tiling=tiling_like(values),
    )
    return spread_like(found, values)


def quantile(
    a: Any, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """As ``numpy.quantile``, by the method "linear", "lower", "higher", "nearest" or "midpoint"."""
    return _quantiles(a, q, 1, axis, method, keepdims, skips_nan=False)


def nanquantile(
    a: Any, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """As ``quantile``, of the elements that are not NaN."""
    return _quantiles(a, q, 1, axis, method, keepdims, skips_nan=True)


def percentile(
    a: Any, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """As ``quantile``, with ``q`` from 0 to 100."""
    return _quantiles(a, q, 100, axis, method, keepdims, skips_nan=False)


def nanpercentile(
    a: Any, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """As ``percentile``, of the elements that are not NaN."""
    return _quantiles(a, q, 100, axis, method, keepdims, skips_nan=True)


def median(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The ``quantile`` of one half."""
    return quantile(a, 0.5, axis, keepdims=keepdims)


def nanmedian(a: Any, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The median of the elements that are not NaN."""
    return nanquantile(a, 0.5, axis, keepdims=keepdims)


def _quantiles(
    a: Any, q: Any, whole: int, axis: Axes, method: str, keepdims: bool, skips_nan: bool
) -> Array:
    array, given = as_array(a), on_host(q)
    axes = chosen_axes(axis, array.ndim)
    if array.dtype.kind == "c":
        raise InvalidError("complex numbers have no quantiles")
    if kind_of(given.dtype) not in "biuf" or not ((given >= 0) & (given <= whole)).all():
        raise InvalidError(f"q must lie from 0 to {whole}")
    one_of(method, _ROUNDINGS, "the method")
    dtype = array.dtype if kind_of(array.dtype) == "f" else FLOAT64
    dtype = dtype if type(q) in (int, float) else promote([dtype, (given / whole).dtype])
    dtype = array.dtype if _ROUNDINGS[method] else dtype
    kept = [n for n in range(array.ndim) if n not in axes]
    shape = [array.shape[n] for n in kept]
    length = int(np.prod([array.shape[n] for n in axes]))
    if not length and kind_of(dtype) != "f":
        raise InvalidError(f"no elements have no {method} quantile")

    def of_lines(library: Any, missing: Any, take: Callable[[Any], Any]) -> Any:
        shares = library.asarray(given.reshape(1, -1).astype(FLOAT64) / whole)
        found = _between(library, take, shares * library.maximum(length - 1 - missing, 0), method)
        if not skips_nan and found.dtype.kind == "f":
            found = library.where(missing, np.nan, found)
        return found.T.reshape((*given.shape, *shape))

    # CuPy's own quantiles take no heed of NaN.
    def work(library: Any, x: Any) -> Any:
        if not length:
            return library.full((*given.shape, *shape), np.nan)
        # CuPy sorts a vector ten times as fast as a matrix of one row.
        lines = x.transpose(*kept, *axes).reshape(-1, length).squeeze()
        lines = library.sort(lines if length > 1 else lines[..., None]).reshape(-1, length)
        missing = library.isnan(lines if skips_nan else lines[:, -1:]).sum(1, keepdims=True)
        return of_lines(library, missing, partial(library.take_along_axis, lines, axis=1))

    if own := sortable_entries(array):
        check_count(array.size // length * given.size)
        with np.errstate(all="ignore"):
            values = of_lines(np, *_sparse_lines(ordering.sorted_along(own.entries, axes), length))
        found = asarray(values, device=array.device, distribution="replicated")
    else:
        found = by_library("quantile", sorting(work), array)
    result = scalar_if_rank_0(found.astype(dtype, copy=False))
    return with_unit_axes(result, [given.ndim + n for n in axes]) if keepdims else result


def _sparse_lines(entries: Entries, length: int) -> tuple[Any, Callable[[Any], Any]]:
    """The number of NaN in each line, and a function that takes elements from each."""
    keys, values = entries.points.keys, ordering.on_host(entries)
    count = int(np.prod(entries.points.shape)) // length
    missing = np.bincount(keys[np.isnan(values)] // length, minlength=count)
    keys, values = np.append(keys, count * length), np.append(values, np.zeros(1, values.dtype))

    def take(places: Any) -> Any:
        wanted = places + length * np.arange(count)[:, None]
        nearest = keys.searchsorted(wanted)
        return values[np.where(keys[nearest] == wanted, nearest, -1)]

    return missing[:, None], take


def _between(library: Any, take: Callable[[Any], Any], place: Any, method: str) -> Any:
    """The values at places in sorted lines, which may lie between two elements."""
    if rounding := _ROUNDINGS[method]:
        return take(getattr(library, rounding)(place).astype(np.int64))
    low, high = (take(end(place).astype(np.int64)) for end in (library.floor, library.ceil))
    weight = 0.5 if method == "midpoint" else place % 1
    return library.where(low == high, low, low * (1 - weight) + high * weight)
