"""Moves, joins and slices of entries, whose indices are the numbers of their axes."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import numpy as np

from tilewise.storage.compressed import values as dense
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.indices import Indices
from tilewise.storage.compressed.points import (
    ROWS_PER_ENTRY,
    Points,
    check_count,
    checked_shape,
    keys_of,
)
from tilewise.structure.blocks import UNUSED
from tilewise.structure.rows import Ints, match_keys, spread
from tilewise.structure.views import Listed, Pick


def transposed(entries: Entries, order: tuple[int, ...]) -> Entries:
    return Entries(entries.points, tuple(map(order.index, entries.indices)), entries.values)


def by_rows(entries: Entries) -> Entries:
    return entries.ordered(range(len(entries.indices)))


def reshaped(entries: Entries, shape: tuple[int, ...]) -> Entries:
    entries = by_rows(entries)
    return Entries.of(Points(shape, entries.points.keys), entries.values)


def broadcast(entries: Entries, shape: tuple[int, ...]) -> Entries:
    own = dict(enumerate(entries.shape, len(shape) - len(entries.indices)))
    labels = [axis if extent == shape[axis] else UNUSED for axis, extent in own.items()]
    return entries.labelled(labels).extended(dict(enumerate(shape)))


def joined(parts: Sequence[Entries], axis: int) -> Entries:
    """End to end along an axis. They have one type."""
    order = (axis, *(n for n in range(len(parts[0].indices)) if n != axis))
    parts = [part.ordered(order) for part in parts]
    rest = parts[0].points.shape[1:]
    starts = list(accumulate((part.points.shape[0] for part in parts), initial=0))
    shape = checked_shape((starts[-1], *rest))
    keys = [x.points.keys + start * prod(rest) for x, start in zip(parts, starts, strict=False)]
    values = dense.concatenated(*(part.values for part in parts))
    return Entries(Points(shape, np.concatenate(keys)), order, values)


def on_diagonal(vector: Entries, ndim: int, offset: int = 0) -> Entries:
    """``offset`` counts the diagonals of a matrix, upwards from the main one."""
    shape = checked_shape([vector.shape[0] + abs(offset)] * ndim)
    places = [vector.points.keys + max(-offset, 0)] * (ndim - 1)
    places.append(vector.points.keys + max(offset, 0))
    return Entries.of(Points(shape, keys_of(places, shape, len(vector.points))), vector.values)


def diagonals(entries: Entries) -> Ints:
    """For each entry, its place on the last axis less that on the one before."""
    rank = len(entries.indices)
    row, column = map(entries.points.coordinates, entries.axes((rank - 2, rank - 1)))
    return column - row


def selected(entries: Entries, picks: tuple[Pick, ...]) -> Entries:
    for n, pick in enumerate(picks):
        if isinstance(pick, Listed):
            entries = _taken(entries, n - picks[:n].count(None), pick.numbers)
            picks = (*picks[:n], range(len(pick.numbers)), *picks[n + 1 :])
    if picks == tuple(map(range, entries.shape)):
        return entries
    if None not in picks and (slab := _slab(entries, picks)) is not None:
        return slab
    points, rank = entries.points, len(entries.indices)
    axes, given = iter(entries.axes(range(rank))), [pick for pick in picks if pick is not None]
    chosen, places, shape = _in_rows(points, given[entries.indices[0]]), list[Ints](), list[int]()
    for pick in picks:
        if pick is None:
            places, shape = [*places, np.zeros_like(chosen)], [*shape, 1]
            continue
        axis = next(axes)
        place = points.coordinates(axis, chosen)
        if pick != range(points.shape[axis]):
            kept, place = _matched(place, pick)
            chosen, places = chosen[kept], [numbers[kept] for numbers in places]
        if isinstance(pick, range):
            places.append(place)
            shape.append(len(pick))
    keys = keys_of(places, shape, len(chosen))
    order = np.argsort(keys, kind="stable")
    values = dense.gathered(entries.values, Indices(chosen[order], len(points)))
    return Entries.of(Points(shape, keys[order]), values)


def _taken(entries: Entries, axis: int, numbers: Ints) -> Entries:
    """With that axis in front, each number takes one run of keys, so nothing has to be sorted."""
    points, indices, values = entries.leading([axis])
    step = prod(points.shape[1:])
    if points.shape[0] <= ROWS_PER_ENTRY * len(numbers):
        bounds = points.rows(1, len(points)).host
        starts, ends = bounds.take([numbers, numbers + 1]).astype(np.int64)
    else:
        starts, ends = points.keys.searchsorted([numbers * step, numbers * step + step])
    shape = checked_shape((len(numbers), *points.shape[1:]))
    check_count((counts := ends - starts).sum(dtype=float))
    rows, chosen = spread(starts, counts)
    keys = points.keys.take(chosen) + ((np.arange(len(numbers)) - numbers) * step).take(rows)
    return Entries(
        Points(shape, keys), indices, dense.gathered(values, Indices(chosen, len(points)))
    )


def _slab(entries: Entries, picks: tuple[Pick, ...]) -> Entries | None:
    """If the picks take one run of keys, as a row, an element or neighbouring rows do."""
    points, first, shape = entries.points, 0, list[int]()
    for index, extent in zip(entries.indices, points.shape, strict=True):
        if isinstance(pick := picks[index], int) and not shape:
            first = first * extent + pick
        elif isinstance(pick, range) and pick.step == 1 and (len(pick) == extent or not shape):
            first = first * extent + pick.start
            shape.append(len(pick))
        else:
            return None
    start, stop = points.keys.searchsorted((first, first + prod(shape))).tolist()
    kept = entries.indices[len(picks) - len(shape) :]
    values = dense.gathered(entries.values, Indices(np.arange(start, stop), len(points)))
    slab = Points(shape, points.keys[start:stop] - first)
    return Entries(slab, tuple(map(sorted(kept).index, kept)), values)


def _in_rows(points: Points, pick: int | range | Listed) -> Ints:
    """The positions of the points that a pick along their first axis may take, by bisection."""
    step = prod(points.shape[1:])
    assert not isinstance(pick, Listed)
    outer = [pick] if isinstance(pick, int) else [*pick[:1], *pick[-1:]]
    bounds = min(outer, default=0) * step, (max(outer, default=-1) + 1) * step
    return np.arange(*points.keys.searchsorted(bounds).tolist())


def replaced(whole: Entries, picks: tuple[Pick, ...], part: Entries) -> Entries:
    """``whole`` with ``part`` in place of all that is picked; both are row-major."""
    inside, count = np.arange(len(whole.points)), len(part.points)
    places, own_axes = list[Ints](), iter(range(len(part.indices)))
    for pick in picks:
        numbers = None if isinstance(pick, int) else part.points.coordinates(next(own_axes))
        if pick is None:
            continue
        inside = inside[_matched(whole.points.coordinates(len(places))[inside], pick)[0]]
        if isinstance(pick, int):
            places.append(np.full(count, pick))
        elif isinstance(pick, Listed):
            places.append(pick.numbers[numbers])
        else:
            places.append(pick.start + (pick.step if len(pick) > 1 else 0) * np.asarray(numbers))
    keys = np.concatenate([whole.points.keys, keys_of(places, whole.points.shape, count)])
    kept = np.delete(np.arange(len(keys)), inside)
    kept = kept[np.argsort(keys[kept], kind="stable")]
    values = dense.gathered(dense.concatenated(whole.values, part.values), Indices(kept, len(keys)))
    return Entries.of(Points(whole.points.shape, keys[kept]), values)


def _matched(numbers: Ints, pick: int | range | Listed) -> tuple[Ints, Ints]:
    """Which of these places on an axis are picked, and where each of them goes."""
    if isinstance(pick, Listed):
        return match_keys(numbers, pick.numbers)
    steps = range(pick, pick + 1) if isinstance(pick, int) else pick
    place, rest = np.divmod(numbers - steps.start, steps.step if len(steps) > 1 else 1)
    kept = np.flatnonzero((rest == 0) & (place >= 0) & (place < len(steps)))
    return kept, place[kept]
