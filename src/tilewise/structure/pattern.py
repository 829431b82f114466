"""Patterns: which boxes of an index space may hold values other than zero.

A pattern is a relation, one row a box, on a grid of its own. Patterns on different grids meet on
the common refinement, and one that lacks an index holds along all of it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from operator import eq

import numpy as np
from numpy.typing import NDArray

from tilewise.structure.lazy import cached_property
from tilewise.structure.rows import MAX_BOXES as MAX_BOXES
from tilewise.structure.rows import (
    Ints,
    are_equal,
    check_boxes,
    distinct,
    find_keys,
    is_rising,
    match_keys,
    row_keys,
    shared_keys,
    sorted_union,
    spread,
    volumes,
)

_FEW_BOXES = 512


@dataclass(frozen=True, eq=False)
class Pattern:
    indices: tuple[int, ...]  # distinct
    cuts: tuple[Ints, ...]  # for each index, rising strictly from 0 to its extent
    coords: Ints  # (boxes, indices): distinct rows of segment numbers

    @staticmethod
    def full(extents: Mapping[int, int]) -> "Pattern":
        """One box over everything, or none if an extent is zero."""
        cuts = tuple(np.array([0, n] if n else [0]) for n in extents.values())
        boxes = int(all(extents.values()))
        return Pattern(tuple(extents), cuts, np.zeros((boxes, len(cuts)), np.int64))

    def __len__(self) -> int:
        return len(self.coords)

    @cached_property
    def grid(self) -> tuple[int, ...]:
        return tuple([len(cuts) - 1 for cuts in self.cuts])

    @property
    def shape(self) -> dict[int, int]:
        return {index: cuts.item(-1) for index, cuts in zip(self.indices, self.cuts, strict=True)}

    @property
    def is_full(self) -> bool:
        return len(self) == prod(self.grid)

    @property
    def is_one_box(self) -> bool:
        """Whether it is full and uncut, as that of a dense array is."""
        return len(self.coords) == 1 and max(self.grid, default=1) == 1

    @property
    def starts(self) -> Ints:
        """The first element of each box."""
        return self._look_up([cuts[:-1] for cuts in self.cuts])

    @cached_property
    def extents(self) -> Ints:
        if self.is_one_box:
            return np.array([[cuts.item(1) for cuts in self.cuts]], np.int64)
        return self._look_up([cuts[1:] - cuts[:-1] for cuts in self.cuts])

    @cached_property
    def elements(self) -> int:
        return int(volumes(self.extents).sum())

    def columns(self, indices: Iterable[int]) -> list[int]:
        return [self.indices.index(index) for index in indices]

    def take(self, rows: Ints | NDArray[np.bool_]) -> "Pattern":
        return Pattern(self.indices, self.cuts, self.coords[rows])

    def arranged(self, shape: Mapping[int, int]) -> "Pattern":
        """The same boxes over the indices of ``shape``, in its order, spanning those that are new.

        Row ``n`` stays row ``n``, unless a new extent is zero and no box is left.
        """
        if tuple(shape) == self.indices:
            return self
        whole = Pattern.full(shape)
        cuts, coords = list(whole.cuts), np.zeros((len(self), len(shape)), np.int64)
        for source, column in enumerate(whole.columns(self.indices)):
            cuts[column], coords[:, column] = self.cuts[source], self.coords[:, source]
        return Pattern(whole.indices, tuple(cuts), coords[: len(self) * len(whole)])

    def regrid(self, cuts: Mapping[int, Ints]) -> tuple["Pattern", Ints]:
        """The cells of another grid that each box overlaps, and the box behind each.

        The rows are distinct only if the new grid is a refinement.
        """
        coords, source = self.coords, np.arange(len(self))
        new_cuts = tuple(cuts.get(i, old) for i, old in zip(self.indices, self.cuts, strict=True))
        changes = []  # the first new segment under each old one, and how many there are
        for column, (old, new) in enumerate(zip(self.cuts, new_cuts, strict=True)):
            if not are_equal(old, new):
                first = new.searchsorted(old[:-1], "right") - 1
                changes.append((column, first, new.searchsorted(old[1:]) - first))
        if changes and len(coords) * prod(len(new_cuts[c]) for c, _, _ in changes) > MAX_BOXES:
            check_boxes(prod(counts[coords[:, c]].astype(float) for c, _, counts in changes))
        for column, first, counts in changes:
            rows, segments = spread(first[coords[:, column]], counts[coords[:, column]])
            coords, source = coords.take(rows, axis=0), source[rows]
            coords[:, column] = segments
        return self if coords is self.coords else Pattern(self.indices, new_cuts, coords), source

    def inside(self, window: Mapping[int, tuple[int, int]]) -> "Pattern":
        """The parts of the boxes that lie between a start and a stop along some indices."""
        spans = {i: np.array(window[i]) for i in self.indices if i in window}
        own = dict(zip(self.indices, self.cuts, strict=True))
        pattern = self.regrid({i: sorted_union(own[i], span) for i, span in spans.items()})[0]
        for column, (start, stop) in zip(self.columns(spans), spans.values(), strict=True):
            starts = pattern.cuts[column][pattern.coords[:, column]]
            pattern = pattern.take((start <= starts) & (starts < stop))
        return pattern

    def cropped(self, window: Mapping[int, tuple[int, int]]) -> "Pattern":
        """The rows of ``inside``, with each index counted from the window's start."""
        if self.is_one_box:
            spans = (window.get(index, (0, extent)) for index, extent in self.shape.items())
            sized = tuple(np.array([0, stop - start]) for start, stop in spans)
            return Pattern(self.indices, sized, self.coords)
        pattern = self.inside(window)
        cuts, coords = list(pattern.cuts), pattern.coords.copy()
        for column, index in enumerate(self.indices):
            if index in window:
                first, last = np.searchsorted(cuts[column], window[index])
                cuts[column] = cuts[column][first : last + 1] - window[index][0]
                coords[:, column] -= first
        return Pattern(self.indices, tuple(cuts), coords)

    def project(self, indices: Iterable[int]) -> tuple["Pattern", Ints]:
        """The shadow on some indices, sorted and distinct, and the row on which each box falls."""
        indices = tuple(indices)
        columns = self.columns(indices)
        cuts = tuple(self.cuts[c] for c in columns)
        coords = self.coords if indices == self.indices else self.coords[:, columns]
        if len(coords) < 2:
            return Pattern(indices, cuts, coords), np.arange(len(coords))
        keys = row_keys(coords, [len(c) - 1 for c in cuts])
        if is_rising(keys):
            return Pattern(indices, cuts, coords), np.arange(len(keys))
        first, rows = distinct(keys)
        return Pattern(indices, cuts, coords.take(first, axis=0)), rows

    def join(self, other: "Pattern") -> tuple["Pattern", Ints, Ints]:
        """The intersection, over the indices of both, and the two boxes behind each of its own."""
        cuts = common_cuts([self, other])
        if self.is_one_box and other.is_one_box:
            box = Pattern(tuple(cuts), tuple(cuts.values()), np.zeros((1, len(cuts)), np.int64))
            return box, np.zeros(1, np.int64), np.zeros(1, np.int64)
        # Only an index that both sides cut can rule a pair out; refining on others is wasted.
        keys = [i for i in self._cut_indices() if i in other._cut_indices()]
        left, left_source = self.regrid({i: cuts[i] for i in keys})
        right, right_source = other.regrid({i: cuts[i] for i in keys})
        on_keys = [side.coords[:, side.columns(keys)] for side in (left, right)]
        left_rows, right_rows = match_keys(*shared_keys(on_keys, [len(cuts[i]) for i in keys]))
        indices = tuple(cuts)
        coords = np.zeros((len(left_rows), len(indices)), np.int64)
        for side, rows in ((left, left_rows), (right, right_rows)):
            for index in side._cut_indices():
                coords[:, indices.index(index)] = side.coords[rows, side.indices.index(index)]
        joined = Pattern(indices, tuple(cuts.values()), coords)
        return joined, left_source[left_rows], right_source[right_rows]

    def is_same(self, other: "Pattern") -> bool:
        """Whether both have the same indices, grid and rows, in the same order."""
        arrays = ((*self.cuts, self.coords), (*other.cuts, other.coords))
        return self.indices == other.indices and all(map(are_equal, *arrays))

    def find(self, finer: "Pattern") -> Ints:
        """For each box of a pattern on a finer grid, the box here that holds it, or -1."""
        if self.is_same(finer):
            return np.arange(len(self))
        if self.is_one_box:
            return np.zeros(len(finer), np.int64)
        coords = np.empty((len(finer), len(self.indices)), np.int64)
        for column, source in enumerate(finer.columns(self.indices)):
            own, cuts, segments = self.cuts[column], finer.cuts[source], finer.coords[:, source]
            if not are_equal(own, cuts):
                segments = (own.searchsorted(cuts[:-1], "right") - 1)[segments]
            coords[:, column] = segments
        return find_keys(*shared_keys([self.coords, coords], self.grid))

    def coarsened(self) -> "Pattern":
        """The same set on the coarsest grid, rows sorted: equal sets give equal patterns."""
        if self.is_full:
            return self if self.is_one_box else Pattern.full(self.shape)
        cuts, coords = list(self.cuts), self.coords
        for column in self._columns_to_coarsen():
            grid = [len(c) for c in cuts]
            segment = coords[:, column]
            boxes = np.bincount(segment, minlength=grid[column] - 1)
            # Only slabs with as many boxes as a neighbour can equal it.
            level = np.concatenate([[False], boxes[:-1] == boxes[1:], [False]])
            suspects = coords[(level[:-1] | level[1:])[segment]]
            # With this column last, and one spare value in it, the next box has the next key.
            last = [*range(column), *range(column + 1, len(grid)), column]
            keys = row_keys(suspects[:, last], [grid[c] for c in last])
            has_next = find_keys(keys, keys + 1) >= 0
            matched = np.bincount(suspects[has_next, column], minlength=grid[column] - 1)
            begins = np.ones(grid[column], bool)
            begins[1:-1] = (matched[:-1] != boxes[:-1]) | (matched[:-1] != boxes[1:])
            if begins.all():
                continue
            cuts[column], coords = cuts[column][begins], coords[begins[segment]]
            coords[:, column] = (np.cumsum(begins) - 1)[coords[:, column]]
        return Pattern(self.indices, tuple(cuts), coords).project(self.indices)[0]

    def _columns_to_coarsen(self) -> Iterable[int]:
        """All along which neighbouring slabs are equal, and perhaps others."""
        rank = len(self.indices)
        if len(self) > _FEW_BOXES or max(self.grid, default=0) > _FEW_BOXES:
            return range(rank)
        # Equal slabs have equal sums of their other coordinates. One pass finds all of these.
        width = max(self.grid, default=0)
        others = self.coords.sum(axis=1, keepdims=True) - self.coords + 1
        slabs = self.coords + np.arange(rank) * width
        sums = np.bincount(slabs.ravel(), others.ravel(), rank * width).reshape(rank, width)
        rows = zip(sums.tolist(), self.grid, strict=True)
        return [n for n, (row, size) in enumerate(rows) if any(map(eq, row, row[1:size]))]

    def _cut_indices(self) -> list[int]:
        return [i for i, cuts in zip(self.indices, self.cuts, strict=True) if len(cuts) > 2]

    def _look_up(self, tables: Sequence[Ints]) -> Ints:
        values = np.empty_like(self.coords)
        for column, table in enumerate(tables):
            values[:, column] = table[self.coords[:, column]]
        return values


def common_cuts(patterns: Iterable[Pattern]) -> dict[int, Ints]:
    """The coarsest grid that refines those of all the patterns."""
    cuts: dict[int, Ints] = {}
    for pattern in patterns:
        for index, new in zip(pattern.indices, pattern.cuts, strict=True):
            old = cuts.get(index)
            if old is None or len(old) <= 2:
                cuts[index] = new
            elif len(new) > 2 and not are_equal(old, new):
                cuts[index] = sorted_union(old, new)
    return cuts


def intersection(patterns: Iterable[Pattern]) -> Pattern:
    return reduce(lambda left, right: left.join(right)[0], patterns)


def stacked(patterns: Sequence[Pattern], shape: Mapping[int, int]) -> tuple[Pattern, list[Ints]]:
    """All the patterns' rows on their common grid, repeats included, and the box behind each."""
    arranged = [pattern.arranged(shape) for pattern in patterns]
    cuts = common_cuts(arranged)
    parts = [pattern.regrid(cuts) for pattern in arranged]
    coords = np.concatenate([part.coords for part, _ in parts])
    return Pattern(tuple(shape), tuple(cuts.values()), coords), [rows for _, rows in parts]


def union(patterns: Sequence[Pattern], shape: Mapping[int, int]) -> Pattern:
    if any(len(pattern) and pattern.is_full for pattern in patterns):
        return Pattern.full(shape)
    return stacked(patterns, shape)[0].project(shape)[0]
