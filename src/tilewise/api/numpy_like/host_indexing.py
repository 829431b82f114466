"""The commonest keys of a dense array on the host, which NumPy takes whole and checks itself.

Sorting out a key in Python takes longer than NumPy needs for ten thousand elements. Whatever is
unusual or wrong is declined, and the general route then serves it or says what is wrong with it.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.api.shaping.native import about_to_write, adopted, direct, on_numpy
from tilewise.arrays.array import Array, holding
from tilewise.runtime.tensor import Tensor
from tilewise.structure.axis import Tiling, default_tiling, make_tiling
from tilewise.structure.layout import Layout, dense_layout

# A tensor, the axes at which the arrays of a key begin and end, and those arrays.
Parsed: TypeAlias = tuple[Tensor, int, int, tuple[Any, ...]]

_ALL, _NUMBER = slice(None), dense_layout(())
_ONLY_INTEGERS = frozenset([int, np.int64, np.int32])
_LEAST_GRID, _BAND_BYTES = 2**12, 2**17
_size_of = attrgetter("size")
_REFUSALS = (IndexError, TypeError, ValueError, OverflowError, MemoryError)
# The kinds of element that take each of Python's numbers.
_TAKEN_BY = {bool: "biufc", int: "iufc", float: "fc", complex: "c"}


def read(a: Array, key: Any) -> Array | None:
    if not (parsed := _parsed(a, key)):
        return None
    tensor, axis, end, lists = parsed
    try:
        values = on_numpy(tensor)
        is_wide = len(lists) == 2 and not axis and _is_wide_grid(values, *lists)
        found = _grid(values, *lists) if is_wide else picked(values, axis, lists)
    except _REFUSALS:
        return None
    if not (layout := layout_after(tensor.layout, axis, end, found.shape)):
        return None
    return holding(adopted(found, tensor.backend, layout, tensor.dtype))


def read_element(a: Array, numbers: tuple[Any, ...]) -> Array | None:
    """By a number for each axis."""
    if not _ONLY_INTEGERS.issuperset(map(type, numbers)) or not (tensor := direct(a)):
        return None
    if not tensor.backend.on_host:
        return None
    try:
        value = np.array(on_numpy(tensor)[numbers])
    except _REFUSALS:
        return None
    element = adopted(value, tensor.backend, _NUMBER, tensor.dtype)
    element.read_only = True
    return holding(element)


def write(a: Array, key: Any, value: Any) -> bool:
    """Whether it is done. NumPy checks every position before it writes."""
    if not (parsed := _parsed(a, key)) or parsed[0].read_only:
        return False
    tensor, axis, _, lists = parsed
    dtype = tensor.dtype
    try:
        if type(value) in _TAKEN_BY and dtype.kind in _TAKEN_BY[type(value)]:
            with np.errstate(all="ignore"):
                value = np.array(value, dtype)
        elif (value := _as_numpy(value)) is None or value.dtype != dtype:
            return False
        if not tensor.layout.elements or 0 in map(_size_of, lists):
            return False
        about_to_write(tensor)
        on_numpy(tensor)[(_ALL,) * axis + lists if axis else lists] = value
    except _REFUSALS:
        return False
    a._store(None, 0.0)
    return True


def picked(values: Any, axis: int, lists: tuple[Any, ...]) -> Any:
    """Of NumPy's or CuPy's array, by positions or masks for its axes from ``axis`` on."""
    # take is the quicker, but it would first copy all of an array that is not contiguous.
    if len(lists) == 1 and values.flags.c_contiguous:
        (only,) = lists
        if only.dtype.kind != "b":
            return values.take(only, axis)
        if only.shape == values.shape[axis : axis + 1] != values.shape:
            return values.take(only.nonzero()[0], axis)
    return values[(_ALL,) * axis + lists if axis else lists]


def is_grid(lists: Sequence[Any]) -> bool:
    """Whether each runs along an axis of its own, as ``np.ix_`` makes them."""
    rank = len(lists)
    return rank > 1 and all(x.ndim == rank and x.size == x.shape[n] for n, x in enumerate(lists))


def _is_wide_grid(values: NDArray[Any], rows: NDArray[Any], columns: NDArray[Any]) -> bool:
    """Whether they are as ``np.ix_`` makes them, and take much of each row."""
    return (
        rows.shape[1:] == columns.shape[:-1] == (1,)
        and rows.dtype.kind == columns.dtype.kind == "i"
        and 2 * columns.size >= values.shape[1]
        and rows.size * columns.size >= _LEAST_GRID
        and values.flags.c_contiguous
    )


def _grid(values: NDArray[Any], rows: NDArray[Any], columns: NDArray[Any]) -> NDArray[Any]:
    """A band of rows at a time. NumPy would list every pair of positions, in buffers of its own."""
    found = np.empty((len(rows), columns.size, *values.shape[2:]), values.dtype)
    step = max(min(len(rows) // 4, _BAND_BYTES // (values.strides[0] or 1)), 1)
    for start in range(0, len(rows), step):
        band = slice(start, start + step)
        found[band] = values.take(rows[band, 0], 0).take(columns[0], 1)
    return found


def tiling_after(tiling: Tiling, axis: int, end: int, shape: tuple[int, ...]) -> Tiling:
    """The other axes keep their tiles, and one list along one axis keeps their edge."""
    middle = shape[axis : len(shape) - len(tiling) + end]
    if len(middle) == 1 == end - axis:
        new = make_tiling(max((1, *tiling[axis].sizes)), middle)
    else:
        new = default_tiling(shape)[axis : axis + len(middle)]
    return (*tiling[:axis], *new, *tiling[end:])


def keeps_charges(tiling: Tiling, axis: int, end: int) -> bool:
    """One list along a charged axis needs a tile for each run of positions."""
    return end == axis + 1 and tiling[axis].group is not None


@lru_cache(maxsize=256)
def layout_after(layout: Layout, axis: int, end: int, shape: tuple[int, ...]) -> Layout | None:
    """None for an empty result too, since NumPy may not have looked at its positions."""
    if 0 in shape or keeps_charges(layout.tiling, axis, end):
        return None
    return dense_layout(tiling_after(layout.tiling, axis, end, shape))


def _parsed(a: Array, key: Any) -> Parsed | None:
    tensor = direct(a)
    return parsed_key(tensor, key, _as_numpy) if tensor and tensor.backend.on_host else None


def parsed_key(tensor: Tensor, key: Any, usable: Callable[[Any], Any]) -> Parsed | None:
    """Neighbouring arrays among whole slices. ``usable`` converts those that are not NumPy's."""
    axis = end = after = 0
    lists: tuple[NDArray[Any], ...] = ()
    for part in key if type(key) is tuple else (key,):
        if type(part) is not np.ndarray:
            if type(part) is slice and part.start is part.stop is part.step is None:
                axis, end, after = (axis, end, after + 1) if lists else (axis + 1, end + 1, 0)
                continue
            if (part := usable(part)) is None:
                return None
        if after or (kind := part.dtype.kind) not in "ib" or not part.ndim:
            return None
        end += part.ndim if kind == "b" else 1
        lists += (part,)
    return (tensor, axis, end, lists) if lists and end + after <= len(tensor.layout.shape) else None


def _as_numpy(x: Any) -> NDArray[Any] | None:
    if type(x) is np.ndarray:
        return x
    tensor = direct(x) if isinstance(x, Array) else None
    return on_numpy(tensor) if tensor and tensor.backend.on_host else None
