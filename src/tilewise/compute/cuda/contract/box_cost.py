"""The estimated time of the box kernel, for many boxes at once."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.contract.box_shapes import (
    BATCH,
    STATIC_BYTES,
    K,
    ends_run,
    is_bulk,
    round_terms,
    share_out,
)
from tilewise.compute.cuda.contract.box_weights import Weights
from tilewise.compute.cuda.contract.indexing import A, B, C
from tilewise.compute.cuda.contract.route import (
    LAUNCH_CYCLES,
    LINE,
    SECTOR,
    WIDE_BYTES,
    memory_cycles,
    terms_per_cycle,
)
from tilewise.dtypes import is_half
from tilewise.tables import Contraction
from tilewise.tables.elementwise import Ints

Floats: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]
GROUPS = ((0, 1, 3), (0, 2, 3), (0, 1, 2))  # of A, B and C, among batch, m, n and k
MOST_HALF_TERMS = 16384  # in a part of a sum, since tensor cores truncate as they add


class Geometry:
    """A table's indices as arrays. Boxes are arrays with a row of edges for each index."""

    def __init__(self, table: Contraction) -> None:
        groups = table.batch, table.m, table.n, table.k
        dims = np.array([dim for group in groups for dim in group], np.int64).reshape(-1, 4)
        ends = np.cumsum([0, *map(len, groups)]).tolist()
        self.table, self.extents, self.strides = table, dims[:, 0], dims[:, 1:].T
        self.groups = [slice(*ends[n : n + 2]) for n in range(4)]
        self.itemsizes = table.dtype.itemsize, table.dtype.itemsize, table.out_dtype.itemsize
        self.chains = [self._chain(slot) for slot in (A, B, C)]
        of_index = np.arange(4).repeat(np.diff(ends))
        self.longest = [self._longest(slot, of_index[self.chains[slot]]) for slot in (A, B, C)]
        self.nbytes = [
            size * float(np.prod(self.extents[strides != 0]))
            for size, strides in zip(self.itemsizes, self.strides, strict=True)
        ]

    def _chain(self, slot: int) -> list[int]:
        """The indices along which a tensor is contiguous, fastest first."""
        chain, length = [], 1
        for index in self.strides[slot].argsort().tolist():
            if self.strides[slot, index] == length:
                chain.append(index)
                length *= self.extents[index]
        return chain

    def _longest(self, slot: int, groups: Ints) -> float:
        """The bytes after which a run is cut in shared memory."""
        for count, index in enumerate(self.chains[slot], 1):
            stride, size = int(self.strides[slot, index]), self.itemsizes[slot]
            if ends_run(groups[:count].tolist(), stride, size):
                return stride * size
        return np.inf

    def runs(self, slot: int, edges: Ints) -> tuple[Ints, Ints]:
        """The bytes in a run, and the power of two up to a line that all runs are aligned to."""
        run = whole = np.full(edges.shape[1], self.itemsizes[slot])
        going = np.ones(edges.shape[1], bool)
        for index in self.chains[slot]:
            whole = np.where(going, run * self.extents[index], whole)
            run = np.where(going, run * edges[index], run)
            going = going & (edges[index] == self.extents[index])
            if not going.any():
                break
        bits = run | whole | LINE
        return run, bits & -bits


class Traffic(NamedTuple):
    """What it takes to move one tensor's box."""

    nbytes: Floats
    runs: Floats
    grain: Ints  # the bytes that all runs are aligned to
    pieces: Floats  # that threads take
    bulk: Floats  # runs that the copy engine takes
    lines: Floats
    sectors: Floats
    ragged: Floats  # runs, by the chance that an end lies inside a sector
    shared: Floats  # bytes that it takes in shared memory


class Schedule(NamedTuple):
    """How a box is run. Where the parts are not given, there is a row for each number of them."""

    parts: Ints
    shares: Flags
    fits: Flags
    jobs: Ints  # of the busiest multiprocessor
    steps: Ints  # in a job
    stages: Floats
    sheets: Ints
    warps: Ints


class Arithmetic(NamedTuple):
    rounds: Ints  # of the tensor cores in a step
    fragments: Floats  # of a warp's sums
    products: Floats  # cycles of a warp's round at the peak
    reads: Ints  # of a warp in a round
    turns: Floats  # of shared memory for each of those
    writers: Ints


class Memory(NamedTuple):
    """Cycles at the rate of a copy."""

    once: Floats  # for each tensor to pass
    again: Floats  # for what does not stay in L2
    short: Floats  # for what the operands' runs lack of two lines
    short_c: Floats
    torn: Floats  # for sectors of C that two boxes write
    parts: Floats


class Work(NamedTuple):
    """The counts that a box's time depends on."""

    schedule: Schedule
    arithmetic: Arithmetic
    memory: Memory
    a: Traffic
    b: Traffic
    c: Traffic


def count_work(
    card: Card,
    geometry: Geometry,
    edges: Ints,
    warps: Ints,
    parts: Ints | None = None,
    shares: Flags | None = None,
) -> Work:
    """``warps`` has a column from ``Warp.counts`` for each box."""
    table, processors = geometry.table, card.multiprocessors
    counts = -(-geometry.extents[:, None] // edges)
    sizes = np.array([edges[group].prod(axis=0) for group in geometry.groups])
    batches, down, across, steps = (counts[group].prod(axis=0) for group in geometry.groups)
    a, b, c = moved = [_traffic(geometry, slot, edges, sizes) for slot in (A, B, C)]
    boxes = batches * down * across
    if parts is None:
        most = np.minimum(steps // 2, max(1, int(sum(geometry.nbytes[:C]) // geometry.nbytes[C])))
        most = most // (1 + table.rounds)  # parts are wider than a rounded result
        least = -(-table.sizes[K] // MOST_HALF_TERMS) if is_half(table.dtype) else 1
        wanted = np.maximum(np.arange(4)[:, None] * processors // boxes, least)
        parts = np.maximum(np.minimum(wanted, most), 1)
    steps, parts = -(-steps // parts), -(-steps // -(-steps // parts))
    jobs = -(-boxes * parts // processors)

    tables = 8 * (8 * warps[5] * warps[3] + 4 * sizes[K]) + 4096
    tables = tables + sum(8 * (x.bulk + x.runs * np.ceil(x.pieces / x.runs / 32)) for x in moved)
    room, stage = card.shared_per_block - STATIC_BYTES - tables, a.shared + b.shared
    sheet = c.shared * (1 + table.rounds * (parts > 1))
    if shares is None:
        shares = (jobs == 1) | ((room - sheet) // stage < np.where(steps < 8, 2, 3))
    stages, sheets = share_out(room, stage, sheet, shares)
    active = (-(-sizes[:K] // warps[:K])).prod(axis=0)
    fits = (stages >= 2) & (active <= warps[5])
    schedule = Schedule(parts, shares, fits, jobs, steps, stages, sheets, active)

    # The smaller operand of one matrix stays in L2 if it can, and is else read for each wave.
    smaller = min(geometry.nbytes[:C])
    waves = np.minimum(down * across / processors, np.maximum(down, across))
    spills = min(1.0, max(0.0, 3 * smaller / table.sizes[BATCH] / card.l2_bytes - 0.5))
    short = [
        min(1.0, 2 * nbytes / card.l2_bytes)
        * nbytes
        * np.maximum(2 * LINE * x.runs / x.nbytes - 1, 0)
        for nbytes, x in zip(geometry.nbytes, moved, strict=True)
    ]
    nbytes = (
        np.full(len(boxes), table.traffic),
        spills * smaller * np.maximum(waves - 1, 0),
        short[A] + short[B],
        short[C],
        geometry.nbytes[C] * SECTOR * c.ragged / c.nbytes,
        geometry.nbytes[C] * parts * (parts > 1),
    )
    memory = Memory(*(each * memory_cycles(card, 1) for each in nbytes))
    return Work(schedule, _arithmetic(card, geometry, sizes, warps, moved), memory, a, b, c)


def _traffic(geometry: Geometry, slot: int, edges: Ints, sizes: Ints) -> Traffic:
    size, (run, grain) = geometry.itemsizes[slot], geometry.runs(slot, edges)
    nbytes = sizes[list(GROUPS[slot])].prod(axis=0) * float(size)
    runs, sector = nbytes / run, np.minimum(grain, SECTOR)
    lead = np.where(grain < WIDE_BYTES, WIDE_BYTES - size, 0)
    laid = np.minimum(run, geometry.longest[slot])
    if slot == C:
        pieces, pitch = run / np.where(lead, size, WIDE_BYTES), run + WIDE_BYTES * (run / laid - 1)
    else:
        pieces = np.ceil((run + lead) / WIDE_BYTES)
        pitch = run + lead + SECTOR * (run / laid - 0.25)
    lines, sectors = (run + LINE - grain) / LINE, (run + SECTOR - sector) / SECTOR
    bulk = is_bulk(geometry.table, slot, size, laid, lead == 0)
    counts = (
        runs * each
        for each in (pieces * ~bulk, bulk * run / laid, lines, sectors, 1 - sector / SECTOR, pitch)
    )
    return Traffic(nbytes, runs, grain, *counts)


def _arithmetic(
    card: Card, geometry: Geometry, sizes: Ints, warps: Ints, moved: list[Traffic]
) -> Arithmetic:
    dtype = geometry.table.dtype
    terms, word, sums = round_terms(dtype), max(4, dtype.itemsize), warps[:K].prod(axis=0)
    # Where the batch is contiguous, a warp's reads skip the banks of the other matrices.
    turns = np.ones(len(sums))
    for chain, traffic in zip(geometry.chains[:C], moved, strict=False):
        if chain and chain[0] < geometry.groups[BATCH].stop:
            turns += np.maximum(np.minimum(traffic.grain, WIDE_BYTES) / word - 1, 0) / 2
    products = 4 * sums * terms / terms_per_cycle(card, dtype, vendor=is_half(dtype))
    rounds, reads = -(-sizes[K] // terms), warps[3] * (terms // 4)
    return Arithmetic(rounds, sums / 128, products, reads, turns * word / 4, warps[4])


def estimate(work: Work, w: Weights) -> Floats:
    """Cycles, launches included."""
    plan, (rounds, fragments, products, reads, turns, writers), memory, a, b, c = work

    def overlapped(*cycles: Any) -> Floats:
        total: Floats = sum(each**w.power for each in cycles) ** (1 / w.power)
        return total

    deep, lines = np.ceil(plan.warps / 4), a.lines + b.lines  # warps on the busiest scheduler
    pieces = a.pieces + b.pieces
    multiply = w.disturb * pieces + overlapped(
        rounds * deep * products * w.multiply + w.step_cost,
        rounds * (products * w.multiply + w.round_wait + reads * w.read_wait) + w.step_wait,
        rounds * reads * plan.warps * turns * w.read + lines * w.fill,
    )
    fetch = w.copy_wait + overlapped(
        w.line * lines + w.sector * (a.sectors + b.sectors),
        w.piece * pieces + w.bulk * (a.bulk + b.bulk),
    )
    step = overlapped(multiply, fetch, (w.latency + fetch + multiply) / np.maximum(plan.stages, 1))
    lay = w.lay_wait + w.lay * deep * fragments
    stores = w.write_line * c.lines + w.write_sector * c.sectors + w.write_ragged * c.ragged
    write = w.write_wait + overlapped(
        (w.write_piece * c.pieces + w.write_bulk * c.bulk) * 128 / writers, stores
    )
    job = overlapped(
        plan.steps * step + lay + plan.shares * (write + w.latency),
        write + lay * (plan.sheets == 1),
        w.both * (plan.steps * fetch + stores),
    )
    moving = w.once * memory.once + 0.7 * memory.again + w.torn * memory.torn
    moving = moving + w.short * memory.short + w.short_c * memory.short_c
    ends = w.start + fetch + w.last_write * write * ~plan.shares
    adding = w.adding * memory.parts + w.adding_wait * (plan.parts > 1)
    total: Floats = LAUNCH_CYCLES + ends + overlapped(plan.jobs * job, moving) + adding
    return total
