"""Where a sparse tensor has entries. Patterns live on the host, and remember what they work out."""

from collections.abc import Callable, Hashable, Sequence
from math import prod
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.host import total_memory
from tilewise.compute.selection import get_backend
from tilewise.compute.sparse import on_host
from tilewise.errors import TooLargeError
from tilewise.storage.compressed.indices import Indices, Runs
from tilewise.structure.lazy import cached_property
from tilewise.structure.rows import Ints, is_rising, offsets_of, spread

MAX_ELEMENTS = 2**63 - 1
# A table with a number for each row is worth making for up to this many rows an entry.
ROWS_PER_ENTRY = 16
_WORTH_MERGING = 8  # with up to so many times more points, which could be searched instead
_BYTES_PER_PAIR = 48  # while pairs are listed and sorted

_Known = TypeVar("_Known")
Axes = tuple[int, ...]


class Picked(NamedTuple):
    """Points, and where the value of each comes from. None stands for no change."""

    points: "Points | None"
    picks: Indices | None


class Joined(NamedTuple):
    points: "Points | None"
    left: Indices | None
    right: Indices | None


class Points:
    """Distinct positions in a tensor, as rising row-major keys."""

    def __init__(self, shape: Sequence[int], keys: Ints) -> None:
        self.shape, self.count, self.keys = checked_shape(shape), len(keys), keys
        self._known: dict[Hashable, Any] = {}

    @staticmethod
    def in_rows(
        shape: Sequence[int], leading: int, starts: NDArray[Any], columns: NDArray[Any]
    ) -> "Points":
        """From a compressed matrix whose rows are the first ``leading`` axes. Products need nothing
        else, so the keys wait until they are asked for."""
        points = Points(shape, columns)
        del points.keys
        bound = max(prod(shape[leading:]), len(columns))
        tables = Runs(starts, bound), Indices(columns, bound)
        points._known = {"rows": tables, ("rows", leading, bound): tables[0]}
        points._known["picks", tuple(range(leading, len(shape)))] = tables[1]
        return points

    @cached_property
    def keys(self) -> Ints:
        starts, columns = (table.host for table in self._known["rows"])
        height = len(starts) - 1
        keys: Ints = np.repeat(
            np.arange(height) * (prod(self.shape) // max(height, 1)), np.diff(starts)
        )
        keys += columns
        return keys

    @cached_property
    def _known_with(self) -> "WeakKeyDictionary[Points, dict[Hashable, Any]]":
        return WeakKeyDictionary()

    def __len__(self) -> int:
        return self.count

    def __bool__(self) -> bool:
        return True

    def remember(
        self, key: Hashable, make: Callable[[], _Known], other: "Points | None" = None
    ) -> _Known:
        """Kept while these points and ``other`` live, so it must refer to neither."""
        known = self._known if other is None else self._known_with.setdefault(other, {})
        if key not in known:
            known[key] = make()
        value: _Known = known[key]
        return value

    def extents(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(self.shape.__getitem__, axes))

    def coordinates(self, axis: int, chosen: Ints | None = None) -> Ints:
        """Of all points, or of those at the chosen positions."""
        keys = self.keys if chosen is None else self.keys[chosen]
        after = prod(self.shape[axis + 1 :])
        numbers = keys // after if after > 1 else keys
        # NumPy divides by one number several times as fast as it takes remainders.
        extent = max(self.shape[axis], 1)
        return numbers - numbers // extent * extent if axis else numbers

    def keys_over(self, axes: Sequence[int]) -> Ints:
        """The keys that the points would have with only these axes, in this order."""
        if tuple(axes) == tuple(range(len(self.shape))):
            return self.keys
        if len(axes) == 1:
            return self.coordinates(axes[0])
        return keys_of([self.coordinates(axis) for axis in axes], self.extents(axes), len(self))

    def picks(self, axes: Axes) -> Indices:
        """The row of a dense tensor over ``axes`` that each point meets."""

        def make() -> Indices:
            return Indices(self.keys_over(axes), max(prod(self.extents(axes)), len(self)))

        return self.remember(("picks", axes), make)

    def met(self, axes: Axes) -> Picked:
        """The rows of a dense tensor over ``axes`` that some point meets."""

        def make() -> Picked:
            is_met = np.zeros(prod(self.extents(axes)), bool)
            is_met[self.picks(axes).host] = True
            keys = np.flatnonzero(is_met)
            return Picked(Points(self.extents(axes), keys), _picks(keys, len(is_met)))

        return self.remember(("met", axes), make)

    def rows(self, leading: int, bound: int) -> Runs:
        """The run of points in every row, empty or not, of the first ``leading`` axes."""

        def make() -> Runs:
            if not leading:
                return Runs(np.array([0, len(self)]), bound)
            rows = self.keys // max(prod(self.shape[leading:]), 1)
            return Runs(offsets_of(np.bincount(rows, minlength=prod(self.shape[:leading]))), bound)

        return self.remember(("rows", leading, bound), make)

    def groups(self, leading: int) -> tuple["Points", Runs]:
        """The rows of the first ``leading`` axes that hold points, and the run in each."""
        return self.remember(
            ("groups", leading),
            lambda: grouped(self.shape[:leading], self.keys_over(range(leading))),
        )

    def permuted(self, order: Axes) -> Picked:
        if order == tuple(range(len(order))):
            return Picked(None, None)

        def make() -> Picked:
            rank, columns = len(order), prod(self.shape[order[0] :])
            if order == tuple(n % rank for n in range(order[0], order[0] + rank)) and (
                0 < columns <= ROWS_PER_ENTRY * len(self)
            ):
                keys, picks = on_host(get_backend("cpu")).transposed(
                    self.keys, prod(self.shape[: order[0]]), columns
                )
                return Picked(Points(self.extents(order), keys), _picks(picks, len(self)))
            keys = self.keys_over(order)
            if is_rising(keys):
                return Picked(Points(self.extents(order), keys), None)
            picks = np.argsort(keys)
            return Picked(Points(self.extents(order), keys[picks]), Indices(picks, len(self)))

        return self.remember(("permuted", order), make)

    def union(self, other: "Points") -> "Points":
        def make() -> Points | bool:
            keys, *places = on_host(get_backend("cpu")).merged(self.keys, other.keys)
            is_new = len(keys) > max(len(self), len(other))
            union = Points(self.shape, keys) if is_new else max(self, other, key=len)
            # A sum asks next where the points of each term lie in the union.
            for part, own in zip((self, other), places, strict=True):
                if part.count < union.count:
                    joined = Joined(Points(self.shape, part.keys), Indices(own, len(keys)), None)
                    union._known_with.setdefault(part, {})["joined", axes] = joined
            return union if is_new else len(keys) == len(self)

        axes = tuple(range(len(self.shape)))
        found = other is self or self.remember("union", make, other)
        return found if isinstance(found, Points) else self if found else other

    def joined(self, other: "Points", axes: Axes) -> Joined:
        """The pairs that agree on ``axes``, which lead in ``other``; its others come last."""
        if other is self and axes == tuple(range(len(self.shape))):
            return Joined(None, None, None)

        def make() -> Joined:
            shape = checked_shape((*self.shape, *other.shape[len(axes) :]))
            left, right = self.pairs(other, axes)
            from_left, from_right = _picks(left, len(self)), _picks(right, len(other))
            if shape == self.shape and from_left is None:
                return Joined(None, None, from_right)
            rest = prod(other.shape[len(axes) :])
            keys = self.keys[left] * rest + other.keys[right] % max(rest, 1)
            return Joined(Points(shape, keys), from_left, from_right)

        return self.remember(("joined", axes), make, other)

    def pairs(self, other: "Points", axes: Axes) -> tuple[Ints, Ints]:
        """The positions in both of the pairs of ``joined``."""
        is_alike = axes == tuple(range(len(self.shape))) and other.shape == self.shape
        if is_alike and len(other) < _WORTH_MERGING * len(self):
            union, own, others = on_host(get_backend("cpu")).merged(self.keys, other.keys)
            positions = np.full(len(union), -1, others.dtype)
            positions[others] = np.arange(len(other))
            hits = np.flatnonzero((found := positions.take(own)) >= 0)
            return hits, found[hits].astype(np.int64)
        rest = prod(other.shape[len(axes) :])
        least = self.keys_over(axes) * rest
        starts = np.searchsorted(other.keys, least)
        counts = np.searchsorted(other.keys, least + rest) - starts
        check_count(counts.sum(dtype=float))
        return spread(starts, counts)

    def extended(self, extents: tuple[int, ...]) -> Picked:
        """Every point repeated along new last axes."""

        def make() -> Picked:
            shape, repeats = checked_shape((*self.shape, *extents)), prod(extents)
            check_count(len(self) * repeats)
            picks, keys = spread(self.keys * repeats, np.full(len(self), repeats))
            return Picked(Points(shape, keys), Indices(picks, len(self)))

        return self.remember(("extended", extents), make)


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    extents = tuple(map(int, shape))
    if prod(filter(None, extents)) > MAX_ELEMENTS:
        raise TooLargeError(
            f"a sparse array can have {MAX_ELEMENTS:,} elements, zeros included, "
            f"and shape {extents} has more"
        )
    return extents


def check_count(entries: float) -> None:
    if entries * _BYTES_PER_PAIR > total_memory():
        raise TooLargeError(
            f"this needs {entries:,.0f} sparse entries, more than the host can list"
        )


def keys_of(coordinates: Sequence[Ints], shape: Sequence[int], count: int) -> Ints:
    keys = np.zeros(count, np.int64)
    for numbers, extent in zip(coordinates, checked_shape(shape), strict=True):
        keys *= extent
        keys += numbers
    return keys


def grouped(shape: Sequence[int], keys: Ints) -> tuple[Points, Runs]:
    """The distinct ones among sorted keys, and the run of each."""
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    return Points(shape, keys[starts]), Runs(np.append(starts, len(keys)), len(keys))


def _picks(numbers: Ints, count: int) -> Indices | None:
    return None if len(numbers) == count and is_rising(numbers) else Indices(numbers, count)
