"""Where the extremes lie: ``argmin`` and ``argmax``, as a reduction of the positions that match."""

from operator import methodcaller
from typing import Any, Literal

import numpy as np

from tilewise.api.asarray import asarray
from tilewise.api.numpy_like.operands import (
    as_array,
    computed,
    delivered,
    indexed,
    part_along,
    positions_along,
    with_unit_axes,
)
from tilewise.api.numpy_like.reductions import Along, plain
from tilewise.api.shaping import concatenate, reshape, sliced
from tilewise.api.shaping.arguments import axis_number, sortable_entries
from tilewise.api.shaping.native import is_quicker_by_numpy, packed_on_card
from tilewise.arrays.array import Array, holding, scalar_if_rank_0
from tilewise.arrays.expression import Expression
from tilewise.arrays.functions import applied
from tilewise.errors import InvalidError
from tilewise.runtime.tensor import Tensor
from tilewise.storage.compressed.ordering import first_extremes
from tilewise.structure.layout import dense_layout

__all__ = ["argmax", "argmin"]

Extreme = Literal["min", "max"]
# A long vector is searched by rows of this length, so that only one row's positions are stored.
_ROW = 2**14


def argmin(a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Array:
    """The position of the first least element or NaN, along an axis or in the flattened array."""
    return _position("min", as_array(a), axis, out, keepdims)


def argmax(a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Array:
    """The position of the first greatest element or NaN, as ``argmin`` gives it."""
    return _position("max", as_array(a), axis, out, keepdims)


def _position(kind: Extreme, a: Array, axis: int | None, out: Any, keepdims: bool) -> Array:
    number = None if axis is None else axis_number(axis, a.ndim)
    axes = tuple(range(a.ndim)) if number is None else (number,)
    if own := sortable_entries(a):
        found = first_extremes(own.entries, axes, getattr(np, f"{kind}imum"))
        result = scalar_if_rank_0(asarray(found, device=a.device, distribution="replicated"))
    elif is_quicker_by_numpy(a := plain(a)) and a.size and a.dtype.kind != "c":
        result = Along(a, axes).by_numpy(f"arg{kind}", methodcaller(f"arg{kind}", number))
    elif (in_one_pass := on_card(kind, a, number)) is not None:
        result = in_one_pass
    elif number is not None:
        result = _along(kind, a, number)
    elif (position := _flat(kind, a)) < 2**63:
        result = scalar_if_rank_0(asarray(np.int64(position), device=a.device))
    else:
        raise InvalidError(f"the position {position} does not fit in int64; give an axis")
    final: Array = delivered(with_unit_axes(result, axes) if keepdims else result, out)
    return final


def on_card(kind: Extreme, a: Array, axis: int | None, skips_nan: bool = False) -> Array | None:
    """By a kernel, if the array suits it. Where NaN is skipped, a slice of only NaN gives -1."""
    if a.dtype.kind == "c" or not (tensor := packed_on_card(a)):
        return None
    from tilewise.compute.cuda import lines

    backend: Any = tensor.backend
    along = lines.Lines.of(a.shape, axis)
    with backend.library_calls():
        found = lines.first_extremes(backend, kind, tensor.buffer, a.dtype, along, skips_nan)
    layout = dense_layout(() if axis is None else (*a.axes[:axis], *a.axes[axis + 1 :]))
    return scalar_if_rank_0(holding(Tensor(backend, found, layout, np.dtype(np.int64))))


def _extremes(kind: Extreme, a: Array, keepdims: bool = False) -> Array:
    """Of each slice along the first axis, or with ``keepdims`` of a vector."""
    along = Along(a, 0 if keepdims else range(1, a.ndim))
    return along.result(along.over(kind, along.values), None, keepdims)


def _flat(kind: Extreme, a: Array) -> int:
    if not a.size:
        raise InvalidError(f"an array with no elements has no arg{kind}")
    if a.ndim > 1:
        row = _flat(kind, _extremes(kind, a))
        return row * (a.size // len(a)) + _flat(kind, sliced(a, row))
    if a.size <= 4 * _ROW or a.sparse:
        return int(_along(kind, a, 0)) if a.ndim else 0
    end = a.size // _ROW * _ROW
    parts = [_extremes(kind, reshape(sliced(a, slice(end)), (-1, _ROW), copy=None))]
    if end < a.size:
        parts.append(_extremes(kind, sliced(a, slice(end, None)), keepdims=True))
    start = _ROW * _flat(kind, concatenate(parts))
    return start + _flat(kind, sliced(a, slice(start, start + _ROW)))


def _along(kind: Extreme, a: Array, axis: int) -> Array:
    along = Along(a, axis)
    best, length = along.stored(along.over(kind, along.values)), along.length

    def part(start: int, stop: int) -> Array:
        return part_along(a, axis, slice(start, stop))

    def lead(values: Array, start: int, region: Array | None) -> Expression:
        """How far before the end the first match lies; 0 if there is none."""
        x = indexed(values)
        distance = (length - start) - positions_along(values, axis)
        score = applied("where", (x == best) | applied("isnan", x), distance, 0)
        return along.over("max", score if region is None else score.mask(indexed(region)))

    if not a.sparse or length == 1:
        return computed(length - lead(a, 0, None), along.kept)
    # The first absent element is the first of all, or follows a stored one.
    edges = lead(part(0, 1), 0, None), lead(part(1, length), 1, part(0, length - 1))
    first = applied("maximum", lead(a, 0, a), applied("maximum", *edges))
    return computed(length - first, along.kept)
