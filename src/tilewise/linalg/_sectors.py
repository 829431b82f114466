"""Finds the sectors of a matrix: sets of rows and columns that meet no others.

A *line* is the rows, or the columns, of one box. A sector is a connected component of the graph
whose nodes are lines and whose edges are stored boxes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from tilewise.errors import TooLargeError
from tilewise.linalg import _native
from tilewise.linalg._matrix import Matrix
from tilewise.structure.axis import Tiling, bounds_of, charges_of
from tilewise.structure.blocks import Blocks
from tilewise.structure.charges import reduced
from tilewise.structure.lazy import cached_property
from tilewise.structure.pattern import MAX_BOXES, Pattern
from tilewise.structure.rows import (
    Ints,
    distinct,
    is_rising,
    match_keys,
    offsets_of,
    row_keys,
    row_major_strides,
    shared_ids,
    sorted_union,
    spread,
    volumes,
)
from tilewise.structure.rule import rule_moduli, total_of

# What a grid is taken to hold in Python objects.
_GRID_OVERHEAD = 8192


@dataclass(eq=False)
class Side:
    """The rows, or the columns, of all sectors. Each sector has its lines end to end, in order."""

    axes: Tiling
    lines: Pattern
    sector: Ints  # of each line
    start: Ints  # of each line, within its sector
    size: Ints  # of each sector

    @staticmethod
    def of(axes: Tiling, lines: Pattern, sector: Ints, count: int) -> "Side":
        lengths, order = volumes(lines.extents), sector.argsort(kind="stable")
        ends = offsets_of(lengths[order])
        bounds = ends[sector[order].searchsorted(np.arange(count + 1))]
        start = np.empty_like(order)
        start[order] = ends[:-1]
        return Side(axes, lines, sector, start - bounds[sector], bounds[1:] - bounds[:-1])

    @cached_property
    def positions(self) -> list[Ints]:
        """For each sector, keys that sort its elements as NumPy's ``reshape`` would."""
        order, extents = np.argsort(self.sector, kind="stable"), self.lines.extents
        place, within = spread(np.zeros_like(order), volumes(extents)[order])
        line = order[place]
        inside = within[:, None] // row_major_strides(extents)[line] % extents[line]
        keys = row_keys(self.lines.starts[line] + inside, [axis.extent for axis in self.axes])
        bounds = offsets_of(self.size).tolist()
        return [keys[bounds[n] : bounds[n + 1]] for n in range(len(self.size))]

    def natural_order(self, sector: int) -> Ints | None:
        """What takes a sector from the order of its lines to NumPy's; None if they agree."""
        if len(self.axes) < 2 or is_rising(self.positions[sector]):
            return None
        return np.argsort(self.positions[sector])


@dataclass(eq=False)
class Grid:
    """Boxes of a matrix, each where a row line and a column line of one sector meet."""

    rows: Side
    columns: Side
    row: Ints  # the line of each box
    column: Ints
    boxes: Pattern
    # Of each sector's rows, if the matrix has a rule and the lines of a sector all agree.
    charges: Ints | None = None

    @staticmethod
    def filled(rows: Side, columns: Side) -> "Grid":
        row, column = match_keys(rows.sector, columns.sector)
        coords = np.concatenate([rows.lines.coords[row], columns.lines.coords[column]], axis=1)
        boxes = Pattern(tuple(range(coords.shape[1])), rows.lines.cuts + columns.lines.cuts, coords)
        return Grid(rows, columns, row, column, boxes)

    @property
    def tiling(self) -> Tiling:
        return self.rows.axes + self.columns.axes

    @property
    def nbytes(self) -> int:
        """About what it holds once it has a table, and its sides their positions."""
        numbers = 5 * (self.boxes.coords.size + 2 * len(self.row))
        for side in (self.rows, self.columns):
            numbers += 2 * (side.lines.coords.size + len(side.lines)) + sum(side.size.tolist())
        return _GRID_OVERHEAD + 8 * numbers

    def table(self, stored: Blocks) -> Ints:
        """For copying the boxes between an array's blocks and the matrices of the sectors."""
        located, extents = stored.locate(self.boxes), self.boxes.extents
        table = np.empty((len(extents), _native.EXTENTS + 2 * extents.shape[1]), np.int64)
        table[:, _native.FIRST] = offsets_of(volumes(extents))[:-1]
        table[:, _native.OFFSET] = located.offsets
        table[:, _native.SECTOR] = self.rows.sector[self.row]
        table[:, _native.ROW] = self.rows.start[self.row]
        table[:, _native.COLUMN] = self.columns.start[self.column]
        np.concatenate([extents, located.strides], axis=1, out=table[:, _native.EXTENTS :])
        return table

    def blocks(self, offsets: Ints) -> Blocks:
        """Where the boxes lie if each sector is a row-major matrix at its offset."""
        rows, columns, row, column = self.rows, self.columns, self.row, self.column
        sector = rows.sector[row]
        width = columns.size[sector]
        strides = [
            row_major_strides(rows.lines.extents)[row] * width[:, None],
            row_major_strides(columns.lines.extents)[column],
        ]
        corners = offsets[sector] + rows.start[row] * width + columns.start[column]
        return Blocks(self.boxes, corners, np.hstack(strides))


def rectangular(matrix: Matrix, cuts: Sequence[Ints], complete: bool, balanced: bool) -> Grid:
    """The sectors of a matrix. If ``complete``, a line that stores nothing is a sector too.

    If ``balanced``, tall and wide sectors are joined where a rule allows it, so that an isometry
    can take the spare columns of the one to the spare rows of the other.
    """
    split, boxes = matrix.split, matrix.boxes(cuts)
    rows, row = _lines(boxes.cuts[:split], boxes.coords[:, :split], complete)
    columns, column = _lines(boxes.cuts[split:], boxes.coords[:, split:], complete)
    count, sector = _native.components(len(rows) + len(columns), row, len(rows) + column)
    charges = None if matrix.rule is None else _line_charges(matrix, rows, columns)
    if balanced:
        excess = np.concatenate([volumes(rows.extents), -volumes(columns.extents)])
        count, sector = _balanced(sector, np.bincount(sector, excess, count), charges)
    if charges is not None:
        sector, charges = _by_charge(sector, count, charges)
    return Grid(
        Side.of(matrix.tiling[:split], rows, sector[: len(rows)], count),
        Side.of(matrix.tiling[split:], columns, sector[len(rows) :], count),
        *(row, column, boxes, charges),
    )


def square(matrices: Sequence[Matrix], row_cuts: Sequence[Ints] = ()) -> list[Grid]:
    """The common sectors of matrices in which each row goes with the column of its number."""
    first, split = matrices[0], matrices[0].split
    grids = [cuts for m in matrices for cuts in (m.cuts[:split], m.cuts[split:])]
    cuts = list(map(sorted_union, *grids, row_cuts or grids[0]))
    boxes = [matrix.boxes(2 * cuts) for matrix in matrices]
    halves = [half for each in boxes for half in (each.coords[:, :split], each.coords[:, split:])]
    lines = _lines(cuts, halves[0], True)[0]
    ends = [row_keys(half, lines.grid) for half in halves]
    edges = np.concatenate(ends[::2]), np.concatenate(ends[1::2])
    (count, sector), charges = _native.components(len(lines), *edges), None
    if first.rule is not None:
        of_lines = _line_charges(first, lines, None)
        sector, charges = _by_charge(sector, count, of_lines)
        # They differ under a rule such as q + q' = 0.
        charges = charges if np.array_equal(charges[sector], of_lines) else None
    side = Side.of((), lines, sector, count)
    return [
        Grid(
            replace(side, axes=matrix.tiling[:split]),
            replace(side, axes=matrix.tiling[split:]),
            *(ends[2 * n], ends[2 * n + 1], boxes[n], charges),
        )
        for n, matrix in enumerate(matrices)
    ]


def right_side(b: Matrix, rows: Side) -> Grid:
    """The boxes of ``b`` by the sectors of ``rows``. Several sectors may have the same column."""
    split, count = b.split, len(rows.size)
    boxes = b.boxes([*rows.lines.cuts, *b.cuts[split:]])
    row = rows.lines.find(boxes)
    keyed = np.column_stack([rows.sector[row], boxes.coords[:, split:]])
    lines, (column,) = shared_ids([keyed], [count, *boxes.grid[split:]])
    pattern = Pattern(tuple(range(len(b.tiling) - split)), boxes.cuts[split:], lines[:, 1:])
    columns = Side.of(b.tiling[split:], pattern, lines[:, 0], count)
    return Grid(replace(rows, axes=b.tiling[:split]), columns, row, column, boxes)


def _lines(cuts: Sequence[Ints], coords: Ints, complete: bool) -> tuple[Pattern, Ints]:
    """The distinct lines, or all there are; and the line of each row of ``coords``."""
    grid, indices = [len(c) - 1 for c in cuts], tuple(range(len(cuts)))
    if not complete:
        first, numbers = distinct(row_keys(coords, grid))
        return Pattern(indices, tuple(cuts), coords[first]), numbers
    if prod(grid) > MAX_BOXES:
        raise TooLargeError(f"this matrix has over {MAX_BOXES:,} rows or columns of tiles")
    every = np.indices(grid, np.int64).reshape(len(grid), prod(grid)).T
    return Pattern(indices, tuple(cuts), every), row_keys(coords, grid)


def _line_charges(matrix: Matrix, rows: Pattern, columns: Pattern | None) -> Ints:
    """The charge of each row line; then for each column line, that of the rows that it may meet."""
    rule, split = matrix.rule, matrix.split
    assert rule is not None
    moduli = rule_moduli(rule, matrix.tiling)
    charges = np.zeros((len(rows) + len(columns or ()), len(moduli)), np.int64)
    sides = [(rows, charges[: len(rows)], 0, 1)]
    if columns is not None:
        charges[len(rows) :] = total_of(rule, moduli)
        sides.append((columns, charges[len(rows) :], split, -1))
    for lines, sums, first, turn in sides:
        for column, cuts in enumerate(lines.cuts):
            if sign := turn * rule.signs[first + column]:
                axis = matrix.tiling[first + column]
                tiles, bounds = lines.coords[:, column], bounds_of(axis)
                if cuts is not bounds:
                    tiles = bounds.searchsorted(cuts[tiles], "right") - 1
                (np.add if sign > 0 else np.subtract)(sums, charges_of(axis)[tiles], out=sums)
    return reduced(charges, moduli)


def _by_charge(sector: Ints, count: int, of_lines: Ints) -> tuple[Ints, Ints]:
    """The sectors of the lines, renumbered in the order of their charges; and those charges."""
    charges = np.empty((count, of_lines.shape[1]), np.int64)
    charges[sector] = of_lines
    order = np.lexsort(charges.T[::-1])
    return order.argsort()[sector], charges[order]


def _balanced(sector: Ints, excess: Ints, of_lines: Ints | None) -> tuple[int, Ints]:
    """``excess`` is how many more rows than columns each sector has."""
    kind = np.zeros(len(excess), np.int64)
    if of_lines is not None:
        kind[sector] = np.unique(of_lines, axis=0, return_inverse=True)[1]
    mixed = np.isin(kind, np.intersect1d(kind[excess > 0], kind[excess < 0]))
    labels = np.where(mixed & (excess != 0), len(kind) + kind, np.arange(len(kind)))
    first, numbers = distinct(labels)
    return len(first), numbers[sector]
