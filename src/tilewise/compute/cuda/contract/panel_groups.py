"""Grouped products whose matrices are first laid out as panels. Mirrors ``grouped_pack.cu``.

That pays where matrices with ragged edges are each used many times.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewise.compute.backend import Buffer, Launch, Settings
from tilewise.compute.cuda.boxes import enumerate_pieces
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.compiler import Code, c_type
from tilewise.compute.cuda.contract.box import card_refusal
from tilewise.compute.cuda.contract.box_cost import MOST_HALF_TERMS
from tilewise.compute.cuda.contract.jobs import PANEL_SHARE, estimate
from tilewise.compute.cuda.contract.kinds import lies_along_rows
from tilewise.compute.cuda.contract.locality import turns
from tilewise.compute.cuda.contract.panel_jobs import (
    MOST_PLACES,
    Edges,
    Listed,
    Tiles,
    Writing,
    aligned_panels,
    cell_edge,
    even_cuts,
    multiplier,
    row_places,
    sheet_side,
    tile_cycles,
    tile_edges,
    tile_units,
)
from tilewise.compute.cuda.contract.panel_layout import WARPS, packing_cycles, row_unit
from tilewise.compute.cuda.contract.route import (
    LAUNCH_CYCLES,
    LINE,
    WIDE_BYTES,
    Route,
    ceil_div,
    is_asked,
    memory_cycles,
    no_gain,
    overlapped,
    terms_per_cycle,
)
from tilewise.compute.cuda.gpu import Gpu, Grid, Launcher, upload_array
from tilewise.dtypes import DType, is_half
from tilewise.structure.rows import offsets_of, spread
from tilewise.tables import GroupedContraction, Matrices
from tilewise.tables.elementwise import Ints
from tilewise.tables.mirror import swapped_pairs, transposed

NAME = "grouped panels"
_LEAST_CYCLES = 15 * LAUNCH_CYCLES  # of arithmetic, below which weighing it would not pay
_MOST_STRIDE = 2**22  # so that offsets within a tile of C have 32 bits
_MOST_EDGE = 256


class _Copies(NamedTuple):
    """One operand's panels. Its matrices have their terms along the columns."""

    matrices: Matrices
    dtype: DType
    turned: bool
    rows: Ints  # with their padding
    steps: Ints
    starts: Ints  # the place of each stack, and then the end

    @staticmethod
    def of(matrices: Matrices, dtype: DType, start: int) -> "_Copies":
        batch, rows, terms = matrices.extents.T
        unit = row_unit(dtype, turned := not lies_along_rows(matrices))
        rows, steps = -(-rows // unit) * unit, -(-terms // cell_edge(dtype))
        starts = start + offsets_of(batch * steps * rows * row_places(dtype))
        return _Copies(matrices, dtype, turned, rows, steps, starts)

    @property
    def sides(self) -> tuple[Ints, Ints, Ints]:
        """The sizes of X and of Y, and the lines to write."""
        _, rows, terms = self.matrices.extents.T
        if self.turned:
            return rows, terms, self.steps * cell_edge(self.dtype)
        return terms, rows, rows

    @property
    def jobs(self) -> tuple[Ints, Ints]:
        """Of the warps in each matrix, along Y and along X."""
        x, _, lines = self.sides
        return -(-lines // 32), -(-x * self.dtype.itemsize // LINE)

    def place(self, stack: Any, matrix: Ints, row: Any = 0) -> Ints:
        skipped = matrix * (self.steps * self.rows)[stack] + row
        places: Ints = self.starts[stack] + skipped * row_places(self.dtype)
        return places


def prepare_grouped_panels(gpu: Gpu, table: GroupedContraction, settings: Settings) -> Launch | str:
    rate = terms_per_cycle(gpu.card, table.dtype, vendor=False) * gpu.card.multiprocessors
    is_wanted, terms = is_asked(NAME, settings), table.flops / (8 if table.dtype.kind == "c" else 2)
    if terms / rate < _LEAST_CYCLES and not is_wanted:
        return "there is too little arithmetic to pay for copies"
    if isinstance(route := grouped_panel_route(gpu, table, table.workspace_allowance), str):
        return route
    if not is_wanted and (other := estimate(gpu.card, table)) < route.cycles:
        return no_gain(route.cycles, "grouped contract", other)
    return route.build()


def grouped_panel_route(gpu: Gpu, table: GroupedContraction, room: float) -> Route | str:
    card, dtype = gpu.card, table.dtype
    if reason := card_refusal(card, dtype, in_warpgroups=True):
        return reason
    if is_half(dtype) and table.depths.max() > MOST_HALF_TERMS:
        return "the tensor cores would truncate so long a sum too often"
    spans = (np.abs(x.strides[:, 1:] * x.extents[:, 1:]).max() for x in (table.a, table.b))
    if max(spans) >= 2**30 or np.abs(table.c.strides[:, 1:]).max() >= _MOST_STRIDE:
        return "an offset exceeds 32 bits"
    order = partial(turns, table, int(card.l2_bytes * PANEL_SHARE))
    if swap := lies_along_rows(table.c) == sheet_side(dtype):
        table = swapped_pairs(table)
    a = _Copies.of(table.a, dtype, 0)
    b = _Copies.of(transposed(table.b), dtype, a.starts[-1])
    if b.starts[-1] >= MOST_PLACES or LINE + b.starts[-1] * WIDE_BYTES >= room:
        return "its copies would be larger than the operands and the result"

    batch, m, n = table.c.extents.T
    steps, writing = np.add.reduceat(a.steps[table.pair_a], table.first[:-1]), _writing(table)

    def cycles(edges: Edges) -> float:
        down, across = -(-m // edges[0]), -(-n // edges[1])
        each, _ = tile_cycles(card, table, writing, m / down, n / across, steps)
        return float((batch * down * across) @ each / card.multiprocessors + each.max() / 2)

    # The tallest of the widest tiles, and the widest of the tallest.
    fitting = tile_edges(card, dtype, table.out_dtype)
    largest = dict.fromkeys([max(fitting), max(fitting, key=lambda edges: edges[::-1])])
    busy, edges = min((cycles(edges), edges) for edges in largest)
    packing = sum(_packing_cycles(card, copies) for copies in (a, b))
    total = 2 * LAUNCH_CYCLES + packing + overlapped(busy, memory_cycles(card, table.traffic))

    def build() -> Launch:
        listed = _listed(table, (a, b), edges, steps, order().argsort(kind="stable"))
        return _launch(gpu, table, (a, b), edges, listed, swap)

    return Route(total, build)


def _packing_cycles(card: Card, copies: _Copies) -> float:
    down, across = copies.jobs
    jobs = float(copies.matrices.extents[:, 0] @ (down * across))
    read = copies.matrices.elements * copies.dtype.itemsize
    written = int(copies.starts[-1] - copies.starts[0]) * WIDE_BYTES
    return packing_cycles(card, jobs, 2 * read / LINE, read, written)


def _writing(table: GroupedContraction) -> Writing:
    fast = sheet_side(table.dtype)
    sizes, strides = table.c.extents[:, 1 + fast], table.c.strides[:, 1 + fast]
    if ((strides == 1) | (sizes == 1)).all():
        return Writing(fast, _MOST_EDGE, 0, False, _MOST_EDGE, 2)
    return Writing(fast, 1, 32, False, 1, 1)


def _launch(
    gpu: Gpu,
    table: GroupedContraction,
    both: Sequence[_Copies],
    edges: Edges,
    listed: Listed,
    swap: bool,
) -> Launch:
    pack, pack_bytes = _pack_launcher(gpu, table, both)
    turned = [copies.turned for copies in both]
    multiply, nbytes = multiplier(gpu, table, edges, turned, _writing(table), listed)

    def run(out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], space: Buffer) -> None:
        panels = aligned_panels(space.address)
        pack(panels, inputs[swap].address, inputs[not swap].address)
        multiply(out.address, panels, scalars[0].tobytes())

    detail = f"panels in {len(listed.tiles.rows):,} tiles of up to {edges[0]}×{edges[1]}"
    return Launch(run, detail, LINE + int(both[1].starts[-1]) * WIDE_BYTES, pack_bytes + nbytes)


def _pack_launcher(
    gpu: Gpu, table: GroupedContraction, both: Sequence[_Copies]
) -> tuple[Launcher, int]:
    """``launch(panels, a, b)``, and the bytes of its tables."""
    records, counts = [], []
    for slot, copies in enumerate(both):
        offsets, extents, strides = copies.matrices
        stack, matrix = enumerate_pieces(extents[:, 0])
        offset = offsets[stack] + matrix * strides[stack, 0]
        x, y = (1, 2) if copies.turned else (2, 1)
        cell = np.full(len(stack), cell_edge(table.dtype) * row_places(table.dtype))
        steps = cell, copies.rows[stack] * row_places(table.dtype)
        fields = [offset, offset >> 32, strides[stack, x], strides[stack, y]]
        fields += [*(side[stack] for side in copies.sides), copies.place(stack, matrix)]
        fields += [*steps[:: 1 if copies.turned else -1], slot, (table.conj_a, table.conj_b)[slot]]
        records.append(np.column_stack(np.broadcast_arrays(*fields)))
        counts.append(np.column_stack(copies.jobs)[stack])
    down, across = np.concatenate(counts).T
    owner, number = enumerate_pieces(down * across)
    span, top = np.divmod(number, down[owner])
    jobs = np.column_stack([owner, span * (LINE // table.dtype.itemsize), 32 * top, 0 * top])
    tables = upload_array(gpu, np.concatenate([jobs, *records], axis=None).astype(np.uint32))
    code = Code.of("grouped_pack.cu", "grouped_pack", ELEMENT=c_type(table.dtype))
    grid, count = Grid(ceil_div(len(jobs), WARPS), 32 * WARPS, early=True), len(jobs)
    start = gpu.launcher(code, grid, (*"PPPPP", "I"))

    def launch(panels: int, a: int, b: int) -> None:
        start(panels, a, b, tables.address + WIDE_BYTES * count, tables.address, count)

    return launch, tables.nbytes


def _listed(
    table: GroupedContraction, both: Sequence[_Copies], edges: Edges, steps: Ints, order: Ints
) -> Listed:
    """A tile has a stretch for each pair of its output."""
    batch, m, n = table.c.extents.T
    down, across = -(-m // edges[0]), -(-n // edges[1])
    item, number = enumerate_pieces((batch * down * across)[order])
    output = order[item]
    matrix, number = np.divmod(number, (down * across)[output])
    row, column = np.divmod(number, across[output])
    units = tile_units(table.dtype)
    top, rows = even_cuts(m[output], down[output], row, units[0])
    left, columns = even_cuts(n[output], across[output], column, units[1])

    pairs = np.diff(table.first)[output]
    tile, pair = spread(table.first[output], pairs)
    places, apart, nbytes = [], [], []
    sides = zip(both, (table.pair_a, table.pair_b), (top, left), (rows, columns), strict=True)
    for copies, stacks, first, size in sides:
        unit, each = row_unit(table.dtype, copies.turned), row_places(table.dtype)
        places.append(copies.place(stacks[pair], matrix[tile], first[tile]))
        apart.append(copies.rows[stacks[pair]] * each)
        nbytes.append((-(-size // unit) * (unit * each * WIDE_BYTES))[tile])
    stretches = [*places, *apart, *nbytes, both[0].steps[table.pair_a[pair]]]

    strides = table.c.strides[output]
    start = table.c.offsets[output] + (strides * np.column_stack([matrix, top, left])).sum(axis=1)
    distinct, ramps = np.unique(strides[:, 1:], return_inverse=True)
    lists = _MOST_EDGE * ramps.reshape(-1, 2).T
    tiles = Tiles(rows, columns, steps[output], pairs, 0 * top, start, *lists)
    return Listed(tiles, stretches, np.outer(distinct, np.arange(_MOST_EDGE)).ravel())
