"""Arrays cut into views, and put together from parts."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tilewise.api import shaping
from tilewise.api.numpy_like.axes import (
    atleast_2d,
    atleast_3d,
    concatenate,
    listed,
    ravel,
    take,
)
from tilewise.api.numpy_like.lists import host_indices
from tilewise.api.numpy_like.operands import (
    as_array,
    as_arrays,
    part_along,
    shape_of,
    with_unit_axes,
)
from tilewise.api.shaping.arguments import BadIndexError, axis_number
from tilewise.arrays.array import Array
from tilewise.errors import InvalidError, TooLargeError
from tilewise.structure.axis import MAX_TILES_PER_AXIS, as_integer

__all__ = [
    "append",
    "array_split",
    "block",
    "column_stack",
    "compress",
    "delete",
    "dstack",
    "hsplit",
    "split",
    "take_along_axis",
    "unstack",
    "vsplit",
]


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """As ``numpy.array_split``: views of the parts of an array along an axis."""
    array = as_array(ary)
    number = axis_number(axis, array.ndim)
    if shape_of(indices_or_sections):
        cuts = [0, *(as_integer(n, "a cut") for n in indices_or_sections), array.shape[number]]
    elif (count := as_integer(indices_or_sections, "the number of parts")) > 0:
        if count > MAX_TILES_PER_AXIS:
            raise TooLargeError(f"an array can be split into at most {MAX_TILES_PER_AXIS:,} parts")
        size, longer = divmod(array.shape[number], count)
        cuts = list(accumulate((size + (n < longer) for n in range(count)), initial=0))
    else:
        raise InvalidError(f"the number of parts must be positive, not {count}")
    return [part_along(array, number, slice(*ends)) for ends in pairwise(cuts)]


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """As ``array_split``, but a number of parts must divide the axis."""
    parts = array_split(ary, indices_or_sections, axis)
    if not shape_of(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise InvalidError(f"axis {axis} cannot be split into {len(parts)} equal parts")
    return parts


def hsplit(ary: Any, indices_or_sections: Any) -> list[Array]:
    """``split`` along the second axis, or along a vector."""
    return split(ary, indices_or_sections, int(as_array(ary).ndim > 1))


def vsplit(ary: Any, indices_or_sections: Any) -> list[Array]:
    """``split`` along the first axis of two or more."""
    if as_array(ary).ndim < 2:
        raise InvalidError("vsplit takes an array of two or more axes")
    return split(ary, indices_or_sections)


def unstack(x: Any, *, axis: int = 0) -> tuple[Array, ...]:
    """A view of each slice along an axis; the inverse of ``stack``."""
    array = as_array(x)
    number = axis_number(axis, array.ndim)
    return tuple(part_along(array, number, n) for n in range(array.shape[number]))


def append(arr: Any, values: Any, axis: int | None = None) -> Array:
    """A copy with ``values`` at the end of an axis, or of the flattened array."""
    joined: Array = concatenate([arr, values], axis)
    return joined


def column_stack(tup: Sequence[Any]) -> Array:
    """Join along the second axis; vectors count as columns."""
    return shaping.concatenate(listed(tup), 1, _as_columns)


def _as_columns(a: Array) -> Array:
    return a if a.ndim > 1 else atleast_2d(a).T


def dstack(tup: Sequence[Any]) -> Array:
    """Join along the third axis, which vectors and matrices get."""
    return shaping.concatenate(listed(tup), 2, atleast_3d)


def block(arrays: Any) -> Array:
    """Join nested lists of arrays: the innermost along the last axis, and so on outwards."""

    def leaves(nest: Any, depth: int) -> list[tuple[Any, int]]:
        if isinstance(nest, tuple) or (isinstance(nest, list) and not nest):
            raise InvalidError("block takes nested lists, none of them empty")
        if not isinstance(nest, list):
            return [(nest, depth)]
        return [leaf for item in nest for leaf in leaves(item, depth + 1)]

    values, depths = zip(*leaves(arrays, 0), strict=True)
    if len(set(depths)) > 1:
        raise InvalidError("all the blocks must lie equally deep in the lists")
    given = as_arrays(values)
    rank = max(depths[0], *(a.ndim for a in given))
    blocks = (with_unit_axes(a, range(rank - a.ndim)) for a in given)

    def joined(nest: Any, axis: int) -> Array:
        if not axis:
            return next(blocks)
        return shaping.concatenate([joined(item, axis + 1) for item in nest], axis)

    return joined(arrays, -depths[0]) if depths[0] else given[0].copy()


def compress(condition: Any, a: Any, axis: int | None = None, out: Any = None) -> Any:
    """A copy of the slices along an axis for which a vector of conditions holds."""
    mask = host_indices(as_array(condition).astype(bool))
    if mask.ndim != 1:
        raise InvalidError(f"the conditions must be a vector, not of shape {mask.shape}")
    return take(a, mask.nonzero()[0], axis, out)


def delete(arr: Any, obj: Any, axis: int | None = None) -> Array:
    """A copy without the slices that a position, a slice, a list or a mask picks along an axis."""
    array = ravel(arr) if axis is None else as_array(arr)
    number = axis_number(0 if axis is None else axis, array.ndim)
    dropped = obj if isinstance(obj, slice) else host_indices(obj)
    try:
        kept = np.delete(np.arange(array.shape[number]), dropped)
    except (IndexError, TypeError, ValueError) as error:
        raise BadIndexError(f"delete: {error}") from None
    found: Array = take(array, kept, number)
    return found


def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Array:
    """From each line along an axis, the elements at that line's own ``indices``."""
    array = ravel(arr) if axis is None else as_array(arr)
    number = axis_number(0 if axis is None else axis, array.ndim)
    chosen = indices if isinstance(indices, Array) else host_indices(indices)
    if chosen.ndim != array.ndim or chosen.dtype.kind not in "iu":
        raise InvalidError(f"indices must be integers, with {array.ndim} axes as the array has")
    key: list[Any] = list(np.indices(array.shape, sparse=True))
    key[number] = chosen
    found: Array = array[tuple(key)]
    return found
