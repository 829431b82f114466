"""Transposes and slices of entries, whose indices are the numbers of their axes."""

import numpy as np

from tilewise.storage.compressed import values as dense
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.indices import Indices
from tilewise.storage.compressed.points import Points, keys_of
from tilewise.structure.rows import Ints, match_keys
from tilewise.structure.views import Listed, Pick


def transposed(entries: Entries, order: tuple[int, ...]) -> Entries:
    return entries._replace(indices=tuple(map(order.index, entries.indices)))


def selected(entries: Entries, picks: tuple[Pick, ...]) -> Entries:
    axes = iter(entries.axes(range(len(entries.indices))))
    chosen, places, shape = np.arange(len(entries.points)), list[Ints](), list[int]()
    for pick in picks:
        if pick is None:
            places, shape = [*places, np.zeros_like(chosen)], [*shape, 1]
            continue
        kept, place = _matched(entries.points.coordinates(next(axes))[chosen], pick)
        chosen, places = chosen[kept], [numbers[kept] for numbers in places]
        if not isinstance(pick, int):
            places.append(place)
            shape.append(len(pick.numbers if isinstance(pick, Listed) else pick))
    keys = keys_of(places, shape, len(chosen))
    order = np.argsort(keys, kind="stable")
    values = dense.gathered(entries.values, Indices(chosen[order], len(entries.points)))
    return Entries.of(Points(shape, keys[order]), values)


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
