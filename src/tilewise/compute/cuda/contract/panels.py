"""Dense products of operands that are first laid out for the tensor cores, into any C."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from tilewise.compute.backend import Buffer, Launch, Settings
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.contract.box import refusal
from tilewise.compute.cuda.contract.box_cost import MOST_HALF_TERMS
from tilewise.compute.cuda.contract.indexing import (
    MAX_AXES,
    A,
    B,
    C,
    Group,
    in_multiples,
    nearest,
    run_of,
    walk,
)
from tilewise.compute.cuda.contract.locality import in_bands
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
from tilewise.compute.cuda.contract.panel_layout import Panels, fastest_layouts, pack_launcher
from tilewise.compute.cuda.contract.permuted import with_copies
from tilewise.compute.cuda.contract.route import (
    LAUNCH_CYCLES,
    LINE,
    SECTOR,
    WIDE_BYTES,
    Route,
    ceil_div,
    memory_cycles,
    overlapped,
    throttled,
)
from tilewise.compute.cuda.contract.slices import halves, one_after_another
from tilewise.compute.cuda.contract.thin import adding_cycles, in_parts, into_parts
from tilewise.compute.cuda.gpu import Gpu
from tilewise.dtypes import is_half
from tilewise.structure.rows import box_offsets
from tilewise.tables import Contraction
from tilewise.tables.mirror import swapped

_LEAST_STEPS = 4  # in a part of a split sum
_BAND = 12  # columns of tiles that run together
_FINISHED, _KEPT = 1024, 0.5  # bytes of C in one piece, and the share of L2 for operands
_SHARED_SECTOR = 2.2  # the cost of a sector that two matrices write, beside one that is only torn
_LONG_RUN = 48  # elements of C


class Tiling(NamedTuple):
    swapped: bool  # whether B gives the tiles their rows
    edges: Edges
    parts: int  # of the sum


def panel_route(gpu: Gpu, table: Contraction, settings: Settings) -> Route | str:
    if reason := refusal(gpu.card, table, in_warpgroups=True):
        return reason
    if 2 * len(table.batch + table.k) + len(table.m + table.n) + 4 > MAX_AXES:
        return "it has too many indices"
    batch, m, n, k = table.sizes
    room = batch * ((m + n) * k * table.dtype.itemsize + m * n * table.sum_dtype.itemsize)
    ways = [partial(_fastest, gpu, room=room)]
    # Where a tile is scattered over C, a compact result and a copy of it may be faster.
    if _writing(table).piece * table.out_dtype.itemsize < 2 * SECTOR:
        multiply = partial(_fastest, gpu)
        ways.append(
            partial(with_copies, gpu, settings=settings, moved=(C,), budget=room, multiply=multiply)
        )
    routes = (way(table) or _in_halves(table, way) for way in ways)
    best = min(filter(None, routes), key=lambda route: route.cycles, default=None)
    return best or "its copies would be larger than the operands and the result"


def _in_halves(table: Contraction, way: Callable[[Contraction], Route | None]) -> Route | None:
    """Two halves of the larger operand can take turns in the workspace."""
    _, m, n, _ = table.sizes
    if not (dims := table.batch + (table.m if m >= n else table.n)):
        return None
    cut = max(dims, key=lambda dim: (dim.extent % 2 == 0 or dim.extent > 4, abs(dim.c)))
    return one_after_another(list(map(way, halves(table, cut))))


def _fastest(gpu: Gpu, table: Contraction, room: float) -> Route | None:
    both = fastest_layouts(gpu.card, table)
    places = both[A].places + both[B].places
    if places >= MOST_PLACES or (left := room - places * WIDE_BYTES - 4 * LINE) <= 0:
        return None
    most_parts = max(1, int(left // (prod(table.sizes[:3]) * table.sum_dtype.itemsize)))
    cycles, tiling = min(weighed_tilings(gpu.card, table, most_parts), default=(inf, None))
    cycles += LAUNCH_CYCLES + sum(panels.cycles(gpu.card) for panels in both)
    return tiling and Route(throttled(cycles), partial(prepare_panels, gpu, table, both, tiling))


def weighed_tilings(
    card: Card, table: Contraction, most_parts: int
) -> Iterator[tuple[float, Tiling]]:
    """Each with its cycles. A sum is split only so far as to fill a few waves of tiles."""
    steps = ceil_div(table.sizes[3], cell_edge(table.dtype))
    least = ceil_div(table.sizes[3], MOST_HALF_TERMS) if is_half(table.dtype) else 1
    for swap, turned in enumerate((table, swapped(table))):
        batch, m, n, _ = turned.sizes
        for split, into in enumerate((turned, into_parts(turned))):
            writing = _writing(into)
            for edges in tile_edges(card, table.dtype, into.out_dtype):
                tiles = batch * ceil_div(m, edges[0]) * ceil_div(n, edges[1])
                wanted = (waves * card.multiprocessors // tiles for waves in range(4))
                for parts in {
                    max(min(n, steps // _LEAST_STEPS, most_parts), least) for n in wanted
                }:
                    if (parts > 1) == split and parts <= most_parts:
                        cycles = _cycles(card, into, writing, edges, parts)
                        cycles += split * adding_cycles(card, table, parts)
                        yield cycles, Tiling(bool(swap), edges, parts)


def _sides(table: Contraction) -> tuple[Group, Group, Group]:
    return walk(table.batch, C), walk(table.m, C), walk(table.n, C)


def _writing(table: Contraction) -> Writing:
    batch, *sides = _sides(table)
    fast = int(nearest(table.n, C) <= nearest(table.m, C))
    along, across, size = sides[fast], sides[not fast], table.out_dtype.itemsize
    run, width = run_of(along.axes, C), WIDE_BYTES // size
    wide = size == 2 and fast == 1 and in_multiples((batch, *sides), along, C, width)
    steps = [axis.strides[C] for group in (batch, *sides) for axis in group.axes]
    aligned = all(step * size % SECTOR == 0 for step in (run, *steps) if abs(step) >= run)
    is_forwards = all(axis.strides[C] > 0 for axis in along.axes)
    if run >= _LONG_RUN and fast == sheet_side(table.dtype) and is_forwards and not wide:
        return Writing(fast, run, 0, False, run, 2 * (not aligned))
    lanes = run // width if wide else run
    is_continued = lanes <= 16 and run_of(along.axes + across.axes, C) > run
    head, period = (lanes, run) if is_continued else (32, 1)
    piece = run_of(along.box(head * (width if wide else 1)) + across.box(32 // head), C)
    # Single elements of one sector go together. Other tiles write those between, often much later.
    gap = nearest(table.m + table.n, C) * size / SECTOR
    torn = min(2, 1 + (piece - 1) * size / SECTOR) if piece > 1 else min(gap, 3)
    if 1 < piece == nearest(table.batch, C):  # no tile ever finishes such a sector alone
        torn *= _SHARED_SECTOR
    return Writing(fast, period, head, wide, piece, torn * (not aligned))


def _cycles(card: Card, table: Contraction, writing: Writing, edges: Edges, parts: int) -> float:
    (batch, m, n, k), (tall, wide) = table.sizes, tile_units(table.dtype)
    down, across = ceil_div(m, edges[0]), ceil_div(n, edges[1])
    steps = ceil_div(k, cell_edge(table.dtype) * parts)
    rows = min(m, ceil_div(m, down * tall) * tall)
    columns = min(n, ceil_div(n, across * wide) * wide)
    longest, write = tile_cycles(card, table, writing, rows, columns, steps)
    share = ceil_div(m, tall) * ceil_div(n, wide) / (down * across)
    share /= ceil_div(rows, tall) * ceil_div(columns, wide)
    waves = ceil_div(batch * down * across * parts, card.multiprocessors)
    busy = longest * (1 + (waves - 1) * share)
    return LAUNCH_CYCLES + float(write) / 2 + overlapped(busy, memory_cycles(card, table.traffic))


def prepare_panels(gpu: Gpu, table: Contraction, both: Sequence[Panels], tiling: Tiling) -> Launch:
    pack = pack_launcher(gpu, table, both)
    a_start, b_start = (offset * table.dtype.itemsize for offset in table.offsets[:2])
    sources = [(0, both[A]), (both[A].places, both[B])][:: -1 if tiling.swapped else 1]

    def prepare(into: Contraction) -> Launch:
        into = swapped(into) if tiling.swapped else into
        writing, turned = _writing(into), [panels.turned for _, panels in sources]
        listed = _listed(gpu.card, into, writing, sources, tiling)
        multiply, nbytes = multiplier(gpu, into, tiling.edges, turned, writing, listed)
        c_start = into.offsets[C] * into.out_dtype.itemsize

        def run(
            out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], space: Buffer
        ) -> None:
            panels = aligned_panels(space.address)
            pack(panels, inputs[0].address + a_start, inputs[1].address + b_start)
            multiply(out.address + c_start, panels, scalars[0].tobytes())

        workspace = LINE + (both[A].places + both[B].places) * WIDE_BYTES
        return Launch(run, "panels in tiles of {}×{}".format(*tiling.edges), workspace, nbytes)

    return in_parts(gpu, table, tiling.parts, prepare, can_round=True)


def _together(card: Card, table: Contraction, edges: Edges) -> int:
    """How many matrices run side by side, so that the lines of C that they share are finished while
    in L2. Their operands must stay there too."""
    (batch, _, n, k), apart = table.sizes, nearest(table.batch, C) * table.out_dtype.itemsize
    held = (edges[0] + min(n, _BAND * edges[1])) * k * table.dtype.itemsize
    wanted = max(1, 2 * SECTOR // apart, min(_FINISHED // apart, _KEPT * card.l2_bytes // held))
    return ceil_div(batch, max(1, round(batch / wanted)))


def _listed(
    card: Card,
    table: Contraction,
    writing: Writing,
    sources: Sequence[tuple[int, Panels]],
    tiling: Tiling,
) -> Listed:
    (batch, m, n, k), each, edge = table.sizes, row_places(table.dtype), cell_edge(table.dtype)
    down, across = ceil_div(m, tiling.edges[0]), ceil_div(n, tiling.edges[1])
    tiles = batch * down * across
    part, number = np.divmod(np.arange(tiling.parts * tiles), tiles)
    number, matrix = in_bands(number, down * across, batch, _together(card, table, tiling.edges))
    row, column = in_bands(number, down, across, ceil_div(across, ceil_div(across, _BAND)))
    firsts, sizes = zip(
        *map(even_cuts, (m, n), (down, across), (row, column), tile_units(table.dtype)), strict=True
    )
    step, steps = even_cuts(ceil_div(k, edge), tiling.parts, part, 1)

    places, apart, nbytes = [], [], []
    for (start, panels), first, own in zip(sources, firsts, sizes, strict=True):
        skipped = (matrix * panels.steps + step) * panels.rows + first
        places.append(start + skipped * each)
        apart.append(panels.step_places)
        nbytes.append(-(-own // panels.row_unit) * (panels.row_unit * each * WIDE_BYTES))
    matrices, *sides = (
        box_offsets([(axis.extent, axis.strides[C]) for axis in group.axes])
        for group in _sides(table)
    )
    start, phase = matrices[matrix] + part * (batch * m * n), firsts[writing.fast] % writing.period
    jobs = Tiles(
        sizes[0], sizes[1], steps, np.ones_like(steps), phase, start, firsts[0], m + firsts[1]
    )
    return Listed(jobs, [*places, *apart, *nbytes, steps], np.concatenate(sides))
