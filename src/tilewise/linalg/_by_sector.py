"""The work on sparse arrays, whose sectors follow from the tiles that they store."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from math import isqrt
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewise.arrays.array import Array
from tilewise.compute.backend import Buffer
from tilewise.dtypes import DType, real_type
from tilewise.linalg import _native
from tilewise.linalg._dense import Columns, Dense, LinAlgError
from tilewise.linalg._matrix import Matrix, finest
from tilewise.linalg._sectors import Grid, Side, rectangular, right_side, square
from tilewise.linalg._work import ALL, COLUMNS, RIGHT, ROWS, Bond, Choice, Needs, Work
from tilewise.runtime.options import options
from tilewise.runtime.tensor import Tensor
from tilewise.structure.axis import Axis, charged_axis
from tilewise.structure.cache import Cache
from tilewise.structure.layout import Layout, dense_layout
from tilewise.structure.partition import even_cuts
from tilewise.structure.rows import Ints, offsets_of
from tilewise.structure.rule import Rule, checked_rule, obeying, rule_moduli
from tilewise.tensors.local import from_everyone

T = TypeVar("T")

# Sweeps factorise matrices of one structure again and again, and keep the same vectors.
_known: Cache[Any] = Cache(least_bytes=8 << 20, most_bytes=256 << 20, spared=32)
_MOST_DERIVED, _BYTES_OF_OBJECTS = 8, 4096


class Placement(NamedTuple):
    """How the sectors of a matrix lie in an array."""

    grid: Grid
    layout: Layout
    table: Ints  # for ``copy_boxes``


class BySector(Work):
    def __init__(self, needs: Needs, operands: Sequence[Matrix]) -> None:
        super().__init__(needs, operands)
        self._check_extents([matrix.extents for matrix in operands])
        self._find(1)
        for height, width in self._everyones if needs.regular else ():
            if height != width:
                raise LinAlgError(
                    f"a is singular: its stored tiles make a sector of {height} by {width}"
                )
        self._mine = self._take_sectors()
        self.shapes = [self._everyones[sector] for sector in self._mine]
        self._scales: dict[int, float] = {}
        self._lengths: list[int] = []  # how many values each sector has
        self.check_size()

    def _find(self, holders: int) -> None:
        """The sectors, with lines enough for so many ranks to hold each."""
        needs, operands = self.needs, self.operands
        shaping = bytes([needs.paired, needs.complete, needs.balanced, operands[-1].is_right_side])
        key = holders, shaping, *operands[0].structure
        key += operands[1].structure if len(operands) > 1 else ()
        found: tuple[list[Placement], dict[object, Any]] | None = _known.get(key)
        if found is None:
            grids = self._grids([matrix.cuts(holders) for matrix in operands])
            placements = [
                Placement(grid, matrix.tensor.layout, grid.table(matrix.blocks))
                for matrix, grid in zip(operands, grids, strict=True)
            ]
            # What is derived from the sectors is taken to be about as large, each time.
            elements = sum([grid.packed.size + grid.rows.table.size for grid in grids])
            nbytes = _MOST_DERIVED * (_BYTES_OF_OBJECTS + 16 * elements) + 16 * sum(self.a.shape)
            _known.put(key, found := (placements, {}), nbytes)
        self._placements, self._derived = found
        self._grid, self._holders = self._placements[0].grid, holders
        self._sides = self._grid.rows, self._grid.columns, self._placements[-1].grid.columns
        heights, widths = self._grid.rows.size.tolist(), self._grid.columns.size.tolist()
        self._everyones = list(zip(heights, widths, strict=True))

    def _grids(self, cuts: list[list[Ints]]) -> list[Grid]:
        a, b, needs = self.a, self.operands[-1], self.needs
        count = len(cuts) - b.is_right_side
        if b.is_right_side:
            cuts[0][: a.split] = map(finest, cuts[0][: a.split], cuts[1])
        if needs.paired:
            grids = square(self.operands[:count], cuts[:count])
        else:
            grids = [rectangular(a, cuts[0], needs.complete, needs.balanced)]
        return [*grids, right_side(b, cuts[1], grids[0].rows)] if b.is_right_side else grids

    def _take_sectors(self) -> list[int]:
        """Those on which this rank works."""
        return list(range(len(self._everyones)))

    def _remembered(self, key: object, make: Callable[[], T]) -> T:
        """What follows from the structure of the operands, and from ``key``."""
        value: T | None = self._derived.get(key)
        if value is None:
            if len(self._derived) >= _MOST_DERIVED:
                self._derived.clear()
            value = self._derived[key] = make()
        return value

    def gather(self, operand: int = 0) -> list[Dense]:
        matrix = self.operands[operand]
        flat, matrices = self._gathered(matrix, self._placements[operand])
        with self.running(False):
            own = self._largest(flat, matrix.name)
            sides = (ROWS, RIGHT if matrix.is_right_side else COLUMNS)
            matrices = self._reordered(matrices, sides, back=False)
        self._scales[operand] = max(from_everyone(self._home, own))
        return matrices

    def _gathered(self, matrix: Matrix, placement: Placement) -> tuple[Dense, list[Dense]]:
        """This rank's memory for the sectors, and the matrices in it."""
        (grid, layout, table), source = placement, self._source(matrix)
        if source.layout is not layout:
            table = grid.table(replace(matrix, tensor=source).blocks)
        with self.running(False):
            shapes = zip(grid.rows.size.tolist(), grid.columns.size.tolist(), strict=True)
            _, flat, matrices = self._allocate(list(shapes), self.dtype)
            flat.fill(0)
            if len(table):
                self.library.copy_boxes(source.buffer, table, matrix.split, matrices, True)
        return flat, matrices

    def scale(self, operand: int = 0) -> float:
        return self._scales[operand]

    def parity(self) -> int:
        if any(height != width for height, width in self._everyones):
            return 1
        rows, columns = (
            np.concatenate([np.zeros(0, np.int64), *side.positions]) for side in self._sides[:2]
        )
        return (
            -1
            if sum(_native.swaps(keys.argsort(), len(keys)) for keys in (rows, columns)) % 2
            else 1
        )

    def echelon(self, side: int) -> Bond:
        """Without a rule the places follow the lines, which keeps the whole factor triangular."""
        counts = [min(shape) for shape in self._everyones]
        sectors = np.arange(len(counts)).repeat(counts)
        if self.a.rule is None and len(counts) > 1:
            positions = self._sides[side].positions
            firsts = [np.sort(keys)[:n] for keys, n in zip(positions, counts, strict=True)]
            sectors = sectors[np.argsort(np.concatenate(firsts))]
        widths = [counts[sector] for sector in self._mine]
        return Bond([ALL] * len(widths), widths, [], sectors)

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
        def place() -> Placement:
            grid = Grid.filled(self._sides[sides[0]], self._sides[sides[1]])
            holds = rule and any(rule.signs) and obeying(rule, grid.tiling, grid.boxes)[1].all()
            sparse = self.operands[-1 if RIGHT in sides else 0].sparse
            return _placed(grid, sparse, checked_rule(rule, grid.tiling) if holds else None)

        placement = self._remembered((sides, rule), place)
        return self._scattered(placement, parts, sides, dtype or self.dtype, True)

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
        self._lengths = [len(each) for each in values]
        return [np.concatenate(values, dtype=dtype) if values else np.zeros(0, dtype)]

    def _bond(self, values: list[NDArray[Any]], choices: list[Choice], sort: bool) -> Bond:
        (places, discarded), starts = choices[0], np.array([0, *accumulate(self._lengths)])
        rising = np.sort(places)
        sectors = starts[1:].searchsorted(rising, "right")
        within, places = rising - starts[sectors], places if sort else rising
        sectors = starts[1:].searchsorted(places, "right") if sort else sectors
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

    def _factor(self, bond: Bond, side: int, parts: Sequence[Dense], checks: bool) -> Array:
        """The bond has the charge of the rows, so the factor of the columns keeps the total."""

        def place() -> Placement:
            new, own = self._bond_side(bond), self._sides[side]
            grid = Grid.filled(own, new) if side == ROWS else Grid.filled(new, own)
            rule = self.a.rule if self._grid.charges is not None else None
            return _placed(grid, self.a.sparse, rule and _factor_rule(rule, self.a.split, side))

        placement = self._remembered((side, bond.sectors.tobytes()), place)
        sides = (ROWS, None) if side == ROWS else (None, COLUMNS)
        return self._scattered(placement, parts, sides, self.dtype, checks)

    def _all_shapes(self) -> Iterable[tuple[int, int, int]]:
        return [(height, width, 1) for height, width in self._everyones]

    def _bond_side(self, bond: Bond) -> Side:
        """A sparse matrix's has a tile for each run of vectors from one sector."""

        def make() -> Side:
            is_cut = np.ones(len(sectors) + 1, bool)
            np.not_equal(sectors[1:], sectors[:-1], out=is_cut[1:-1])
            (cuts,), rule, charges = is_cut.nonzero(), self.a.rule, self._grid.charges
            if rule is not None and charges is not None:
                moduli = rule_moduli(rule, self.a.tiling)
                axis = charged_axis(cuts, moduli, charges[sectors[cuts[:-1]]])
            elif self.a.sparse and len(cuts) > 2:
                axis = Axis(np.diff(cuts))
            else:
                axis = self.a.plain_axis(len(sectors))
            if self._holders > 1:
                cuts = finest(cuts, even_cuts(len(sectors), isqrt(self._holders - 1) + 1))
            coords = np.arange(len(cuts) - 1)[:, None]
            return Side.of((axis,), (cuts,), coords, sectors[cuts[:-1]], len(self._everyones))

        sectors = bond.sectors
        return self._remembered(sectors.tobytes(), make)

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
        self,
        placement: Placement,
        parts: Sequence[Dense],
        sides: Sequence[int | None],
        dtype: DType,
        checks: bool,
    ) -> Array:
        with self.running(False):
            tensor = self._holding(placement, self._reordered(parts, sides, back=True), dtype)
            if checks:
                self._check_finite(tensor.buffer.memory.view(dtype), None)
        return self._finished(tensor)

    def _holding(self, placement: Placement, parts: Sequence[Dense], dtype: DType) -> Tensor:
        grid, layout, table = placement
        if table is grid.packed:
            buffer = self._backend.allocate(sum([part.size for part in parts]) * dtype.itemsize)
        else:
            buffer = self._backend.allocate(layout.elements * dtype.itemsize)
            buffer.memory.fill(0)
        if len(table):
            parts = [part.astype(dtype, copy=False) for part in parts]
            self.library.copy_boxes(buffer, table, len(grid.rows.axes), parts, False)
        return Tensor(self._backend, buffer, layout, dtype)

    def _allocate(
        self, shapes: Sequence[Sequence[int]], dtype: DType
    ) -> tuple[Buffer, Dense, list[Dense]]:
        """Memory; all its elements; and row-major matrices that lie end to end in it."""
        buffer = self._backend.allocate(sum([h * w for h, w in shapes]) * dtype.itemsize)
        flat, matrices, start = buffer.memory.view(dtype), [], 0
        for height, width in shapes:
            matrices.append(flat[start : (start := start + height * width)].reshape(height, width))
        return buffer, flat, matrices


def _placed(grid: Grid, sparse: bool, rule: Rule | None) -> Placement:
    if sparse:
        return Placement(grid, *grid.sparse_layout(rule))
    layout = dense_layout(grid.tiling)
    return Placement(grid, layout, grid.table(layout.blocks))


@lru_cache(maxsize=256)
def _factor_rule(rule: Rule, split: int, side: int) -> Rule:
    if side == ROWS:
        return Rule((*rule.signs[:split], -1))
    return Rule((1, *rule.signs[split:]), rule.total)
