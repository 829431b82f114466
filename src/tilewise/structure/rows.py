"""Set operations on rows of small integers, the form in which tile coordinates are kept."""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from math import prod
from operator import mul
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.errors import TooLargeError

Ints: TypeAlias = NDArray[np.int64]

MAX_BOXES = 2**28
_MAX_KEY = 2**62
# For fewer rows than this, the number of calls of NumPy counts, and not the work in them.
_FEW = 512


def check_boxes(counts: Any) -> None:
    """Refuse to list as many rows as these add up to, before any memory is spent on them."""
    if np.sum(counts) > MAX_BOXES:
        raise TooLargeError(
            f"this would have to list over {MAX_BOXES:,} tiles or pieces of tiles; use larger tiles"
        )


def row_keys(rows: Ints, sizes: Sequence[int]) -> Ints:
    """One integer a row, in lexicographic order; column ``c`` holds values below ``sizes[c]``."""
    if len(rows) < _FEW and 0 < prod(map(int, sizes)) <= _MAX_KEY:
        weights = [*accumulate(reversed(sizes), mul, initial=1)][-2::-1]
        return np.asarray(rows.dot(np.array(weights, np.int64)))
    keys, bound = np.zeros(len(rows), np.int64), 1
    for column, size in enumerate(sizes):
        if size <= 1:
            continue
        values = rows[:, column]
        if bound * size > _MAX_KEY:
            # A grid of high rank has more cells than 64 bits count, but few of them are in use.
            keys, bound = np.unique(keys, return_inverse=True)[1], len(rows)
        if bound * size > _MAX_KEY:
            values, size = np.unique(values, return_inverse=True)[1], len(rows)
        if bound > 1:
            keys *= size
        keys += values
        bound *= size
    return keys


def shared_keys(tables: Sequence[Ints], sizes: Sequence[int]) -> list[Ints]:
    """Keys for the rows of several tables, comparable across them."""
    return _split_like(row_keys(np.concatenate(tables), sizes), tables)


def shared_ids(tables: Sequence[Ints], sizes: Sequence[int]) -> tuple[Ints, list[Ints]]:
    """The distinct rows of several tables, sorted, and each table as positions among them."""
    rows = np.concatenate(tables)
    if len(sizes) == 1 and max(sizes[0], _FEW) <= len(rows):
        seen = np.zeros(sizes[0], bool)
        seen[rows[:, 0]] = True
        ids = rows[:, 0] if seen.all() else (np.cumsum(seen) - 1)[rows[:, 0]]
        return np.flatnonzero(seen)[:, None], _split_like(ids, tables)
    first, ids = distinct(row_keys(rows, sizes))
    return rows[first], _split_like(ids, tables)


def distinct(keys: Ints) -> tuple[Ints, Ints]:
    """Where each distinct key first stands, in key order, and each key's place in that order."""
    if is_rising(keys):
        return np.arange(len(keys)), np.arange(len(keys))
    if (table := _position_table(keys, 0)) is not None:
        seen = table >= 0
        return table[seen], (np.cumsum(seen) - 1)[keys]
    order = keys.argsort(kind="stable")
    ordered, is_new, places = keys[order], np.empty(len(keys), bool), np.empty_like(order)
    is_new[0], is_new[1:] = False, ordered[1:] != ordered[:-1]
    places[order], is_new[0] = is_new.cumsum(), True
    return order[is_new], places


def are_equal(one: Ints, other: Ints) -> bool:
    if one is other or one.shape != other.shape:
        return one is other
    if one.size < _FEW and one.dtype is other.dtype:
        return one.tobytes() == other.tobytes()
    return not np.count_nonzero(one != other)


def is_rising(keys: Ints) -> bool:
    return not np.count_nonzero(keys[1:] <= keys[:-1])


def sorted_union(*arrays: NDArray[Any]) -> Ints:
    """The distinct values of arrays, which it merges if they are sorted.

    ``numpy.unique`` is far slower, and its first call imports ``numpy.ma``, which takes 10 ms.
    """
    merged = np.concatenate(arrays, axis=None)
    merged.sort(kind="stable")
    is_new = np.ones(len(merged), bool)
    is_new[1:] = merged[1:] > merged[:-1]
    return merged[is_new]


def find_keys(keys: Ints, wanted: Ints) -> Ints:
    """The position of each wanted key among distinct ``keys``, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1, np.int64)
    if (table := _position_table(keys, len(wanted))) is not None:
        return table[np.minimum(wanted, len(table) - 1)]
    order = keys.argsort(kind="stable")
    found = order.take(keys[order].searchsorted(wanted), mode="clip")
    return np.where(keys[found] == wanted, found, -1)


def spread(starts: Ints, counts: Ints) -> tuple[Ints, Ints]:
    """All of the ranges ``starts[n] + arange(counts[n])``: each member's ``n``, and its value."""
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) + (starts - offsets_of(counts)[:-1])[owner]


def match_keys(left: Ints, right: Ints) -> tuple[Ints, Ints]:
    """The positions of every pair of equal keys, in the order of ``left``."""
    order = right.argsort(kind="stable")
    ordered = right[order]
    starts = ordered.searchsorted(left)
    counts = ordered.searchsorted(left, "right") - starts
    if len(left) * len(right) > MAX_BOXES:
        check_boxes(counts)
    rows, found = spread(starts, counts)
    return rows, order[found]


def offsets_of(sizes: Ints) -> Ints:
    """Where each item starts when laid end to end, and then where the last ends."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, out=offsets[1:])
    return offsets


def box_offsets(axes: Sequence[tuple[int, int]]) -> Ints:
    """Of every element of a box, given the extent and the stride of each axis, fastest first."""
    offsets = np.arange(axes[0][0]) * axes[0][1] if axes else np.zeros(1, np.int64)
    for extent, stride in axes[1:]:
        offsets = (np.arange(extent)[:, None] * stride + offsets).ravel()
    return offsets


def volumes(extents: Ints) -> Ints:
    """The product of each row; NumPy's own reduction is slow along a short last axis."""
    if len(extents) < extents.shape[1]:
        return np.asarray(np.multiply.reduce(extents, 1, np.int64))
    if extents.shape[1] < 2:
        return extents[:, 0].astype(np.int64) if extents.size else np.ones(len(extents), np.int64)
    result: Ints = np.multiply(extents[:, 0], extents[:, 1], dtype=np.int64)
    for axis in range(2, extents.shape[1]):
        result *= extents[:, axis]
    return result


def row_major_strides(extents: Ints) -> Ints:
    """The strides of contiguous boxes, one a row."""
    strides = np.empty_like(extents)
    strides[:, -1:] = 1
    for axis in reversed(range(extents.shape[1] - 1)):
        strides[:, axis] = strides[:, axis + 1] * extents[:, axis + 1]
    return strides


def digest_of(arrays: Iterable[Ints]) -> bytes:
    """A fingerprint of the arrays' shapes and values."""
    state = hashlib.sha256()
    for array in arrays:
        state.update(repr(array.shape).encode())
        state.update(np.ascontiguousarray(array, np.int64))  # type: ignore[arg-type]
    return state.digest()


def _position_table(keys: Ints, queries: int) -> Ints | None:
    """Where each value first stands among the keys, or -1, as the last entry always is.

    None unless the keys lie so close together that such a table is cheaper than sorting them.
    """
    if len(keys) + queries < _FEW or not len(keys):
        return None
    if keys.min() < 0 or keys.max() > 16 * (len(keys) + queries):
        return None
    table = np.full(keys.max() + 2, -1)
    np.minimum.at(table.view(np.uint64), keys, np.arange(len(keys), dtype=np.uint64))
    return table


def _split_like(values: Ints, tables: Sequence[Ints]) -> list[Ints]:
    bounds = [0, *accumulate(map(len, tables))]
    return [values[start:stop] for start, stop in pairwise(bounds)]
