"""Results whose size depends on the values. They gather what is spread, and every rank gets them.

Of a sparse array they read only what it stores.
"""

from typing import Any, NamedTuple

import numpy as np

from tilewise.api.asarray import asarray
from tilewise.api.creation import zeros
from tilewise.api.numpy_like.axes import ravel, stack
from tilewise.api.numpy_like.operands import as_array, as_arrays, computed, indexed, names_of
from tilewise.api.numpy_like.stored import entries, stores_less
from tilewise.api.shaping.arguments import axis_number, compressed
from tilewise.api.shaping.native import by_library, sorting, spread_like, tiling_like
from tilewise.arrays.array import Array, holding
from tilewise.dtypes import is_bfloat16
from tilewise.errors import InvalidError
from tilewise.storage.compressed.values import whole
from tilewise.structure.axis import as_integer

__all__ = [
    "argwhere",
    "bincount",
    "flatnonzero",
    "isin",
    "nonzero",
    "unique",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
]


class UniqueAllResult(NamedTuple):
    """What ``unique_all`` gives."""

    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    """What ``unique_counts`` gives."""

    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    """What ``unique_inverse`` gives."""

    values: Array
    inverse_indices: Array


def nonzero(a: Any) -> tuple[Array, ...]:
    """For each axis, the positions of the elements that are not zero, in row-major order."""
    array = as_array(a)
    if not array.ndim:
        raise InvalidError("an array of rank 0 has no positions; use atleast_1d first")
    if stores_less(array):
        return entries(array, "nonzero")[:-1]
    found: tuple[Array, ...] = by_library("nonzero", lambda _, x: x.nonzero(), array)
    return found


def flatnonzero(a: Any) -> Array:
    """The positions of the elements that are not zero, in the flattened array."""
    array = as_array(a)
    if not stores_less(array):
        return nonzero(ravel(array))[0]
    if array.size >= 2**63:
        raise InvalidError("positions in this array do not fit in int64; use nonzero")
    flat, *others = nonzero(array)
    for positions, extent in zip(others, array.shape[1:], strict=True):
        flat = computed(indexed(flat) * extent + indexed(positions), names_of(1))
    return flat


def argwhere(a: Any) -> Array:
    """The positions of the elements that are not zero, as a matrix with a row for each."""
    array = as_array(a)
    if not array.ndim:
        return argwhere(ravel(array))[:, :0]
    rows: Array = stack(nonzero(array), 1)
    return rows


def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
) -> Any:
    """As ``numpy.unique``. Distinct slices along an ``axis`` are found on the host."""
    array = as_array(ar)
    number = None if axis is None else axis_number(axis, array.ndim)
    absent, source = 0, array
    if stores_less(array) and not (return_index or return_inverse) and axis is None:
        source = entries(array, "unique")[-1]
        absent = array.size - source.size

    def work(library: Any, x: Any) -> Any:
        x = library.concatenate([x, library.zeros(1, x.dtype)]) if absent else x
        flags = return_index, return_inverse, return_counts
        found = library.unique(x, *flags, axis=number, equal_nan=equal_nan)
        if absent and return_counts:
            return found[0], found[1] + (found[0] == 0) * (absent - 1)
        return found if any(flags) else [found]

    values, *others = by_library("unique", sorting(work), source, on_host=axis is not None)
    values = values.astype(array.dtype) if is_bfloat16(array.dtype) else values
    return (values, *others) if others else values


def unique_values(x: Any) -> Array:
    """The distinct elements; each NaN counts as one of them."""
    values: Array = unique(x, equal_nan=False)
    return values


def unique_counts(x: Any) -> UniqueCountsResult:
    """The distinct elements, and how often each stands."""
    return UniqueCountsResult(*unique(x, return_counts=True, equal_nan=False))


def unique_inverse(x: Any) -> UniqueInverseResult:
    """The distinct elements, and the positions that make the array from them again."""
    return UniqueInverseResult(*unique(x, return_inverse=True, equal_nan=False))


def unique_all(x: Any) -> UniqueAllResult:
    """All that ``unique`` can give."""
    return UniqueAllResult(*unique(x, True, True, True, equal_nan=False))


def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Array:
    """Whether each element is among ``test_elements``; with ``invert``, whether it is not."""
    array, among = as_arrays([element, test_elements])
    among = unique(among) if stores_less(among) else among
    if own := compressed(array):
        stored = isin(holding(own.entries.values), among, False, invert)._contents()
        if not isin(zeros((), array.dtype, device=array.device), among, False, invert):
            return holding(own.holding(own.entries._replace(values=whole(stored)).pruned()))

    def work(library: Any, x: Any, tests: Any) -> Any:
        if (common := np.result_type(x.dtype, tests.dtype)).kind == "c":
            # CuPy cannot compare complex numbers with those of another type.
            x, tests = x.astype(common, copy=False), tests.astype(common, copy=False)
        return library.isin(x, tests, assume_unique, invert)

    found = by_library("isin", sorting(work), array, among, tiling=tiling_like(array))
    return spread_like(asarray(found, sparse=array.sparse, copy=None), array)


def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Array:
    """How often each integer from 0 up stands in a vector, or the sum of its ``weights``.

    Weights are added on the host, since a GPU would add them in another order each time.
    """
    least = as_integer(minlength, "minlength")
    found: Array = by_library(
        "bincount",
        lambda library, *given: library.bincount(*given, minlength=least),
        *as_arrays([x] if weights is None else [x, weights]),
        on_host=weights is not None,
    )
    return found
