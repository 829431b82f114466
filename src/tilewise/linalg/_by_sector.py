"""The work on sparse arrays, whose sectors follow from the tiles that they store."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.arrays.array import Array
from tilewise.dtypes import DType, real_type
from tilewise.linalg import _native
from tilewise.linalg._dense import Columns, Dense, LinAlgError
from tilewise.linalg._matrix import Matrix
from tilewise.linalg._sectors import Grid, Side, rectangular, right_side, square
from tilewise.linalg._work import COLUMNS, RIGHT, ROWS, Bond, Choice, Needs, Work
from tilewise.plan.merge import Direction
from tilewise.runtime.options import options
from tilewise.runtime.tensor import Spread, Tensor
from tilewise.structure.axis import Axis
from tilewise.structure.cache import Cache
from tilewise.structure.charges import group_name
from tilewise.structure.layout import Layout, dense_layout, interned, sparse_layout
from tilewise.structure.owners import on_ranks
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints, offsets_of, sorted_union
from tilewise.structure.rule import Rule, checked_rule, obeying, rule_moduli
from tilewise.tensors.local import from_everyone

# Sweeps factorise matrices of one structure again and again, and keep the same vectors.
_known: Cache[Any] = Cache(least_bytes=8 << 20, most_bytes=256 << 20, spared=32)


class _Placement(NamedTuple):
    """How the sectors of a matrix lie in an array."""

    grid: Grid
    layout: Layout
    table: Ints  # for ``copy_boxes``


class BySector(Work):
    def __init__(self, needs: Needs, operands: Sequence[Matrix]) -> None:
        super().__init__(needs, operands)
        self._check_extents([matrix.extents for matrix in operands])
        shaping = needs.paired, needs.complete, needs.balanced
        self._key = (*[(matrix.structure, matrix.is_right_side) for matrix in operands], shaping)
        found: list[_Placement] | None = _known.get(self._key)
        if found is None:
            found = [
                _Placement(grid, matrix.tensor.layout, grid.table(matrix.blocks))
                for matrix, grid in zip(operands, self._grids(), strict=True)
            ]
            _known.put(self._key, found, sum([_nbytes(each) for each in found]))
        self._placements, self._grid = found, found[0].grid
        self._sides = self._grid.rows, self._grid.columns, found[-1].grid.columns
        heights, widths = self._grid.rows.size, self._grid.columns.size
        self._everyones = list(zip(heights.tolist(), widths.tolist(), strict=True))
        for height, width in self._everyones if needs.regular else ():
            if height != width:
                raise LinAlgError(
                    f"a is singular: its stored tiles make a sector of {height} by {width}"
                )
        self._mine, self.shapes = list(range(len(heights))), self._everyones
        if self._home is not None:
            costs = heights * widths * np.minimum(heights, widths).astype(float)
            self._owners = _shared_out(costs, self._home.comm.size)
            self._mine = np.flatnonzero(self._owners == self._home.comm.rank).tolist()
            self.shapes = [self._everyones[sector] for sector in self._mine]
        self._scales: dict[int, float] = {}
        self._lengths: list[int] = []  # how many values each sector has
        self.check_size()

    def _grids(self) -> list[Grid]:
        a, b, needs = self.a, self.operands[-1], self.needs
        row_cuts = b.cuts[: a.split] if b.is_right_side else []
        if needs.paired:
            grids = square([m for m in self.operands if not m.is_right_side], row_cuts)
        else:
            cuts = a.cuts
            cuts[: len(row_cuts)] = map(sorted_union, cuts, row_cuts)
            grids = [rectangular(a, cuts, needs.complete, needs.balanced)]
        return [*grids, right_side(b, grids[0].rows)] if b.is_right_side else grids

    def gather(self, operand: int = 0) -> list[Dense]:
        matrix, (grid, layout, table) = self.operands[operand], self._placements[operand]
        with self.running():
            target, flat, matrices = self._allocate(grid, True, None, self.dtype)
            if self._home or layout.elements < flat.size:
                flat.fill(0)
        if target is not None:
            self._send(matrix, target)
        elif len(table):
            source = self._source(matrix)
            if source.layout is not layout:
                table = grid.table(replace(matrix, tensor=source).blocks)
            with self.running():
                self.library.copy_boxes(source.buffer, table, matrix.split, matrices, True)
        with self.running():
            own = self._largest(flat, matrix.name)
            sides = (ROWS, RIGHT if matrix.is_right_side else COLUMNS)
            matrices = self._reordered(matrices, sides, back=False)
        self._scales[operand] = max(from_everyone(self._home, own))
        return matrices

    def scale(self, operand: int = 0) -> float:
        return self._scales[operand]

    def parity(self) -> int:
        if any(height != width for height, width in self._everyones):
            return 1
        rows, columns = (
            np.concatenate([np.zeros(0, np.int64), *side.positions]) for side in self._sides[:2]
        )
        cycles = _native.components(len(rows), rows, columns)[0]
        return -1 if (len(rows) - cycles) % 2 else 1

    def echelon(self, side: int) -> Bond:
        """Without a rule the places follow the lines, which keeps the whole factor triangular."""
        counts = [min(shape) for shape in self._everyones]
        sectors = np.arange(len(counts)).repeat(counts)
        if self.a.rule is None and len(counts) > 1:
            positions = self._sides[side].positions
            firsts = [np.sort(keys)[:n] for keys, n in zip(positions, counts, strict=True)]
            sectors = sectors[np.argsort(np.concatenate(firsts))]
        widths = [counts[sector] for sector in self._mine]
        return Bond([slice(None)] * len(widths), widths, [], sectors)

    def extended(self, bond: Bond, side: int, full: bool) -> Bond:
        """The further places go to the first sectors that have room for them."""
        lacking = (self.a.shape[side] if full else min(self.a.shape)) - len(bond.sectors)
        if not lacking:
            return bond
        counts = np.bincount(bond.sectors, minlength=len(self._everyones))
        room = self._sides[side].size - counts
        taken = np.clip(lacking - offsets_of(room)[:-1], 0, room)
        sectors = np.concatenate([bond.sectors, np.arange(len(room)).repeat(taken)])
        values = [np.pad(each, (0, lacking)) for each in bond.values]
        widths = (counts + taken)[self._mine].tolist()
        return Bond(bond.columns, widths, values, sectors, bond.discarded, False)

    def matrix(
        self,
        parts: Sequence[Dense],
        sides: tuple[int, int],
        rule: Rule | None = None,
        dtype: DType | None = None,
    ) -> Array:
        placement: _Placement | None = _known.get(key := (self._key, sides, rule))
        if placement is None:
            grid = Grid.filled(self._sides[sides[0]], self._sides[sides[1]])
            holds = rule and any(rule.signs) and obeying(rule, grid.tiling, grid.boxes)[1].all()
            sparse = self.operands[-1 if RIGHT in sides else 0].sparse
            placement = _placed(grid, sparse, checked_rule(rule, grid.tiling) if holds else None)
            _known.put(key, placement, _nbytes(placement))
        return self._scattered(placement, parts, sides, dtype or self.dtype)

    def vector(self, bond: Bond) -> Array:
        return self._replicated(bond.values[0], self._bond_side(bond).axes)

    def column_sums(self, parts: Sequence[Dense]) -> Array:
        whole = self.matrix(parts, (ROWS, RIGHT), dtype=real_type(self.dtype))
        with options(threshold=0):
            sums: Array = whole.sum(axis=tuple(range(self.a.split)))
        return sums

    def parted(self, of_problems: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        bounds = offsets_of(np.array(self._lengths, np.int64)).tolist()
        return [of_problems[0][bounds[sector] : bounds[sector + 1]] for sector in self._mine]

    def _joined(self, values: list[NDArray[Any]], dtype: DType) -> list[NDArray[Any]]:
        if self._home is not None:
            of_ranks = list(map(iter, from_everyone(self._home, values)))
            values = [next(of_ranks[owner]) for owner in self._owners.tolist()]
        self._lengths = [len(each) for each in values]
        return [np.concatenate(values, dtype=dtype) if values else np.zeros(0, dtype)]

    def _bond(self, values: list[NDArray[Any]], choices: list[Choice], sort: bool) -> Bond:
        (places, discarded), starts = choices[0], offsets_of(np.array(self._lengths, np.int64))
        rising = np.sort(places)
        places = places if sort else rising
        sectors = starts.searchsorted(places, "right") - 1
        within = rising - starts[np.sort(sectors) if sort else sectors]
        bounds, numbers = rising.searchsorted(starts).tolist(), within.tolist()
        columns: list[Columns] = []
        widths, is_plain = [], True
        for sector in self._mine:
            start, stop = bounds[sector], bounds[sector + 1]
            first = numbers[start] if start < stop else 0
            widths.append(stop - start)
            if start == stop or numbers[stop - 1] - first == stop - 1 - start:
                columns.append(slice(first, first + stop - start))
            else:
                columns.append(within[start:stop])
                is_plain = False
        is_plain = is_plain and self._home is None
        return Bond(columns, widths, [values[0][places]], sectors, discarded, is_plain)

    def _factor(self, bond: Bond, side: int, parts: Sequence[Dense]) -> Array:
        """The bond has the charge of the rows, so the factor of the columns keeps the total."""
        placement: _Placement | None = _known.get(key := (self._key, side, bond.sectors.tobytes()))
        if placement is None:
            new, own = self._bond_side(bond), self._sides[side]
            grid = Grid.filled(own, new) if side == ROWS else Grid.filled(new, own)
            rule = self.a.rule if self._grid.charges is not None else None
            placement = _placed(
                grid, self.a.sparse, rule and _factor_rule(rule, self.a.split, side)
            )
            _known.put(key, placement, _nbytes(placement))
        sides = (ROWS, None) if side == ROWS else (None, COLUMNS)
        return self._scattered(placement, parts, sides, self.dtype)

    def _all_shapes(self) -> Iterable[tuple[int, int]]:
        return self._everyones

    def _bond_side(self, bond: Bond) -> Side:
        """A sparse matrix's has a tile for each run of vectors from one sector."""
        key, sectors = (self._key, bond.sectors.tobytes()), bond.sectors
        side: Side | None = bond.side or _known.get(key)
        if side is None:
            is_cut = np.ones(len(sectors) + 1, bool)
            np.not_equal(sectors[1:], sectors[:-1], out=is_cut[1:-1])
            (cuts,) = is_cut.nonzero()
            sector, sizes = sectors[cuts[:-1]], cuts[1:] - cuts[:-1]
            if self.a.rule is not None and self._grid.charges is not None:
                group = group_name(rule_moduli(self.a.rule, self.a.tiling))
                axis = Axis(sizes, charges=self._grid.charges[sector], group=group)
            elif self.a.sparse and len(sector) > 1:
                axis = Axis(sizes)
            else:
                axis = self._plain_axis(len(sectors))
            lines = Pattern((0,), (cuts,), np.arange(len(sector))[:, None])
            side = Side.of((axis,), lines, sector, len(self._everyones))
            _known.put(key, side, self.a.tensor.layout.nbytes + 8 * sectors.nbytes)
        bond.side = side
        return side

    def _reordered(
        self, matrices: Sequence[Dense], sides: Sequence[int | None], back: bool
    ) -> list[Dense]:
        """From the order of the lines to NumPy's, or back, on the sides that need it."""
        matrices = list(matrices)
        for axis, side in enumerate(sides):
            if side in self.needs.ordered and len(self._sides[side].axes) > 1:
                for n, sector in enumerate(self._mine):
                    if (order := self._sides[side].natural_order(sector)) is not None:
                        order = self.library.xp.asarray(np.argsort(order) if back else order)
                        matrices[n] = matrices[n].take(order, axis)
        return matrices

    def _scattered(
        self, placement: _Placement, parts: Sequence[Dense], sides: Sequence[Any], dtype: DType
    ) -> Array:
        grid, layout, table = placement
        with self.running():
            parts = self._reordered(parts, sides, back=True)
            if self._home is not None:
                tensor, flat, matrices = self._allocate(grid, layout.sparse, layout.rule, dtype)
                for matrix, part in zip(matrices, parts, strict=True):
                    matrix[...] = part
            else:
                buffer = self._backend.allocate(layout.elements * dtype.itemsize)
                tensor, flat = (
                    Tensor(self._backend, buffer, layout, dtype),
                    buffer.memory.view(dtype),
                )
                if grid.boxes.elements < flat.size:
                    flat.fill(0)
                if len(table):
                    parts = [part.astype(dtype, copy=False) for part in parts]
                    self.library.copy_boxes(buffer, table, len(grid.rows.axes), parts, False)
            self._largest(flat, None)
        assert tensor is not None
        return self._finished(tensor)

    def _allocate(
        self, grid: Grid, sparse: bool, rule: Rule | None, dtype: DType
    ) -> tuple[Tensor | None, Dense, list[Dense]]:
        """Over ranks a tensor of all sectors; this rank's memory; and the matrices in that."""
        heights, widths = grid.rows.size.tolist(), grid.columns.size.tolist()
        elements = sum([heights[sector] * widths[sector] for sector in self._mine])
        buffer = self._backend.allocate(elements * dtype.itemsize)
        flat, matrices, start = buffer.memory.view(dtype), [], 0
        for sector in self._mine:
            stop = start + heights[sector] * widths[sector]
            matrices.append(flat[start:stop].reshape(heights[sector], widths[sector]))
            start = stop
        if self._spread is None:
            return None, flat, matrices
        offsets = Direction.of(self._owners, grid.rows.size * grid.columns.size).start
        layout = interned(grid.tiling, sparse, grid.blocks(on_ranks(offsets, self._owners)), rule)
        spread = Spread(self._spread.home_for(grid.tiling), grid.tiling)
        return Tensor(self._backend, buffer, layout, dtype, True, False, spread), flat, matrices


def _placed(grid: Grid, sparse: bool, rule: Rule | None) -> _Placement:
    layout = sparse_layout(grid.tiling, grid.boxes, rule) if sparse else dense_layout(grid.tiling)
    return _Placement(grid, layout, grid.table(layout.blocks))


def _nbytes(placement: _Placement) -> int:
    return placement.grid.nbytes + placement.layout.nbytes


@lru_cache(maxsize=256)
def _factor_rule(rule: Rule, split: int, side: int) -> Rule:
    if side == ROWS:
        return Rule((*rule.signs[:split], -1))
    return Rule((1, *rule.signs[split:]), rule.total)


def _shared_out(costs: NDArray[Any], ranks: int) -> Ints:
    """The rank of each sector: from the costliest down, the one that has least work so far."""
    owners, loads = np.zeros(len(costs), np.int64), [(0, rank) for rank in range(ranks)]
    for sector in np.argsort(-costs, kind="stable").tolist():
        load, owners[sector] = loads[0]
        heapq.heapreplace(loads, (load + int(costs[sector]) + 1, loads[0][1]))
    return owners
