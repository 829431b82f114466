"""Finds the sectors of a matrix: sets of rows and columns that meet no others.

A *line* is the rows, or the columns, of one box. A sector is a connected component of the graph
whose nodes are lines and whose edges are stored boxes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from tilewise.errors import TooLargeError
from tilewise.linalg._matrix import Matrix
from tilewise.plan.merge import Direction
from tilewise.plan.pair import Entries
from tilewise.runtime.cache import plans
from tilewise.structure.axis import Tiling, bounds_of, charges_of
from tilewise.structure.blocks import Blocks
from tilewise.structure.charges import Moduli, reduced
from tilewise.structure.layout import Layout, with_blocks
from tilewise.structure.lazy import cached_property
from tilewise.structure.pattern import MAX_BOXES, Pattern
from tilewise.structure.rows import (
    Ints,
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
from tilewise.structure.rule import Rule, rule_moduli

# What a grid is taken to hold in Python objects, those of its layouts included.
_GRID_OVERHEAD = 16384


@dataclass(frozen=True, eq=False)
class Side:
    """The rows, or the columns, of all sectors. Each sector has its lines end to end, in order."""

    axes: Tiling
    lines: Pattern
    sector: Ints  # of each line
    start: Ints  # of each line, within its sector
    size: Ints  # of each sector

    @staticmethod
    def of(axes: Tiling, lines: Pattern, sector: Ints, count: int) -> "Side":
        laid = Direction.of(sector, volumes(lines.extents))
        size = np.zeros(count, np.int64)
        size[: len(laid.size)] = laid.size
        return Side(axes, lines, sector, laid.start, size)

    def with_axes(self, axes: Tiling) -> "Side":
        return Side(axes, self.lines, self.sector, self.start, self.size)

    def charges(self, signs: Sequence[int], moduli: Moduli) -> Ints:
        """The signed sum of each line's charges."""
        return _charges(self.axes, self.lines, signs, moduli)

    @cached_property
    def positions(self) -> list[Ints]:
        """For each sector, keys that sort its elements as NumPy's ``reshape`` would."""
        order, extents = np.argsort(self.sector, kind="stable"), self.lines.extents
        place, within = spread(np.zeros_like(order), volumes(extents)[order])
        line = order[place]
        inside = within[:, None] // row_major_strides(extents)[line] % extents[line]
        keys = row_keys(self.lines.starts[line] + inside, [axis.extent for axis in self.axes])
        return np.split(keys, np.cumsum(self.size))[:-1]

    def natural_order(self, sector: int) -> Ints | None:
        """What takes a sector from the order of its lines to NumPy's; None if they agree."""
        if len(self.axes) < 2 or is_rising(self.positions[sector]):
            return None
        return np.argsort(self.positions[sector])


@dataclass(frozen=True, eq=False)
class Grid:
    """Boxes of a matrix, each where a row and a column of one sector meet."""

    rows: Side
    columns: Side
    entries: Entries
    _layouts: dict[object, Layout] = field(default_factory=dict)

    @staticmethod
    def filled(rows: Side, columns: Side) -> "Grid":
        return Grid(rows, columns, Entries(*match_keys(rows.sector, columns.sector)))

    @property
    def tiling(self) -> Tiling:
        return self.rows.axes + self.columns.axes

    @property
    def nbytes(self) -> int:
        """About what it holds once it has a layout, and its sides their positions."""
        numbers = len(self.entries.rows) * 4 * (len(self.tiling) + 1)
        for side in (self.rows, self.columns):
            numbers += len(side.lines) * 2 * (len(side.axes) + 1) + int(side.size.sum())
        return _GRID_OVERHEAD + 8 * numbers

    def layout(self, offsets: Ints, sparse: bool, rule: Rule | None) -> Layout:
        """With each sector as a row-major matrix at its offset."""
        if (key := (offsets.tobytes(), sparse, rule)) not in self._layouts:
            blocks = self.blocks(offsets)
            self._layouts[key] = with_blocks(Layout(self.tiling, sparse, blocks, rule), blocks)
        return self._layouts[key]

    def blocks(self, offsets: Ints) -> Blocks:
        """Where the boxes then lie."""
        rows, columns, (row, column) = self.rows, self.columns, self.entries
        sector = rows.sector[row]
        width = columns.size[sector]
        coords = np.hstack([rows.lines.coords[row], columns.lines.coords[column]])
        strides = [
            row_major_strides(rows.lines.extents)[row] * width[:, None],
            row_major_strides(columns.lines.extents)[column],
        ]
        return Blocks(
            Pattern(tuple(range(coords.shape[1])), rows.lines.cuts + columns.lines.cuts, coords),
            offsets[sector] + rows.start[row] * width + columns.start[column],
            np.hstack(strides),
        )


def rectangular(matrix: Matrix, complete: bool, cuts: Sequence[Ints] | None = None) -> Grid:
    """The sectors of a matrix. If ``complete``, a line that stores nothing is a sector too."""
    if cuts is not None:
        return _rectangular(matrix, complete, cuts)
    grid: Grid | None = plans.get(key := (rectangular, matrix.structure, complete))
    if grid is None:
        grid = _rectangular(matrix, complete, matrix.cuts)
        plans.put(key, grid, grid.nbytes + matrix.tensor.layout.nbytes)
    return grid


def _rectangular(matrix: Matrix, complete: bool, cuts: Sequence[Ints]) -> Grid:
    split, boxes = matrix.split, matrix.boxes(cuts)
    rows, (row,) = _lines(boxes.cuts[:split], [boxes.coords[:, :split]], complete)
    columns, (column,) = _lines(boxes.cuts[split:], [boxes.coords[:, split:]], complete)
    count, sector = _components(len(rows) + len(columns), row, len(rows) + column)
    sector = _by_charge(matrix, rows, sector, count)
    return Grid(
        Side.of(matrix.tiling[:split], rows, sector[: len(rows)], count),
        Side.of(matrix.tiling[split:], columns, sector[len(rows) :], count),
        Entries(row, column),
    )


def square(matrices: Sequence[Matrix], row_cuts: Sequence[Ints] | None = None) -> list[Grid]:
    """The common sectors of matrices in which each row goes with the column of its number."""
    split = matrices[0].split
    grids = [cuts for m in matrices for cuts in (m.cuts[:split], m.cuts[split:])]
    cuts = list(map(sorted_union, *grids, grids[0] if row_cuts is None else row_cuts))
    boxes = [matrix.boxes(2 * cuts).coords for matrix in matrices]
    lines, ends = _lines(cuts, [half for b in boxes for half in np.hsplit(b, [split])], True)
    count, sector = _components(len(lines), np.concatenate(ends[::2]), np.concatenate(ends[1::2]))
    side = Side.of((), lines, _by_charge(matrices[0], lines, sector, count), count)
    return [
        Grid(side.with_axes(m.tiling[:split]), side.with_axes(m.tiling[split:]), Entries(*pair))
        for m, pair in zip(matrices, zip(ends[::2], ends[1::2], strict=True), strict=True)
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
    return Grid(rows.with_axes(b.tiling[:split]), columns, Entries(row, column))


def _lines(cuts: Sequence[Ints], tables: list[Ints], complete: bool) -> tuple[Pattern, list[Ints]]:
    """The distinct lines, or all there are; and those of the tables among them."""
    grid, indices = [len(c) - 1 for c in cuts], tuple(range(len(cuts)))
    if not complete:
        coords, numbers = shared_ids(tables, grid)
        return Pattern(indices, tuple(cuts), coords), numbers
    if prod(grid) > MAX_BOXES:
        raise TooLargeError(f"this matrix has over {MAX_BOXES:,} rows or columns of tiles")
    coords = np.indices(grid, np.int64).reshape(len(grid), prod(grid)).T
    return Pattern(indices, tuple(cuts), coords), [row_keys(table, grid) for table in tables]


def _components(nodes: int, first: Ints, second: Ints) -> tuple[int, Ints]:
    from scipy.sparse import csgraph, csr_array

    # In the very form that SciPy works on, since converting would cost more than the search.
    starts = offsets_of(np.bincount(first, minlength=nodes))
    graph = csr_array((np.ones(len(first)), second[first.argsort()], starts), (nodes, nodes))
    count, component = csgraph.connected_components(graph, directed=False)
    return count, component.astype(np.int64)


def _by_charge(matrix: Matrix, rows: Pattern, sector: Ints, count: int) -> Ints:
    """The sectors numbered by the charges of their rows, which ``sector`` lists first."""
    if matrix.rule is None:
        return sector
    moduli, split = rule_moduli(matrix.rule, matrix.tiling), matrix.split
    charges = np.zeros((count, len(moduli)), np.int64)
    signs = matrix.rule.signs[:split]
    charges[sector[: len(rows)]] = _charges(matrix.tiling[:split], rows, signs, moduli)
    return np.argsort(np.lexsort(charges.T[::-1]))[sector]


def _charges(axes: Tiling, lines: Pattern, signs: Sequence[int], moduli: Moduli) -> Ints:
    total = np.zeros((len(lines), len(moduli)), np.int64)
    for axis, sign, starts in zip(axes, signs, lines.starts.T, strict=True):
        if sign:
            total += sign * charges_of(axis)[np.searchsorted(bounds_of(axis), starts, "right") - 1]
    return reduced(total, moduli)
