"""NumPy's other ways to move, add, drop and join axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise.api import shaping
from tilewise.api.numpy_like.indexing import read_directly
from tilewise.api.numpy_like.lists import Listed, as_indices
from tilewise.api.numpy_like.operands import (
    Axes,
    as_array,
    as_arrays,
    broadcast_shapes,
    chosen_axes,
    delivered,
    read_only,
    with_unit_axes,
)
from tilewise.api.numpy_like.sharing import root_of
from tilewise.api.shaping.arguments import axis_number, axis_numbers
from tilewise.arrays.array import Array
from tilewise.arrays.calls import InvalidTypeError
from tilewise.errors import InvalidError
from tilewise.runtime.tensor import Tensor
from tilewise.structure.axis import TileSpec, as_integer

__all__ = [
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "broadcast_arrays",
    "broadcast_to",
    "concat",
    "concatenate",
    "expand_dims",
    "flip",
    "fliplr",
    "flipud",
    "hstack",
    "matrix_transpose",
    "moveaxis",
    "permute_dims",
    "ravel",
    "reshape",
    "rot90",
    "squeeze",
    "stack",
    "swapaxes",
    "take",
    "transpose",
    "vstack",
]


def _spread_out(arguments: Sequence[Any]) -> Any:
    """``f(2, 3)`` and ``f((2, 3))`` mean the same."""
    return arguments[0] if len(arguments) == 1 else arguments


def transpose(a: Any, axes: Sequence[int] | None = None) -> Array:
    """A view whose axis ``n`` is axis ``axes[n]`` of ``a``; by default the axes are reversed."""
    return shaping.transpose(as_array(a), axes)


permute_dims = transpose


def matrix_transpose(x: Any) -> Array:
    """A view with the last two axes exchanged."""
    return swapaxes(x, -1, -2)


def broadcast_arrays(*args: Any) -> list[Array]:
    """Read-only views of arrays under their common shape."""
    arrays = as_arrays(args) if args else []
    shape = broadcast_shapes(*(a.shape for a in arrays))
    return [a if a.shape == shape else shaping.broadcast_to(a, shape) for a in arrays]


def broadcast_to(array: Any, shape: int | Sequence[int]) -> Array:
    """A read-only view that repeats an array along new leading axes and those of extent 1."""
    return shaping.broadcast_to(as_array(array), shape)


def transpose_method(a: Array, *axes: Any) -> Array:
    """A view with the axes in this order; by default reversed."""
    return shaping.transpose(a, _spread_out(axes) if axes else None)


def reshape_method(a: Array, *shape: Any, order: str = "C", copy: bool | None = None) -> Array:
    """The elements under another shape: a view if there is one, else a copy."""
    return reshape(a, _spread_out(shape), order, copy=copy)


def reshape(
    a: Any, shape: Any, order: str = "C", *, tiles: TileSpec = None, copy: bool | None = None
) -> Array:
    """The elements under another shape: a view if there is one, else a copy.

    There is one of a dense array in one piece, with strides that allow it. The copy of a sparse,
    special or spread array is read-only, since NumPy might give a view; ``copy=True`` gives one to
    write to, and ``copy=False`` raises. By default an axis that is neither joined nor divided keeps
    its ``tiles``.
    """
    if not isinstance(order, str) or order not in ("C", "F"):
        raise InvalidTypeError(f"tiles have no order {order!r}; give 'C' or 'F'")
    if order == "F":
        shape, tiles = (tuple(x)[::-1] if np.iterable(x) else x for x in (shape, tiles))
        return reshape(as_array(a).T, shape, tiles=tiles, copy=copy).T
    array = as_array(a)
    result = shaping.reshape(array, shape, tiles=tiles, copy=copy)
    if copy or root_of(result) is (root := root_of(array)):
        return result
    held = root._held()
    is_as_numpys = isinstance(held, Tensor) and not held.layout.sparse and held.spread is None
    return result if is_as_numpys else read_only(result)


def ravel(a: Any, order: str = "C") -> Array:
    """The elements as a vector: a view if there is one, else a copy."""
    return reshape(a, -1, order)


def flatten(a: Array, order: str = "C") -> Array:
    """A copy of the elements as a vector."""
    return reshape(a, -1, order, copy=True)


def take(a: Any, indices: Any, axis: int | None = None, out: Any = None) -> Any:
    """A copy of the elements at ``indices`` along an axis, or of the flattened array."""
    array = as_array(a)
    array = ravel(array) if axis is None and array.ndim != 1 else array
    number = axis_number(0 if axis is None else axis, array.ndim)
    chosen = (
        indices
        if type(indices) is np.ndarray and indices.dtype.kind == "i"
        else as_indices(indices, array)
    )
    if chosen.dtype.kind == "b":
        raise InvalidError("indices must be integers, not bool; for a mask use compress")
    found = read_directly(array, (slice(None),) * number + (chosen,))
    return delivered(Listed(array, number, [chosen]).read() if found is None else found, out)


def moveaxis(a: Any, source: int | Sequence[int], destination: int | Sequence[int]) -> Array:
    """A view with some axes in new places, and the others in their old order."""
    array = as_array(a)
    moved, places = (axis_numbers(axes, array.ndim) for axes in (source, destination))
    if len(moved) != len(places):
        raise InvalidError(f"axes {moved} cannot move to the places {places}")
    others = (n for n in range(array.ndim) if n not in moved)
    order = [moved[places.index(n)] if n in places else next(others) for n in range(array.ndim)]
    return array if moved == places else shaping.transpose(array, order)


def swapaxes(a: Any, axis1: int, axis2: int) -> Array:
    """A view with two axes exchanged."""
    array = as_array(a)
    i, j = axis_number(axis1, array.ndim), axis_number(axis2, array.ndim)
    return shaping.transpose(array, [{i: j, j: i}.get(n, n) for n in range(array.ndim)])


def squeeze(a: Any, axis: Axes = None) -> Array:
    """A view without some axes of extent 1; by default without any."""
    array = as_array(a)
    units = [n for n, extent in enumerate(array.shape) if extent == 1]
    dropped = units if axis is None else axis_numbers(axis, array.ndim)
    if not set(dropped) <= set(units):
        raise InvalidError(f"axes {dropped} of shape {array.shape} do not all have extent 1")
    return shaping.sliced(
        array, tuple(0 if n in dropped else slice(None) for n in range(array.ndim))
    )


def expand_dims(a: Any, axis: int | Sequence[int] = 0) -> Array:
    """A view with new axes of extent 1."""
    array = as_array(a)
    count = len(axis) if isinstance(axis, tuple | list | range) else getattr(axis, "size", 1)
    return with_unit_axes(array, axis_numbers(axis, array.ndim + count))


def atleast_1d(a: Any) -> Array:
    """The array, or a view of a number as a vector."""
    array = as_array(a)
    return with_unit_axes(array, range(1 - array.ndim))


def atleast_2d(a: Any) -> Array:
    """The array, or a view of a number or a vector as one row."""
    array = as_array(a)
    return with_unit_axes(array, range(2 - array.ndim))


def atleast_3d(a: Any) -> Array:
    """The array, or a view of its ``atleast_2d`` with a third axis."""
    array = atleast_2d(a)
    return with_unit_axes(array, range(array.ndim, 3))


def flip(m: Any, axis: Axes = None) -> Array:
    """A view that runs backwards along some axes; by default along all."""
    array = as_array(m)
    flipped = chosen_axes(axis, array.ndim)
    steps = (-1 if n in flipped else 1 for n in range(array.ndim))
    return shaping.sliced(array, tuple(slice(None, None, step) for step in steps))


def flipud(m: Any) -> Array:
    """A view that runs backwards along the first axis."""
    return flip(m, 0)


def fliplr(m: Any) -> Array:
    """A view that runs backwards along the second axis."""
    return flip(m, 1)


def rot90(m: Any, k: int = 1, axes: Sequence[int] = (0, 1)) -> Array:
    """A view turned by ``k`` right angles, from the first of two axes towards the second."""
    array = as_array(m)
    plane = axis_numbers(axes, array.ndim)
    if len(plane) != 2:
        raise InvalidError(f"a turn takes two axes, not {len(plane)}")
    turns = as_integer(k, "k") % 4
    flipped = flip(array, [(), plane[1:], plane, plane[:1]][turns])
    return swapaxes(flipped, *plane) if turns % 2 else flipped


def listed(arrays: Any) -> list[Array]:
    if not np.iterable(arrays) or not (given := list(arrays)):
        raise InvalidError("joining takes a list of one or more arrays")
    return given if set(map(type, given)) == {Array} else as_arrays(given)


def concatenate(arrays: Sequence[Any], axis: int | None = 0, out: Any = None) -> Any:
    """The arrays end to end along an axis, on which each keeps its tiles; for None, flattened."""
    return delivered(shaping.concatenate(listed(arrays), axis), out)


concat = concatenate


def stack(arrays: Sequence[Any], axis: int = 0, out: Any = None) -> Any:
    """Arrays of one shape along a new axis, on which each is a tile."""
    return delivered(shaping.stack(listed(arrays), axis), out)


def hstack(tup: Sequence[Any]) -> Array:
    """Join vectors end to end, and other arrays along their second axis."""
    given = listed(tup)
    parts = given if min(_ranks(given)) else list(map(atleast_1d, given))
    return shaping.concatenate(parts, int(parts[0].ndim > 1))


def vstack(tup: Sequence[Any]) -> Array:
    """Join along the first axis; vectors count as rows."""
    given = listed(tup)
    if (ranks := _ranks(given)) == {1}:
        return shaping.stack(given)
    return shaping.concatenate(given if min(ranks) > 1 else list(map(atleast_2d, given)))


def _ranks(arrays: list[Array]) -> set[int]:
    return {len(structure.shape) for structure in {a._structure for a in arrays}}
