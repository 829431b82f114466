"""The tiles of a product of panels: their cost and launch. Mirrors ``panels_multiply.cu``."""

import struct
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.compiler import Code, c_type
from tilewise.compute.cuda.contract.box_cost import Floats
from tilewise.compute.cuda.contract.indexing import divisor
from tilewise.compute.cuda.contract.route import (
    LINE,
    WIDE_BYTES,
    flags_of,
    round_up,
    terms_per_cycle,
)
from tilewise.compute.cuda.gpu import Gpu, Grid, upload_array
from tilewise.dtypes import DType, is_half
from tilewise.structure.rows import offsets_of, spread
from tilewise.tables import Contraction, GroupedContraction
from tilewise.tables.elementwise import Ints

Product: TypeAlias = Contraction | GroupedContraction
Words: TypeAlias = NDArray[np.uint32]
Edges: TypeAlias = tuple[int, int]  # the most rows and columns of a tile

MOST_PLACES = 2**32
_THREADS, _STATIC_BYTES, _ALIGNMENT = 512, 4352, 1024
_READ_BESIDE = LINE + 1152  # bytes before and after the sheet
_LEAST_STAGES, _MOST_STAGES = 3, 8
_MOST_REAL_SUMS = 96 * 128


class Weights(NamedTuple):
    """Cycles of a multiprocessor, fitted on Hopper."""

    slowdown: float  # of the tensor cores
    step: float
    fetched_byte: float
    tile: float
    laid_byte: float
    write: float
    written_byte: float
    store: float  # for each instruction of a warp
    run: float
    torn: float  # for each sector of which part is written


# By whether the operands have 16 bits.
WEIGHTS = {
    True: Weights(1.0, 14, 0.017, 880, 0.053, 410, 0.019, 3.5, 17, 1.2),
    False: Weights(0.96, 66, 0.013, 1300, 0.008, 600, 0.012, 4.7, 17, 3.0),
}


class Writing(NamedTuple):
    """How the warps go along C; see ``panels_write.cuh``."""

    fast: int  # the side: 0 for the rows and 1 for the columns
    period: int
    head: int  # 0 for long runs
    wide: bool  # whether a lane takes 16 bytes
    piece: int  # elements that are written together and are contiguous
    torn: float  # sectors of which such a piece writes only part


class Tiles(NamedTuple):
    """What makes each ``Job``."""

    rows: Ints
    columns: Ints
    steps: Ints
    stretches: Ints  # how many it has
    phase: Ints
    start: Ints
    row_offsets: Ints
    column_offsets: Ints


class Listed(NamedTuple):
    tiles: Tiles
    stretches: Sequence[Any]  # the fields of each ``Stretch`` but the last, tile by tile
    offsets: Ints  # in C, of rows and of columns


def cell_edge(dtype: DType) -> int:
    return 64 if is_half(dtype) else 8


def row_places(dtype: DType) -> int:
    """That one row of a matrix takes in one step."""
    return cell_edge(dtype) * dtype.itemsize // WIDE_BYTES


def sheet_side(dtype: DType) -> int:
    """The side along which the sheet is contiguous."""
    return int(is_half(dtype))


def tile_units(dtype: DType) -> Edges:
    """A tile costs as if its sides were multiples of these."""
    return (128, 64) if is_half(dtype) else (8 if dtype.kind == "c" else 16, 32)


def tile_edges(card: Card, dtype: DType, stored: DType) -> list[Edges]:
    """All that registers and shared memory have room for."""
    if is_half(dtype):
        edges = list(product([128], range(64, 257, 64)))
    else:
        parts = 2 if dtype.kind == "c" else 1
        reals = product(range(32, 129, 16), range(64, 129, 32 * parts))
        edges = [
            (m // parts, n // parts) for m, n in reals if round_up(m, 32) * n <= _MOST_REAL_SUMS
        ]
    return [each for each in edges if _room(card, dtype, stored, each, 0)[0] >= _LEAST_STAGES]


def _room(card: Card, dtype: DType, stored: DType, edges: Edges, fast: int) -> tuple[int, ...]:
    """The fields of a ``Room``, but for the last; and then the bytes of shared memory.

    The sheet's lines are padded so that neither those who lay it nor the writers meet in a bank.
    """
    (rows, columns), line, size = edges, cell_edge(dtype) * dtype.itemsize, stored.itemsize
    if is_half(dtype):
        steps = (columns + (8 if fast else 10)) * size, size
    else:
        steps = size, round_up(rows * size, 2 * WIDE_BYTES) + WIDE_BYTES
    sheet = max(rows * steps[0], columns * steps[1]) + _READ_BESIDE
    step = (rows + columns) * line
    stage = step * (1 if is_half(dtype) else 2)
    stages = min(
        (card.shared_per_block - _STATIC_BYTES - _ALIGNMENT - sheet) // stage, _MOST_STAGES
    )
    start = stages * stage + LINE
    return stages, step, rows * line, start, *steps, _ALIGNMENT + stages * stage + sheet


def tile_cycles(
    card: Card, table: Product, writing: Writing, rows: Any, columns: Any, steps: Any
) -> tuple[Any, Any]:
    """From one tile's start to the next one's, and for writing it; given one or arrays of them."""
    dtype, size, w = table.dtype, table.out_dtype.itemsize, WEIGHTS[is_half(table.dtype)]
    (tall, wide), edge = tile_units(dtype), cell_edge(dtype)
    area = -(-rows // tall) * tall * (-(-columns // wide) * wide)
    arithmetic = w.slowdown * area * edge / terms_per_cycle(card, dtype, vendor=is_half(dtype))
    fetching = w.fetched_byte * (rows + columns) * edge * dtype.itemsize
    step = ((arithmetic + w.step) ** 4 + fetching**4) ** 0.25
    along, across = (columns, rows) if writing.fast else (rows, columns)
    piece = writing.piece if writing.head else along / (1 + (along - 1) / writing.period)
    pieces = along * across / piece
    stores = along * across / (WIDE_BYTES // size if writing.wide else 1) / 32
    stores = stores if writing.head else 0
    write = (
        w.write
        + w.written_byte * size * rows * columns
        + w.store * stores
        + w.torn * writing.torn * pieces
    )
    write = write + w.run * pieces * (not writing.head)
    lay = w.laid_byte * area * size
    return lay + ((steps * step + w.tile) ** 3 + write**3) ** (1 / 3), write


def even_cuts(sizes: Ints | int, counts: Ints | int, number: Ints, unit: int) -> tuple[Ints, Ints]:
    """The start and the size of a piece, of so many that cover a side in whole units."""
    units = -(-sizes // unit)
    start, stop = (unit * (units * n // counts) for n in (number, number + 1))
    return start, np.minimum(stop, sizes) - start


def _dealt(cycles: Floats, blocks: int) -> Ints:
    """For each round and block, the number of a job, or -1. Jobs stay in their rounds, since
    neighbours share operands in L2, and the longest of a round goes to the block least behind."""
    padded = np.zeros(round_up(len(cycles), blocks))
    padded[: len(cycles)] = cycles
    rounds = padded.reshape(-1, blocks)
    ranked = np.argsort(-rounds, kind="stable") + blocks * np.arange(len(rounds))[:, None]
    jobs, loads = np.full((len(rounds) + 2, blocks), -1), np.zeros(blocks)
    for own, longest in zip(jobs, ranked, strict=False):
        own[loads.argsort(kind="stable")] = longest
        loads += padded[own]
    return np.where(jobs < len(cycles), jobs, -1)


def _records(tiles: Tiles, stretches: Sequence[Any], dealt: Ints) -> tuple[Words, Words]:
    """Each ``Job`` by round and block, and each ``Stretch`` by block. Number -1 is all zeros."""
    ends, firsts = stretches[-1].cumsum(), offsets_of(tiles.stretches)
    later = ends[firsts[1:] - 1].repeat(tiles.stretches) - ends
    listed = np.zeros((len(later) + 1, 8), np.uint32)
    listed[:-1] = np.column_stack(np.broadcast_arrays(*stretches, later))
    order = dealt.T.ravel()
    counts, places = np.append(tiles.stretches, 1)[order], np.empty(len(firsts), np.int64)
    places[order] = offsets_of(counts)[:-1]
    jobs = np.zeros((len(firsts), 8), np.uint32)
    sizes, starts = tiles.rows | tiles.columns << 16, (tiles.start, tiles.start >> 32)
    jobs[:-1] = np.column_stack(
        [sizes, tiles.steps, places[:-1], tiles.phase, *starts, *tiles[-2:]]
    )
    return jobs[dealt], listed[spread(firsts[order], counts)[1]]


def multiplier(
    gpu: Gpu,
    table: Product,
    edges: Edges,
    turned: Sequence[bool],
    writing: Writing,
    listed: Listed,
) -> tuple[Callable[[int, int, bytes], None], int]:
    """``launch(c, panels, alpha)``, and the bytes of its tables."""
    tiles, stretches, offsets = listed
    blocks = min(len(tiles.rows), gpu.card.multiprocessors)
    cycles, _ = tile_cycles(gpu.card, table, writing, *tiles[:3])
    jobs, sums = _records(tiles, stretches, _dealt(cycles, blocks))
    tables = upload_array(gpu, np.concatenate([jobs, sums, offsets.astype(np.uint32)], axis=None))
    addresses = (tables.address + start for start in (0, jobs.nbytes, jobs.nbytes + sums.nbytes))

    *room, shared = _room(gpu.card, table.dtype, table.out_dtype, edges, writing.fast)
    head = min(writing.head, edges[1] // 8) if writing.wide else writing.head
    how = writing.fast, writing.period, writing.wide, flags_of(table), head and 32 // head
    shape = struct.pack("=3Q15I4x", *addresses, *room, *turned, *how, *divisor(head or 1))
    types = {"ELEMENT": c_type(table.dtype), "STORED": c_type(table.out_dtype)}
    code = Code.of("panels_multiply.cu", "panels_multiply", HALVES=is_half(table.dtype), **types)
    signature = "P", "P", f"{table.sum_dtype.itemsize}s", f"{len(shape)}s"
    start = gpu.launcher(code, Grid(blocks, _THREADS, shared, early=True), signature)

    def launch(c: int, panels: int, alpha: bytes, _: object = tables) -> None:
        start(c, panels, alpha, shape)

    return launch, tables.nbytes


def aligned_panels(address: int) -> int:
    """Where the copies start in a workspace, which has a line to spare."""
    return address + -address % LINE
