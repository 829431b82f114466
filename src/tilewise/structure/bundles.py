"""Axes that a group permutes, fused into one axis that holds about their independent elements.

A tile is *unique* if its numbers are the least among its images. Tiles are cut into *cells*, and
the fused axis has one tile for each unique tile, with one cell of each set of images in it. A cell
that the group maps onto itself is kept whole, so cells are made small enough for that to cost
little.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import comb, inf, prod
from typing import NamedTuple

import numpy as np

from tilewise.errors import InvalidError, TooLargeError
from tilewise.structure.axis import (
    Axis,
    Tiling,
    charged_axis,
    charges_of,
    cuts_of,
    held_charges,
    moduli_of,
)
from tilewise.structure.charges import reduced
from tilewise.structure.layout import Layout, sparse_layout
from tilewise.structure.lazy import cached_property
from tilewise.structure.pattern import Pattern
from tilewise.structure.permutations import Group, Order, exchange, linked
from tilewise.structure.rows import (
    MAX_BOXES,
    Ints,
    find_keys,
    offsets_of,
    shared_keys,
    spread,
    volumes,
)

# With more unique tiles than this, as in a long banded matrix, only those in use are listed.
_MOST_LISTED = 2**18
# Cells are halved while they hold this many times the independent elements, up to so many cells.
_MOST_CELLS = 2**20
_HALVINGS = ((1.4, _MOST_CELLS), (1.2, 2**18), (1.09, 2**14), (1.04, 2**12))
# A result is computed in boxes that hold this many times the cells, or have this edge.
_REGION_EXCESS, _LEAST_REGION_EDGE = 1.25, 8


class Cells(NamedTuple):
    """Those that are kept, in the order of the fused axis. Each is row-major."""

    pattern: Pattern
    weights: Ints  # how many cells each stands for
    tiles: Ints  # the numbers of each tile of the fused axis, among the tiles with elements
    axis: Axis
    starts: Ints  # of each cell on that axis, and then its extent


@dataclass(frozen=True)
class Bundle:
    axes: Tiling  # with neither spaces nor empty tiles
    group: Group
    listed: bytes | None = None  # the numbers of the unique tiles in use, if they are not all
    edge: int | None = None  # of the cells of a file, if they are not those that would be chosen

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.axes, self.group, self.listed, self.edge))

    @staticmethod
    def of(axes: Sequence[Axis], group: Group) -> "Bundle":
        held = map(held_charges, axes)
        bare = map(charged_axis, map(cuts_of, axes), map(moduli_of, axes), held)
        return _shared(Bundle(tuple(bare), group))

    @cached_property
    def is_complete(self) -> bool:
        """Whether the fused axis has a place for every element."""
        return self.listed is None and self._unique_tiles is not None

    def for_tiles(self, rows: Ints) -> "Bundle":
        """One that has a place for these tiles, if they are unique."""
        if self.is_complete:
            return self
        listed = np.unique(rows[self.are_unique(rows)], axis=0).tobytes()
        return _shared(Bundle(self.axes, self.group, listed))

    def are_unique(self, rows: Ints) -> Ints:
        least = np.take_along_axis(rows, self.group.least(rows).orders, 1)
        return np.flatnonzero((least == rows).all(axis=1))

    def find_tiles(self, rows: Ints) -> Ints:
        """The tile of the fused axis that each is, or −1."""
        return find_keys(*shared_keys([self.cells.tiles, rows], list(map(len, self.axes))))

    def kept_image(self, rows: Ints, cuts: Sequence[Ints]) -> tuple[Ints, Ints]:
        """The element that takes each of these cells to the one that is kept for it."""
        orders, signs, *_ = self.group.least(rows)
        tiles = self._tiles_of(np.take_along_axis(rows, orders, 1), cuts)
        if not self.group.exchange_sign:  # which sorts the tiles with the cells
            then, more, *_ = self.group.least(tiles)
            orders, signs = np.take_along_axis(orders, then, 1), signs * more
        return orders, signs

    @cached_property
    def cells(self) -> Cells:
        cuts, rows = self._finest()
        rows = np.take_along_axis(rows, self.kept_image(rows, cuts)[0], 1)
        pattern = Pattern(tuple(range(len(cuts))), cuts, rows)
        weights, tiles = (
            self.group.size // self.group.least(rows).fixing,
            self._tiles_of(rows, cuts),
        )
        # Tiles of one charge, and cells of one weight, lie together and so form large blocks.
        ties = self.group.least(tiles).fixing
        order = np.lexsort([weights, *tiles.T[::-1], ties, *self._orbit_charges(tiles)])
        pattern, tiles = pattern.take(order), tiles[order]
        starts = offsets_of(volumes(pattern.extents))
        firsts = np.flatnonzero(np.diff(tiles, axis=0, prepend=-1).any(axis=1))
        axis = Axis(np.diff(starts[firsts], append=starts[-1]))
        return Cells(pattern, weights[order], tiles[firsts], axis, starts)

    @cached_property
    def region(self) -> Layout:
        """Few and large boxes that hold all the cells."""
        cells = self.cells.pattern
        for edge in self._edges():
            cuts = self._cuts(edge)
            boxes = cells.regrid(dict(enumerate(cuts)))[0].project(cells.indices)[0]
            if boxes.elements <= _REGION_EXCESS * cells.elements or edge <= _LEAST_REGION_EDGE:
                break
        return sparse_layout(tuple(Axis(np.diff(own)) for own in cuts), boxes)

    def all_unique_tiles(self) -> Pattern:
        cuts = tuple(map(cuts_of, self.axes))
        rows = self._unique_tiles if self.is_complete else self._least_boxes(cuts, MAX_BOXES)
        if rows is None:
            raise TooLargeError(f"a group of axes can have at most {MAX_BOXES:,} unique tiles")
        return Pattern(tuple(range(len(cuts))), cuts, rows)

    @cached_property
    def _unique_tiles(self) -> Ints | None:
        if self.listed is not None:
            return np.frombuffer(self.listed, np.int64).reshape(-1, len(self.axes))
        return self._least_boxes(tuple(map(cuts_of, self.axes)), _MOST_LISTED)

    def _finest(self) -> tuple[tuple[Ints, ...], Ints]:
        """The grid of the cells, and the least of each set of images on it."""
        cuts, rows = tuple(map(cuts_of, self.axes)), self._unique_tiles
        assert rows is not None
        needed, sign = (
            prod(axis.extent for axis in self.axes) / self.group.size,
            self.group.exchange_sign,
        )
        if sign:
            needed = comb(self.axes[0].extent + (len(cuts) - 1) * (sign > 0), len(cuts))
        if self.listed is not None:
            return cuts, self._surviving(rows, cuts)
        if self.edge is not None:
            cuts = self._cuts(self.edge)
            if (rows := self._least_boxes(cuts, _MOST_CELLS)) is None:
                raise InvalidError(f"a group of axes has at most {_MOST_CELLS:,} cells")
            return cuts, rows
        for edge in list(self._edges())[1:]:
            size = volumes(Pattern(tuple(range(len(cuts))), cuts, rows).extents).sum(dtype=float)
            excess = size / needed if needed else inf
            most = next((most for allowed, most in _HALVINGS if excess > allowed), 0)
            if not most or (finer := self._least_boxes(self._cuts(edge), most)) is None:
                break
            cuts, rows = self._cuts(edge), finer
        return cuts, rows

    def _edges(self) -> Iterator[int]:
        """Powers of two, so that all grids of an axis nest. The first cuts no tile."""
        longest = max(max(axis.sizes, default=1) for axis in self.axes)
        return (1 << power for power in range((longest - 1).bit_length(), -1, -1))

    def _cuts(self, edge: int) -> tuple[Ints, ...]:
        cuts = []
        for bounds in map(cuts_of, self.axes):
            tile, step = spread(0 * bounds[1:], -(-np.diff(bounds) // edge))
            cuts.append(np.append(bounds[tile] + edge * step, bounds[-1]))
        return tuple(cuts)

    def _least_boxes(self, cuts: Sequence[Ints], most: int) -> Ints | None:
        """Column by column: no number is below that of an earlier point it could replace."""
        group, rows = self.group, np.zeros((1, 0), np.int64)
        for point, own in enumerate(cuts):
            lows, is_single = np.zeros(len(rows), np.int64), np.diff(own) == 1
            for earlier in (n for n in range(point) if point in group.chain[n]):
                is_odd = group.sign_of(exchange([earlier], [point], group.degree)) < 0
                lows = np.maximum(lows, rows[:, earlier] + is_odd * is_single[rows[:, earlier]])
            if (counts := len(is_single) - lows).sum() > most:
                return None
            source, numbers = spread(lows, counts)
            rows = np.column_stack([rows[source], numbers])
        return self._surviving(rows[self.are_unique(rows)], cuts)

    def _surviving(self, rows: Ints, cuts: Sequence[Ints]) -> Ints:
        """Without the boxes that are zero because an odd element moves none of their elements."""
        if not self.group.is_signed:
            return rows
        extents = Pattern(tuple(range(len(cuts))), tuple(cuts), rows).extents
        apart = np.where(extents > 1, max(map(len, cuts)) + np.arange(len(cuts)), rows)
        return rows.compress(self.group.least(apart).cancels == 0, axis=0)

    def _tiles_of(self, rows: Ints, cuts: Sequence[Ints]) -> Ints:
        return segments_in(rows, cuts, [cuts_of(axis) for axis in self.axes])

    def _orbit_charges(self, tiles: Ints) -> Iterator[Ints]:
        for orbit in linked(
            pair for order, _ in self.group.generators for pair in enumerate(order)
        ):
            total = sum(charges_of(self.axes[n])[tiles[:, n]] for n in orbit)
            yield from reduced(np.asarray(total), moduli_of(self.axes[orbit[0]])).T


@lru_cache(maxsize=256)
def _shared(bundle: Bundle) -> Bundle:
    """An equal one that may have made its tables already."""
    return bundle


class Column(NamedTuple):
    """An axis of a tensor that stands for an array: one of the array's own, or a bundle of them."""

    axes: Order
    bundle: Bundle | None = None


class Arrangement(NamedTuple):
    tiling: Tiling  # of the array
    columns: tuple[Column, ...]

    @staticmethod
    def of(tiling: Tiling, bundled: Sequence[Column] = ()) -> "Arrangement":
        """With each other axis as it is."""
        rest = set(range(len(tiling))).difference(*(column.axes for column in bundled))
        columns = [*bundled, *(Column((axis,)) for axis in rest)]
        return Arrangement(tiling, tuple(sorted(columns, key=lambda column: min(column.axes))))

    @staticmethod
    def packing(tiling: Tiling, group: Group) -> "Arrangement":
        """With a bundle for each factor of the group."""
        own = (Column(x, Bundle.of([tiling[n] for n in x], factor)) for x, factor in group.factors)
        return Arrangement.of(tiling, list(own))

    @property
    def bundled(self) -> list[Column]:
        return [column for column in self.columns if column.bundle]

    @property
    def fused(self) -> Tiling:
        """The axes of the tensor."""
        return tuple(x.cells.axis if x else self.tiling[axes[0]] for axes, x in self.columns)

    @property
    def is_complete(self) -> bool:
        return all(bundle.is_complete for _, bundle in self.columns if bundle)

    @property
    def images(self) -> int:
        """The most elements of the array that one of the tensor stands for."""
        return prod(bundle.group.size for _, bundle in self.columns if bundle)

    def transposed(self, order: Sequence[int]) -> "Arrangement":
        """The same tensor, standing for the array with its axes in another order."""
        columns = (Column(tuple(map(order.index, axes)), own) for axes, own in self.columns)
        return Arrangement(tuple(self.tiling[axis] for axis in order), tuple(columns))


def segments_in(rows: Ints, cuts: Sequence[Ints], coarser: Sequence[Ints]) -> Ints:
    """For boxes on one grid, those of another in which they begin."""
    found = np.empty_like(rows)
    for n, (own, other) in enumerate(zip(cuts, coarser, strict=True)):
        found[:, n] = (other.searchsorted(own[:-1], "right") - 1)[rows[:, n]]
    return found
