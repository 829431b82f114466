"""The work on a spread array. A sector goes whole to one rank, or is shared by all of them."""

import heapq
from collections.abc import Iterable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.dtypes import DType
from tilewise.linalg._by_sector import BySector, Placement
from tilewise.linalg._dense import Dense
from tilewise.linalg._matrix import Matrix
from tilewise.linalg._native import COLUMN, ROW, SECTOR
from tilewise.linalg._sectors import Grid, Side
from tilewise.linalg._shared import Deal, Shared
from tilewise.runtime.tensor import Home, Spread, Tensor
from tilewise.structure.blocks import Blocks
from tilewise.structure.layout import interned
from tilewise.structure.owners import on_ranks
from tilewise.structure.partition import nearest, process_grid
from tilewise.structure.rows import Ints, row_major_strides, sorted_union
from tilewise.structure.rule import Rule
from tilewise.tensors.local import from_everyone

# Under this many multiplications, moving a sector's parts takes longer than sharing it saves.
_LEAST_SHARED = 2**32
_EVERYONE = -1


class ByRanks(BySector):
    _home: Home
    _spread: Spread

    def _take_sectors(self) -> list[int]:
        comm, shared = self._home.comm, self._worth_sharing()
        if shared.any():
            if self._enlist():
                self._find(comm.size)
                shared = self._worth_sharing()
            else:
                shared[:] = False
        self._owners = np.where(shared, _EVERYONE, _shared_out(self._costs() * ~shared, comm.size))
        mine: list[int] = np.flatnonzero(shared | (self._owners == comm.rank)).tolist()
        return mine

    def _costs(self) -> NDArray[np.float64]:
        heights, widths = self._grid.rows.size.astype(float), self._grid.columns.size
        return np.asarray(heights * widths * np.minimum(heights, widths))

    def _worth_sharing(self) -> NDArray[np.bool_]:
        """The sectors that are too large for one rank, or for which the others would wait."""
        costs, ranks = self._costs(), self._home.comm.size
        if not self.needs.shared_from:
            return np.zeros(len(costs), bool)
        is_slow = (costs >= _LEAST_SHARED) & (costs * ranks >= self.needs.shared_from * costs.sum())
        is_large = [self._excess(*shape, 1) is not None for shape in self._everyones]
        return np.asarray((is_slow & self._backend.on_host) | np.array(is_large, bool))

    def _enlist(self) -> bool:
        """Take ScaLAPACK for the library, or note why it cannot be."""
        if not self._backend.on_host:
            self._advice = '; under execution_space="host", ScaLAPACK can share it among the ranks'
            return False
        from tilewise.linalg._blacs import agreed_build
        from tilewise.linalg._scalapack import Scalapack

        if isinstance(found := agreed_build(self._home.comm), str):
            self._advice = f"; ScaLAPACK could share it among the ranks, but {found}"
            return False
        self.library = Scalapack(self._backend, self._home.comm, found)
        return True

    def _all_shapes(self) -> Iterable[tuple[int, int, int]]:
        holders = np.where(self._owners == _EVERYONE, self._home.comm.size, 1).tolist()
        return [(*shape, count) for shape, count in zip(self._everyones, holders, strict=True)]

    def _joined(self, values: list[NDArray[Any]], dtype: DType) -> list[NDArray[Any]]:
        """Of a shared sector, the first rank's count."""
        owners, rank = self._owners.clip(min=0).tolist(), self._home.comm.rank
        own = [v for v, sector in zip(values, self._mine, strict=True) if owners[sector] == rank]
        of_ranks = list(map(iter, from_everyone(self._home, own)))
        return super()._joined([next(of_ranks[owner]) for owner in owners], dtype)

    def _gathered(self, matrix: Matrix, placement: Placement) -> tuple[Dense, list[Dense]]:
        with self.running():
            target, flat, matrices = self._spread_out(placement.grid, True, None, self.dtype)
            flat.fill(0)
        self._send(matrix, target)
        return flat, matrices

    def _holding(self, placement: Placement, parts: Sequence[Dense], dtype: DType) -> Tensor:
        grid, layout, _ = placement
        tensor, _, matrices = self._spread_out(grid, layout.sparse, layout.rule, dtype)

        def store(matrix: Dense, part: Dense) -> None:
            if isinstance(matrix, Shared):
                matrix, part = matrix.local, part.dealt(matrix.deal).local
            matrix[...] = part

        self.library.run(
            [partial(store, *pair) for pair in zip(matrices, parts, strict=True)], matrices
        )
        return tensor

    def _spread_out(
        self, grid: Grid, sparse: bool, rule: Rule | None, dtype: DType
    ) -> tuple[Tensor, Dense, list[Dense]]:
        """A tensor of all sectors; this rank's memory; and the matrices in that.

        Each rank's part of a shared sector is a row-major matrix of whole lines.
        """
        comm, sector = self._home.comm, grid.packed[:, SECTOR]
        heights, widths = grid.rows.size, grid.columns.size
        starts, used, deals = np.zeros_like(heights), np.zeros(comm.size, np.int64), {}
        holder, width = self._owners[sector], widths[sector]
        row, column, base = grid.packed[:, ROW].copy(), grid.packed[:, COLUMN].copy(), 0 * sector
        for number, owner in enumerate(self._owners.tolist()):
            if owner != _EVERYONE:
                starts[number] = used[owner]
                used[owner] += heights[number] * widths[number]
                continue
            tops, lefts = _panels(grid.rows, grid.columns, number, comm.size)
            deals[number] = deal = Deal.of(_runs(tops), _runs(lefts), comm.size)
            (boxes,) = np.nonzero(sector == number)
            i = tops.searchsorted(row[boxes], "right") - 1
            j = lefts.searchsorted(column[boxes], "right") - 1
            row[boxes] -= tops[i]
            column[boxes] -= lefts[j]
            holder[boxes], width[boxes] = i * (len(lefts) - 1) + j, np.diff(lefts)[j]
            base[boxes] = used[holder[boxes]]
            used += [prod(deal.shape_on(rank)) for rank in range(comm.size)]
        extents, split = grid.boxes.extents, len(grid.rows.axes)
        strides = np.hstack(
            [
                row_major_strides(extents[:, :split]) * width[:, None],
                row_major_strides(extents[:, split:]),
            ]
        )
        corners = on_ranks(starts[sector] + base + row * width + column, holder)
        layout = interned(grid.tiling, sparse, Blocks(grid.boxes, corners, strides), rule)
        whole = [(int(heights[n]), int(widths[n])) for n in self._mine]
        shapes = [
            deals[n].shape_on(comm.rank) if n in deals else shape
            for n, shape in zip(self._mine, whole, strict=True)
        ]
        buffer, flat, matrices = self._allocate(shapes, dtype)
        matrices = [
            Shared(self.library, shape, deals[n], local) if n in deals else local
            for n, shape, local in zip(self._mine, whole, matrices, strict=True)
        ]
        spread = Spread(self._spread.home_for(grid.tiling), grid.tiling)
        return Tensor(self._backend, buffer, layout, dtype, True, False, spread), flat, matrices


def _panels(rows: Side, columns: Side, sector: int, ranks: int) -> list[Ints]:
    """Where the ranks' parts of a sector begin and end on each side."""
    ends = [
        np.append(side.start[side.sector == sector], side.size[sector]) for side in (rows, columns)
    ]
    grid = process_grid([own[-1] for own in ends], [len(own) - 1 for own in ends], ranks)
    return [
        sorted_union(nearest(own, np.linspace(0, own[-1], parts + 1)))
        for own, parts in zip(ends, grid, strict=True)
    ]


def _runs(bounds: Ints) -> list[Ints]:
    return list(map(np.arange, bounds[:-1], bounds[1:]))


def _shared_out(costs: NDArray[Any], ranks: int) -> Ints:
    """The rank of each sector: from the costliest down, the one that has least work so far."""
    owners, loads = np.zeros(len(costs), np.int64), [(0, rank) for rank in range(ranks)]
    for sector in np.argsort(-costs, kind="stable").tolist():
        load, owners[sector] = loads[0]
        heapq.heapreplace(loads, (load + int(costs[sector]) + 1, loads[0][1]))
    return owners
