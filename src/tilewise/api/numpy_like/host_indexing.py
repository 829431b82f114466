"""The commonest keys of a dense array on the host, which NumPy takes whole and checks itself.

Sorting out a key in Python takes longer than NumPy needs for ten thousand elements. Whatever is
unusual or wrong is declined, and the general route then serves it or says what is wrong with it.
"""

from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.api.shaping.native import about_to_write, adopted, direct, on_numpy
from tilewise.arrays.array import Array, holding
from tilewise.runtime.tensor import Tensor
from tilewise.structure.axis import Tiling, default_tiling, make_tiling
from tilewise.structure.layout import Layout, dense_layout

_ALL, _NUMBER = slice(None), dense_layout(())
_ONLY_INTEGERS = frozenset([int, np.int64, np.int32])
_size_of = attrgetter("size")
_REFUSALS = (IndexError, ValueError, OverflowError, MemoryError)
# The kinds of element that take each of Python's numbers.
_TAKEN_BY = {bool: "biufc", int: "iufc", float: "fc", complex: "c"}


def read(a: Array, key: Any) -> Array | None:
    if not (parsed := _parsed(a, key)):
        return None
    tensor, axis, end, lists = parsed
    try:
        found = picked(on_numpy(tensor), axis, lists)
    except _REFUSALS:
        return None
    if not (layout := _layout_after(tensor.layout, axis, end, found.shape)):
        return None
    return holding(adopted(found, tensor.backend, layout, tensor.dtype))


def read_element(a: Array, numbers: tuple[Any, ...]) -> Array | None:
    """By a number for each axis."""
    if not _ONLY_INTEGERS.issuperset(map(type, numbers)) or not (tensor := _on_host(a)):
        return None
    try:
        element = adopted(
            np.array(on_numpy(tensor)[numbers]), tensor.backend, _NUMBER, tensor.dtype
        )
    except _REFUSALS:
        return None
    element.read_only = True
    return holding(element)


def write(a: Array, key: Any, value: Any) -> bool:
    """Whether it is done. NumPy checks every position before it writes."""
    if not (parsed := _parsed(a, key)) or parsed[0].read_only:
        return False
    tensor, axis, _, lists = parsed
    dtype = tensor.dtype
    try:
        if dtype.kind in _TAKEN_BY.get(type(value), ""):
            with np.errstate(all="ignore"):
                value = np.array(value, dtype)
        elif (value := _as_numpy(value)) is None or value.dtype != dtype:
            return False
        if not tensor.layout.elements or not all(map(_size_of, lists)):
            return False
        about_to_write(tensor)
        on_numpy(tensor)[(_ALL,) * axis + lists] = value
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
def _layout_after(layout: Layout, axis: int, end: int, shape: tuple[int, ...]) -> Layout | None:
    """None for an empty result too, since NumPy may not have looked at its positions."""
    if 0 in shape or keeps_charges(layout.tiling, axis, end):
        return None
    return dense_layout(tiling_after(layout.tiling, axis, end, shape))


def _parsed(a: Array, key: Any) -> tuple[Tensor, int, int, tuple[NDArray[Any], ...]] | None:
    """Of neighbouring arrays among whole slices: the tensor, the axes at which the arrays begin and
    end, and the arrays."""
    axis = end = after = 0
    lists: tuple[NDArray[Any], ...] = ()
    for part in key if type(key) is tuple else (key,):
        if type(part) is not np.ndarray:
            if type(part) is slice and part.start is part.stop is part.step is None:
                axis, end, after = (axis, end, after + 1) if lists else (axis + 1, end + 1, 0)
                continue
            if (part := _as_numpy(part)) is None:
                return None
        if after or (kind := part.dtype.kind) not in "ib" or not part.ndim:
            return None
        end += part.ndim if kind == "b" else 1
        lists += (part,)
    if not lists or not (tensor := _on_host(a)) or end + after > len(tensor.layout.shape):
        return None
    return tensor, axis, end, lists


def _as_numpy(x: Any) -> NDArray[Any] | None:
    if type(x) is np.ndarray:
        return x
    return on_numpy(tensor) if isinstance(x, Array) and (tensor := _on_host(x)) else None


def _on_host(a: Array) -> Tensor | None:
    return tensor if (tensor := direct(a)) and tensor.backend.on_host else None
