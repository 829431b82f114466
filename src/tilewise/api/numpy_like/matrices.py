"""Diagonals and triangles."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewise.api.creation import zeros
from tilewise.api.diagonal import diagonal_array
from tilewise.api.numpy_like import reductions
from tilewise.api.numpy_like.operands import (
    as_array,
    computed,
    indexed,
    names_of,
    positions_along,
    read_only,
)
from tilewise.api.shaping import broadcast_to, concatenate, sliced
from tilewise.api.shaping.arguments import axis_numbers, by_entries
from tilewise.api.shaping.native import adopted, is_quicker_by_numpy, on_numpy
from tilewise.arrays.array import Array, holding
from tilewise.arrays.expression import Expression
from tilewise.arrays.functions import applied
from tilewise.compute.scope import current
from tilewise.errors import InvalidError
from tilewise.notation.form import Form
from tilewise.runtime.tensor import check_room
from tilewise.storage.compressed import slices
from tilewise.structure.axis import as_integer
from tilewise.structure.layout import dense_layout
from tilewise.tensors.local import home_for
from tilewise.tensors.scatter import backend_for

__all__ = ["diag", "diagonal", "trace", "tril", "triu"]

_SHORT = 512  # up to this length, a diagonal's statements take longer than its matrix


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """A read-only copy of the elements ``a[i, i + offset]``, along a new last axis."""
    array, shift = as_array(a), as_integer(offset, "an offset")
    axes = axis_numbers((axis1, axis2), array.ndim)
    starts = dict(zip(axes, (max(-shift, 0), max(shift, 0)), strict=True))
    length = max(min(array.shape[n] - start for n, start in starts.items()), 0)
    if (array.shape[axes[0]], array.shape[axes[1]]) != (length, length):
        spans = {n: slice(start, start + length) for n, start in starts.items()}
        array = sliced(array, tuple(spans.get(n, slice(None)) for n in range(array.ndim)))
    names = tuple("d" if n in axes else name for n, name in enumerate(names_of(array.ndim)))
    copy = computed(array._indexed(names), (*(name for name in names if name != "d"), "d"))
    return read_only(copy)


def trace(
    a: Any,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Array:
    """The sum of a ``diagonal``."""
    return reductions.sum(diagonal(a, offset, axis1, axis2), -1, dtype, out)


def diag(v: Any, k: int = 0) -> Array:
    """The ``k``-th diagonal of a matrix, or the matrix that has a vector there.

    That matrix stores whole tiles; ``diagonal_array`` stores the vector alone.
    """
    a, shift = as_array(v), as_integer(k, "k")
    if len(shape := a.shape) == 2:
        return diagonal(a, shift)
    if len(shape) != 1:
        raise InvalidError(f"diag takes a vector or a matrix, not shape {shape}")
    if own := by_entries(a):
        return holding(own.holding(slices.on_diagonal(own.entries, 2, shift)))
    size, axes = shape[0] + abs(shift), a.axes
    if not shift and (a.sparse or axes[0].group):
        matrix = holding(diagonal_array(a)._contents()).copy()
        return matrix.truncate() if a.sparse else matrix
    if a.sparse:
        matrix = zeros((size, size), a.dtype, sparse=True, device=a.device)
        matrix[max(-shift, 0) :, max(shift, 0) :][: len(a), : len(a)] = diag(a)
        return matrix.truncate()
    if not shift and size <= _SHORT and current().trace is None and is_quicker_by_numpy(a):
        vector, square = a._contents(), np.zeros(size * size, a.dtype)
        square[:: size + 1] = on_numpy(vector)
        return holding(adopted(square, vector.backend, dense_layout(2 * axes), vector.dtype))
    check_room(size**2, a.dtype, backend_for(a.device), home_for())
    if shift:
        padding = zeros(abs(shift), a.dtype, device=a.device)
        a = concatenate([padding, a] if shift > 0 else [a, padding])
    columns = positions_along(a, 0)
    rows = Expression(Form("operand", (), ("row",)), columns._arrays)
    return computed(applied("where", columns - rows == shift, indexed(a), False), ("row", "i0"))


def triu(m: Any, k: int = 0) -> Array:
    """A copy with zeros below the ``k``-th diagonal of the last two axes."""
    return _triangle("greater_equal", as_array(m), k)


def tril(m: Any, k: int = 0) -> Array:
    """A copy with zeros above the ``k``-th diagonal of the last two axes."""
    return _triangle("less_equal", as_array(m), k)


def _triangle(test: str, a: Array, k: int) -> Array:
    if not a.ndim:
        raise InvalidError("an array of rank 0 has no triangle")
    a = broadcast_to(a, a.shape * 2) if a.ndim == 1 else a
    if own := by_entries(a):
        is_kept = getattr(np, test)(slices.diagonals(own.entries), as_integer(k, "k"))
        return holding(own.holding(own.entries.where(is_kept)))
    diagonals: Expression = positions_along(a, a.ndim - 1) - positions_along(a, a.ndim - 2)
    inside = applied(test, diagonals, as_integer(k, "k"))
    result = computed(applied("where", inside, indexed(a), False), names_of(a.ndim))
    return result.truncate() if result.sparse else result
