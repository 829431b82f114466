"""Products of operands that are first laid out for the tensor cores, into a C of any strides.

Mirrors ``panels_multiply.cu``.
"""

import struct
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from math import inf, prod
from typing import Any, NamedTuple

from tilewise.compute.backend import Buffer, Launch, Settings
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.compiler import Code, c_type
from tilewise.compute.cuda.contract.box import refusal
from tilewise.compute.cuda.contract.box_cost import MOST_HALF_TERMS
from tilewise.compute.cuda.contract.indexing import (
    MAX_AXES,
    A,
    B,
    C,
    Group,
    divisor,
    in_multiples,
    nearest,
    pack_groups,
    run_of,
    swapped,
    walk,
)
from tilewise.compute.cuda.contract.panel_layout import (
    AS_GIVEN,
    Panels,
    cell_edge,
    fastest_layouts,
    pack_launcher,
)
from tilewise.compute.cuda.contract.route import (
    LAUNCH_CYCLES,
    LINE,
    SECTOR,
    WIDE_BYTES,
    Route,
    ceil_div,
    flags_of,
    memory_cycles,
    overlapped,
    round_up,
    terms_per_cycle,
)
from tilewise.compute.cuda.contract.slices import halves, in_turn
from tilewise.compute.cuda.contract.thin import adding_cycles, in_parts, into_parts
from tilewise.compute.cuda.gpu import Gpu, Grid
from tilewise.dtypes import DType, is_half
from tilewise.tables import Contraction

_THREADS, _STATIC_BYTES, _ALIGNMENT = 512, 4352, 1024
_LEAST_STAGES, _MOST_STAGES = 3, 8
_LEAST_STEPS = 4  # in a part of a split sum
RUNS_FROM = 48
_MOST_SUMS_OF_A_TILE = 96 * 128
_BAND = 12  # columns of tiles that run together
_MOST_PLACES, _MOST_SUMS = 2**32, 2**31  # in the workspace


class Tile(NamedTuple):
    swapped: bool  # whether B gives it its rows
    rows: int
    columns: int
    parts: int  # of the sum


class _Writing(NamedTuple):
    """How a warp goes along C."""

    fast: int  # the side: 0 for the rows and 1 for the columns
    head: int  # lanes along it
    period: int
    wide: bool  # whether a lane takes 16 bytes
    batch_band: int
    run: int  # elements that a warp writes in one piece


def panel_route(gpu: Gpu, table: Contraction, settings: Settings) -> Route | str:
    if reason := refusal(gpu.card, table):
        return reason
    if is_half(table.dtype) and gpu.card.capability != (9, 0):
        return "the card lacks Hopper's 16-bit products"
    if 2 * len(table.batch + table.k) + len(table.m + table.n) + 4 > MAX_AXES:
        return "it has too many indices"
    batch, m, n, k = table.sizes
    room = batch * ((m + n) * k * table.dtype.itemsize + m * n * table.sum_dtype.itemsize)
    if whole := _fastest(gpu, table, room):
        return whole
    # Two halves of the larger operand can take turns in the workspace.
    if dims := table.batch + (table.m if m >= n else table.n):
        cut = max(dims, key=lambda dim: (dim.extent % 2 == 0 or dim.extent > 4, abs(dim.c)))
        first, second = (_fastest(gpu, piece, room) for piece in halves(table, cut))
        if first and second:
            cycles = first.cycles + second.cycles
            return Route(cycles, lambda: in_turn([first.build(), second.build()]))
    return "its copies would be larger than the operands and the result"


def _fastest(gpu: Gpu, table: Contraction, room: float) -> Route | None:
    both = fastest_layouts(gpu.card, table)
    places = both[A].places + both[B].places
    if places >= _MOST_PLACES or (left := room - places * WIDE_BYTES - _ALIGNMENT) <= 0:
        return None
    most_parts = max(1, int(min(left / table.sum_dtype.itemsize, _MOST_SUMS)) // prod(table.sizes[:3]))
    cycles, tile = min(weighed_tiles(gpu.card, table, most_parts), default=(inf, None))
    cycles += LAUNCH_CYCLES + sum(panels.cycles(gpu.card) for panels in both)
    return tile and Route(cycles, partial(prepare_panels, gpu, table, both, tile))


def tile_edges(dtype: DType) -> Iterator[tuple[int, int]]:
    if is_half(dtype):
        return product([128], range(64, 257, 64))
    parts = 2 if dtype.kind == "c" else 1
    reals = product(range(32, 129, 16), (64, 128) if parts == 2 else (64, 96, 128))
    return ((m // parts, n // parts) for m, n in reals if round_up(m, 32) * n <= _MOST_SUMS_OF_A_TILE)


def weighed_tiles(card: Card, table: Contraction, most_parts: int) -> Iterator[tuple[float, Tile]]:
    """Each tile that fits, after the cycles that its launches take."""
    steps = ceil_div(table.sizes[3], cell_edge(table.dtype))
    least = ceil_div(table.sizes[3], MOST_HALF_TERMS) if is_half(table.dtype) else 1
    for swap, turned in enumerate((table, swapped(table))):
        into = turned, into_parts(turned)
        writings = [_writing(each) for each in into]
        for rows, columns in tile_edges(table.dtype):
            batch, m, n, _ = turned.sizes
            tiles = batch * ceil_div(m, rows) * ceil_div(n, columns)
            wanted = (waves * card.multiprocessors // tiles for waves in range(4))
            counts = {max(min(count, steps // _LEAST_STEPS, most_parts), least) for count in wanted}
            for parts in sorted({ceil_div(steps, ceil_div(steps, count)) for count in counts}):
                tile, split = Tile(bool(swap), rows, columns, parts), parts > 1
                stages = _room(card, into[split], tile, writings[split])[0]
                if stages >= _LEAST_STAGES and parts <= most_parts:
                    cycles = _cycles(card, into[split], tile, writings[split])
                    yield cycles + split * adding_cycles(card, table, parts), tile


def _sides(table: Contraction) -> tuple[Group, Group, Group]:
    return walk(table.batch, C), walk(table.m, C), walk(table.n, C)


def _writing(table: Contraction) -> _Writing:
    batch, *sides = _sides(table)
    fast = int(nearest(table.n, C) <= nearest(table.m, C))
    along, across, size = sides[fast], sides[not fast], table.out_dtype.itemsize
    run, width = run_of(along.axes, C), WIDE_BYTES // size
    wide = size == 2 and fast == 1 and in_multiples((batch, *sides), along, C, width)
    lanes = run // width if wide else run
    is_interleaved = lanes <= 16 and run_of(along.axes + across.axes, C) > run
    head, period = (lanes, run) if is_interleaved else (32, 1)
    if not wide and run >= RUNS_FROM and all(axis.strides[C] > 0 for axis in along.axes):
        head, period = 64, min(run, 1 << 30)
    box = along.box(head * (width if wide else 1)) + across.box(32 // head)
    # Matrices that share lines of C run together, so that those are finished while in L2.
    batch_band = max(1, int(2 * SECTOR / size / nearest(table.batch, C)))
    return _Writing(fast, head, period, wide, min(batch_band, batch.size), run_of(box, C))


def _room(card: Card, table: Contraction, tile: Tile, writing: _Writing) -> tuple[int, ...]:
    """The fields of a ``Room``, but for the last; and then the bytes of shared memory."""
    line, size = cell_edge(table.dtype) * table.dtype.itemsize, table.out_dtype.itemsize
    if is_half(table.dtype):  # a lane lays two columns at once
        steps = (tile.columns + (8 if writing.fast else 10)) * size, size
        sheet = tile.rows * steps[0]
    else:
        steps = size, round_up(tile.rows * size, 2 * WIDE_BYTES) + WIDE_BYTES
        sheet = tile.columns * steps[1]
    step = (tile.rows + tile.columns) * line
    stage = step * (1 if is_half(table.dtype) else 2)
    stages = min((card.shared_per_block - _STATIC_BYTES - _ALIGNMENT - sheet) // stage, _MOST_STAGES)
    start = stages * stage
    return stages, step, tile.rows * line, start, *steps, _ALIGNMENT + start + sheet


def _cycles(card: Card, table: Contraction, tile: Tile, writing: _Writing) -> float:
    (batch, m, n, k), dtype = table.sizes, table.dtype
    edge, size = cell_edge(dtype), table.out_dtype.itemsize
    down, across = ceil_div(m, tile.rows), ceil_div(n, tile.columns)
    waves = ceil_div(batch * down * across * tile.parts, card.multiprocessors)
    steps, area = ceil_div(ceil_div(k, edge), tile.parts), tile.rows * tile.columns
    step = overlapped(
        area * edge / terms_per_cycle(card, dtype, vendor=is_half(dtype)) + 40,
        (tile.rows + tile.columns) * edge * dtype.itemsize / 50,
    )
    lay = 500 + area * size / LINE
    write = 800 + m * n / (down * across) * (size / 20 + 1.5 / writing.run)
    busy = waves * overlapped(steps * step + lay, write + lay)
    return LAUNCH_CYCLES + write + overlapped(busy, memory_cycles(card, table.traffic))


def prepare_panels(gpu: Gpu, table: Contraction, both: Sequence[Panels], tile: Tile) -> Launch:
    pack = pack_launcher(gpu, table, both)
    a_start, b_start = (offset * table.dtype.itemsize for offset in table.offsets[:2])

    def prepare(into: Contraction) -> Launch:
        multiply, shape = _multiplier(gpu, into, both, tile)
        c_start = into.offsets[C] * into.out_dtype.itemsize

        def run(out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], space: Buffer) -> None:
            panels = space.address + -space.address % LINE
            pack(panels, inputs[0].address + a_start, inputs[1].address + b_start)
            multiply(out.address + c_start, panels, scalars[0].tobytes(), shape)

        nbytes = LINE + (both[A].places + both[B].places) * WIDE_BYTES
        return Launch(run, f"panels in tiles of {tile.rows}×{tile.columns}", nbytes)

    return in_parts(gpu, table, tile.parts, prepare, can_round=True)


def _multiplier(
    gpu: Gpu, table: Contraction, both: Sequence[Panels], tile: Tile
) -> tuple[Any, bytes]:
    sources = [
        (slot * both[A].places, x.steps * x.step_places, x.step_places, x.rows)
        for slot, x in enumerate(both)
    ]
    if tile.swapped:
        table, both, sources = swapped(table), both[::-1], sources[::-1]
    (batch, m, n, _), writing, steps = table.sizes, _writing(table), both[A].steps
    down, across = ceil_div(m, tile.rows), ceil_div(n, tile.columns)
    *room, shared = _room(gpu.card, table, tile, writing)
    head = min(writing.head, tile.columns // 8) if writing.wide else writing.head
    jobs = batch * down * across * tile.parts
    fields = [*sources[A], *sources[B], tile.rows, tile.columns, down, across]
    fields += [ceil_div(across, ceil_div(across, _BAND)), writing.batch_band]
    fields += [jobs, steps, ceil_div(steps, tile.parts), batch * m * n]
    fields += [*room, both[A].turned, both[B].turned]
    fields += [writing.fast, 32 // head, writing.period, writing.wide, flags_of(table)]
    groups, axes = pack_groups(_sides(table), AS_GIVEN, AS_GIVEN)
    shape = groups + struct.pack("=33I", *fields, *divisor(head)) + axes
    types = {"ELEMENT": c_type(table.dtype), "STORED": c_type(table.out_dtype)}
    code = Code.of("panels_multiply.cu", "panels_multiply", HALVES=is_half(table.dtype), **types)
    grid = Grid(min(jobs, gpu.card.multiprocessors), _THREADS, shared, early=True)
    return gpu.launcher(code, grid, ("P", "P", f"{table.sum_dtype.itemsize}s", f"{len(shape)}s")), shape
