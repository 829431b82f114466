"""Finds the sectors of a matrix: sets of rows and columns that meet no others.

A *line* is the rows, or the columns, of one box. A sector is a connected component of the graph
whose nodes are lines and whose edges are stored boxes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from tilewise.errors import TooLargeError
from tilewise.linalg import _native
from tilewise.linalg._matrix import Matrix, finest
from tilewise.linalg._native import COORDS, EXTENTS, FIRST, MEMBER, OFFSET, START, Lines, Mesh
from tilewise.structure.axis import Tiling, bounds_of, charges_of, cuts_of
from tilewise.structure.blocks import Blocks
from tilewise.structure.charges import Moduli
from tilewise.structure.layout import Layout, canonical_layout, sparse_layout
from tilewise.structure.lazy import cached_property
from tilewise.structure.pattern import MAX_BOXES, Pattern
from tilewise.structure.rows import (
    Ints,
    check_boxes,
    is_rising,
    offsets_of,
    row_keys,
    row_major_strides,
    shared_ids,
    spread,
    volumes,
)
from tilewise.structure.rule import Rule, rule_moduli, total_of

_NONE = np.zeros(0, np.int64)


@dataclass(eq=False)
class Side:
    """The rows, or the columns, of all sectors. Each sector has its lines end to end, in order."""

    axes: Tiling
    cuts: tuple[Ints, ...]
    table: Ints  # of the lines
    sectors: Ints  # for each, its elements and its lines

    @staticmethod
    def of(axes: Tiling, cuts: tuple[Ints, ...], coords: Ints, sector: Ints, count: int) -> "Side":
        table = np.empty((len(sector), COORDS + len(cuts)), np.int64)
        table[:, MEMBER], table[:, COORDS:] = sector, coords
        side = Side(axes, cuts, table, np.empty((count, 2), np.int64))
        _native.place_lines(side.native(0), len(table), count, _mesh(cuts))
        return side

    @property
    def sector(self) -> Ints:
        """Of each line."""
        return self.table[:, MEMBER]

    @property
    def start(self) -> Ints:
        """Of each line, within its sector."""
        return self.table[:, START]

    @property
    def size(self) -> Ints:
        """Of each sector."""
        return self.sectors[:, 0]

    @cached_property
    def lines(self) -> Pattern:
        return _pattern(self.cuts, self.table[:, COORDS:])

    @cached_property
    def positions(self) -> list[Ints]:
        """For each sector, keys that sort its elements as NumPy's ``reshape`` would."""
        order, extents = np.argsort(self.sector, kind="stable"), self.lines.extents
        place, within = spread(np.zeros_like(order), volumes(extents)[order])
        line = order[place]
        inside = within[:, None] // row_major_strides(extents)[line] % extents[line]
        keys = row_keys(self.lines.starts[line] + inside, [axis.extent for axis in self.axes])
        return [keys[start:stop] for start, stop in pairwise(offsets_of(self.size).tolist())]

    def natural_order(self, sector: int) -> Ints | None:
        """What takes a sector from the order of its lines to NumPy's; None if they agree."""
        if len(self.axes) < 2 or is_rising(self.positions[sector]):
            return None
        return np.argsort(self.positions[sector])

    def native(self, first_axis: int) -> Lines:
        return Lines(first_axis, len(self.cuts), len(self.table), self.table, self.sectors)


@dataclass(eq=False)
class Grid:
    """Boxes of a matrix, each where a row line and a column line of one sector meet."""

    rows: Side
    columns: Side
    boxes: Pattern
    packed: Ints  # the table of the boxes if they lay end to end
    # Of each sector's rows, if the matrix has a rule and the lines of a sector all agree.
    charges: Ints | None = None

    @staticmethod
    def filled(rows: Side, columns: Side) -> "Grid":
        cuts, sectors = rows.cuts + columns.cuts, len(rows.sectors)
        if (count := int(rows.sectors[:, 1].dot(columns.sectors[:, 1]))) > MAX_BOXES:
            check_boxes(count)
        coords, table = np.empty((count, len(cuts)), np.int64), _table(count, len(cuts))
        sides = rows.native(0), columns.native(len(rows.cuts))
        work = np.empty(sectors + len(columns.table), np.int64)
        _native.fill_sectors(*sides, sectors, _mesh(cuts), coords, table, work)
        return Grid(rows, columns, _pattern(cuts, coords), table)

    @property
    def tiling(self) -> Tiling:
        return self.rows.axes + self.columns.axes

    def table(self, stored: Blocks) -> Ints:
        """For copying the boxes between an array's blocks and the matrices of the sectors."""
        located, table, rank = stored.locate(self.boxes), self.packed.copy(), len(self.tiling)
        table[:, OFFSET], table[:, EXTENTS + rank :] = located.offsets, located.strides
        return table

    def sparse_layout(self, rule: Rule | None) -> tuple[Layout, Ints]:
        """That of a new array with these boxes, and the table for it.

        Each box is usually a block already, and then its place is known.
        """
        tiling, cuts, coords = self.tiling, self.boxes.cuts, self.boxes.coords.copy()
        if all(
            own is cuts_of(axis) or len(own) == 2 for own, axis in zip(cuts, tiling, strict=True)
        ):
            mesh = _mesh(cuts)
            work = np.zeros(len(mesh.cuts), np.int64)
            if (merged := _native.merge_empty_slabs(coords, *coords.shape, mesh, work)) >= 0:
                if merged:
                    cuts = tuple([mesh.cuts[lo:hi] for lo, hi in pairwise(mesh.firsts.tolist())])
                places = self.packed[:, OFFSET].copy(), self.packed[:, EXTENTS + len(cuts) :].copy()
                blocks = Blocks(_pattern(cuts, coords), *places)
                return canonical_layout(tiling, blocks, rule), self.packed
        layout = sparse_layout(tiling, self.boxes, rule)
        return layout, self.table(layout.blocks)


def rectangular(matrix: Matrix, cuts: Sequence[Ints], complete: bool, balanced: bool) -> Grid:
    """The sectors of a matrix. If ``complete``, a line that stores nothing is a sector too.

    If ``balanced``, tall and wide sectors are joined where a rule allows it, so that an isometry
    can take the spare columns of the one to the spare rows of the other.
    """
    split, boxes = matrix.split, matrix.boxes(cuts)
    lone = (_all_lines(cuts[:split]), _all_lines(cuts[split:])) if complete else None
    grid = _found(matrix, boxes, [], lone)
    return _found(matrix, boxes, [_balancing(grid)], lone) if balanced else grid


def square(matrices: Sequence[Matrix], of_matrices: Sequence[Sequence[Ints]]) -> list[Grid]:
    """The common sectors of matrices in which each row goes with the column of its number."""
    first, split = matrices[0], matrices[0].split
    sides = [side for cuts in of_matrices for side in (cuts[:split], cuts[split:])]
    cuts = [finest(*along) for along in zip(*sides, strict=True)]
    boxes = [matrix.boxes(2 * cuts) for matrix in matrices]
    diagonal = np.tile(_all_lines(cuts), 2)
    grids = [
        _found(first, own, [diagonal, *(each.coords for each in boxes if each is not own)], None)
        for own in boxes
    ]
    for grid, matrix in zip(grids, matrices, strict=True):
        grid.rows.axes, grid.columns.axes = matrix.tiling[:split], matrix.tiling[split:]
    return grids


def right_side(b: Matrix, cuts: Sequence[Ints], rows: Side) -> Grid:
    """The columns of ``b`` by the sectors of ``rows``. Several sectors may have the same one."""
    split, count = b.split, len(rows.size)
    boxes = b.boxes([*rows.cuts, *cuts[split:]])
    keyed = np.column_stack([rows.sector[rows.lines.find(boxes)], boxes.coords[:, split:]])
    lines = shared_ids([keyed], [count, *boxes.grid[split:]])[0]
    columns = Side.of(b.tiling[split:], boxes.cuts[split:], lines[:, 1:], lines[:, 0], count)
    grid = Grid.filled(Side(b.tiling[:split], rows.cuts, rows.table, rows.sectors), columns)
    is_stored = boxes.find(grid.boxes) >= 0
    grid.boxes, grid.packed = grid.boxes.take(is_stored), grid.packed[is_stored]
    grid.packed[:, FIRST] = grid.packed[:, OFFSET] = offsets_of(volumes(grid.boxes.extents))[:-1]
    return grid


def _found(
    matrix: Matrix, boxes: Pattern, links: list[Ints], lone: tuple[Ints, Ints] | None
) -> Grid:
    """``links`` are further boxes that only join lines, and ``lone`` further lines of each side."""
    split, cuts, tiling = matrix.split, boxes.cuts, matrix.tiling
    joined = np.concatenate([boxes.coords, *links]) if links else boxes.coords
    listed = [joined[:, :split], joined[:, split:]]
    if lone is not None:
        listed = [np.concatenate(pair) for pair in zip(listed, lone, strict=True)]
    entries, charging = len(listed[0]) + len(listed[1]), _charging(matrix, cuts)
    rows, columns = [
        Lines(first, rank, count, np.empty((count, COORDS + rank), np.int64), sectors)
        for first, (count, rank), sectors in [
            (0, listed[0].shape, np.empty((entries, 2), np.int64)),
            (split, listed[1].shape, np.empty((entries, 2), np.int64)),
        ]
    ]
    table, charges = _table(len(boxes), len(cuts)), np.empty((entries, charging.parts), np.int64)
    work = np.empty(4 + (5 + charging.parts) * entries, np.int64)
    _native.find_sectors(
        *(listed[0].copy(), listed[1].copy(), len(joined), len(table), _mesh(cuts), charging),
        *(rows, columns, table, charges, work),
    )
    height, width, count, agree = work[:4].tolist()
    return Grid(
        Side(tiling[:split], cuts[:split], rows.table[:height], rows.sectors[:count]),
        Side(tiling[split:], cuts[split:], columns.table[:width], columns.sectors[:count]),
        *(boxes, table, charges[:count] if charging.parts and agree else None),
    )


def _charging(matrix: Matrix, cuts: Sequence[Ints]) -> _native.Charging:
    if (rule := matrix.rule) is None:
        return _native.Charging(0, _NONE, _NONE)
    moduli, segments = rule_moduli(rule, matrix.tiling), []
    for sign, axis, own in zip(rule.signs, matrix.tiling, cuts, strict=True):
        if sign and own is bounds_of(axis):
            segments.append(charges_of(axis))
        elif sign:
            segments.append(charges_of(axis)[bounds_of(axis).searchsorted(own[:-1], "right") - 1])
    return _native.Charging(len(moduli), _as_numbers(rule, moduli), np.concatenate(segments))


@lru_cache(maxsize=256)
def _as_numbers(rule: Rule, moduli: Moduli) -> Ints:
    return np.array([*moduli, *total_of(rule, moduli), *rule.signs], np.int64)


def _balancing(grid: Grid) -> Ints:
    """Boxes that join the tall and the wide sectors of each charge."""
    excess, kind = grid.rows.size - grid.columns.size, np.zeros_like(grid.rows.size)
    if grid.charges is not None:
        kind = np.unique(grid.charges, axis=0, return_inverse=True)[1]
    tall, wide = np.flatnonzero(excess > 0), np.flatnonzero(excess < 0)
    one_tall, one_wide = np.full((2, len(kind)), -1)
    one_tall[kind[tall]], one_wide[kind[wide]] = tall, wide
    pairs = np.hstack([[tall, one_wide[kind[tall]]], [one_tall[kind[wide]], wide]])
    halves = []
    for side, sectors in zip((grid.rows, grid.columns), pairs[:, (pairs >= 0).all(0)], strict=True):
        some_line = np.zeros_like(kind)
        some_line[side.sector] = np.arange(len(side.table))
        halves.append(side.lines.coords[some_line[sectors]])
    return np.hstack(halves)


def _all_lines(cuts: Sequence[Ints]) -> Ints:
    if prod(grid := [len(c) - 1 for c in cuts]) > MAX_BOXES:
        raise TooLargeError(f"this matrix has over {MAX_BOXES:,} rows or columns of tiles")
    return np.indices(grid, np.int64).reshape(len(grid), prod(grid)).T


def _mesh(cuts: Sequence[Ints]) -> Mesh:
    return Mesh(np.concatenate(cuts or [_NONE]), _firsts(*map(len, cuts)).copy())


@lru_cache(maxsize=256)
def _firsts(*lengths: int) -> Ints:
    return np.array([0, *accumulate(lengths)])


def _table(boxes: int, rank: int) -> Ints:
    return np.empty((boxes, EXTENTS + 2 * rank), np.int64)


def _pattern(cuts: tuple[Ints, ...], coords: Ints) -> Pattern:
    return Pattern(tuple(range(len(cuts))), cuts, coords)
