"""The order of the elements in each line of a sparse tensor, zeros included."""

from collections.abc import Collection
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.dtypes import arithmetic_type
from tilewise.storage.compressed import values as dense
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.indices import Indices
from tilewise.storage.compressed.points import Points, check_count
from tilewise.structure.rows import Ints
from tilewise.tensors import convert


def first_extremes(entries: Entries, axes: Collection[int], best: np.ufunc) -> Ints:
    """As NumPy's argmax for ``np.maximum``: the first such place along the axes, and NaN wins."""
    own, shape, length = _in_lines(entries, axes)
    check_count(prod(shape) / 6)
    found = np.zeros(prod(shape), np.int64)
    if len(own.points):
        lines, runs = own.points.groups(len(shape))
        starts, counts = runs.host[:-1], np.diff(runs.host)
        values = on_host(own)
        places, extremes = own.points.keys % length, best.reduceat(values, starts)
        is_best = (values == extremes.repeat(counts)) | (values != values)
        stored = np.minimum.reduceat(np.where(is_best, places, length), starts)
        # The entries before a line's first zero are those that stand in their own turn.
        in_turn = places == np.arange(len(places)) - starts.repeat(counts)
        zero = np.add.reduceat(in_turn, starts, dtype=np.int64)
        zero_wins = (counts < length) & (best(extremes, np.zeros_like(extremes)) == 0)
        found[lines.keys] = np.where(zero_wins, zero, stored)
    return found.reshape(shape)


def sorted_along(entries: Entries, axes: Collection[int]) -> Entries:
    """Each line in rising order with NaN last. The axes of a line come last in the keys."""
    own, _, length = _in_lines(entries, axes)
    lines, values = own.points.keys // length, on_host(own)
    order = np.lexsort((values, lines))
    starts, ends = lines.searchsorted(lines), lines.searchsorted(lines, "right")
    # The zeros of a line lie between its negative entries and the others.
    is_negative = (values < values.dtype.type(0))[order]
    places = np.arange(len(lines)) - np.where(is_negative, starts, ends - length)
    points = Points(own.points.shape, lines * length + places)
    return Entries(points, own.indices, dense.gathered(own.values, Indices(order, len(order))))


def on_host(entries: Entries) -> NDArray[Any]:
    return convert.to_numpy(entries.typed(arithmetic_type(entries.dtype)).values)


def _in_lines(entries: Entries, axes: Collection[int]) -> tuple[Entries, tuple[int, ...], int]:
    """The entries that are not zero with these axes last, the other extents, and a line's."""
    kept = [axis for axis in range(len(entries.indices)) if axis not in axes]
    own = entries.ordered([*kept, *sorted(axes)]).pruned()
    return own, own.points.shape[: len(kept)], prod(own.points.shape[len(kept) :])
