"""The kernel that contracts strided tensors where they lie, a block of the result at a time."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

from tilewise.compute.backend import Buffer, Launch, Settings
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.contract.blocks import ALONG_ROWS, WIDE_COPIES, Block, describe, menu
from tilewise.compute.cuda.contract.indexing import (
    A,
    B,
    C,
    Group,
    divisor,
    in_multiples,
    nearest,
    overfetch,
    pack_groups,
    reach,
    run_of,
    swapped,
    walk,
)
from tilewise.compute.cuda.contract.route import (
    L2_BYTES_PER_CYCLE,
    LAUNCH_CYCLES,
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
from tilewise.compute.cuda.contract.thin import Launcher, adding_cycles, in_parts, most_parts
from tilewise.compute.cuda.gpu import Gpu
from tilewise.tables import Contraction

_BAND = 16  # blocks
_LEAST_STEPS = 4  # in a part of a split sum
KNOBS: Any = {}


class Tiling(NamedTuple):
    block: Block
    batch: Group
    m: Group
    n: Group
    k: Group

    @property
    def groups(self) -> tuple[Group, ...]:
        return self[1:]

    @property
    def counts(self) -> tuple[int, int]:
        """Blocks down and across the result."""
        return ceil_div(self.m.size, self.block.rows), ceil_div(self.n.size, self.block.columns)

    def sides(self, slot: int) -> tuple[tuple[Group, int], tuple[Group, int]]:
        """The two groups of a tensor, each with the positions that a block takes at once."""
        m, n = (self.m, self.block.rows), (self.n, self.block.columns)
        k = (self.k, self.block.depth)
        return ((m, k), (n, k), (m, n))[slot]

    def along_rows(self, slot: int) -> bool:
        """Whether a tensor's nearest neighbours within a block lie along its first side."""
        first, second = (
            min((reach(axis.strides, slot) for axis in group.box(edge)), default=float("inf"))
            for group, edge in self.sides(slot)
        )
        return first < second

    def mode(self, slot: int, wide: int) -> int:
        along_rows = self.along_rows(slot)
        along = self.sides(slot)[not along_rows][0]
        is_wide = wide > 1 and in_multiples(self.groups, along, slot, wide)
        return ALONG_ROWS * along_rows | WIDE_COPIES * is_wide

    def part_terms(self, parts: int) -> int:
        return round_up(ceil_div(self.k.size, parts), self.block.depth)


def direct_route(gpu: Gpu, table: Contraction, settings: Settings) -> Route:
    return min(direct_routes(gpu, table).values(), key=lambda route: route.cycles)


def direct_routes(gpu: Gpu, table: Contraction) -> dict[tuple[Block, int], Route]:
    """A route for each block and each number of parts that the sum may be split into."""
    _, m, n, _ = table.sizes
    swap = (m < n) != KNOBS.get("swap", False)  # blocks are at least as tall as they are wide
    if swap:
        table = swapped(table)

    def build(block: Block, parts: int) -> Launch:
        launcher = partial(_launcher, gpu, block, parts)
        launch = in_parts(gpu, table, parts, launcher, describe(block))

        def run(out: Buffer, inputs: Sequence[Buffer], *rest: Any) -> None:
            launch.run(out, inputs[::-1], *rest)

        return replace(launch, run=run) if swap else launch

    return {
        (tiling.block, parts): Route(
            _cycles(gpu.card, table, tiling, parts), partial(build, tiling.block, parts)
        )
        for tiling in (_tile(table, block) for block in menu(gpu.card, table.dtype))
        for parts in _splits(gpu.card, table, tiling)
    }


def _tile(table: Contraction, block: Block) -> Tiling:
    """Order each group for the tensors that are contiguous along one of its indices."""
    _, m, n, k = table.sizes
    elements = (m * k, n * k, m * n)
    sides = ((table.m, table.k), (table.n, table.k), (table.m, table.n))
    in_sector = max(1, SECTOR // table.dtype.itemsize)

    def order(dims: Any, head: int, lead: int, size: int) -> Group:
        def cares(slot: int) -> bool:
            return nearest(dims, slot) <= min(nearest(side, slot) for side in sides[slot])

        if cares(head) and cares(lead):
            return walk(dims, lead, head, size)
        return walk(dims, max((head, lead), key=lambda slot: (cares(slot), elements[slot])))

    def free(dims: Any, slot: int, edge: int) -> Group:
        sectors = 2 if 4 * elements[slot] >= elements[C] else 1
        return order(dims, slot, C, min(KNOBS.get("head", sectors * in_sector), edge // 4))

    summed = order(table.k, A, B, KNOBS.get("khead", min(in_sector, block.depth // 4)))
    rows, columns = free(table.m, A, block.rows), free(table.n, B, block.columns)
    return Tiling(block, walk(table.batch, C), rows, columns, summed)


def _splits(card: Card, table: Contraction, tiling: Tiling) -> list[int]:
    """The numbers of parts worth weighing: one, and those that just fill some waves of blocks."""
    blocks = tiling.batch.size * prod(tiling.counts)
    most = min(most_parts(table), tiling.k.size // (_LEAST_STEPS * tiling.block.depth))
    wave = card.multiprocessors * tiling.block.resident
    wanted = [card.multiprocessors // blocks, *(waves * wave // blocks for waves in (1, 2, 3))]
    parts = {1, *(min(count, most) for count in wanted)} - {0}
    return sorted({ceil_div(tiling.k.size, tiling.part_terms(count)) for count in parts})


def _cycles(card: Card, table: Contraction, tiling: Tiling, parts: int) -> float:
    block, size = tiling.block, table.dtype.itemsize
    terms = round_up(min(tiling.part_terms(parts), tiling.k.size), 8)
    rows, columns = min(block.rows, tiling.m.size), min(block.columns, tiling.n.size)
    waste = [_overfetch(tiling, slot, size) for slot in (A, B, C)]
    fetched = (rows * waste[A] + columns * waste[B]) * terms + rows * columns * waste[C]
    arithmetic = block.rows * block.columns * terms / terms_per_cycle(card, table.dtype, False)
    latency = 4000 + 400 * ceil_div(terms, block.depth)
    blocks = ceil_div(parts * tiling.batch.size * prod(tiling.counts), card.multiprocessors)
    busy = overlapped(
        blocks * arithmetic,
        blocks * fetched * size / L2_BYTES_PER_CYCLE,
        ceil_div(blocks, block.resident) * (latency + arithmetic),
        memory_cycles(card, table.traffic),
    )
    return LAUNCH_CYCLES + busy + adding_cycles(card, table, parts)


def _run(tiling: Tiling, slot: int) -> int:
    return run_of([axis for group, edge in tiling.sides(slot) for axis in group.box(edge)], slot)


def _aligned(tiling: Tiling, slot: int, itemsize: int) -> bool:
    """Whether the runs along a tensor's contiguous side all start with a sector."""
    group, edge = tiling.sides(slot)[not tiling.along_rows(slot)]
    run = run_of(group.box(edge), slot)
    strides = (abs(axis.strides[slot]) for group in tiling.groups for axis in group.axes)
    return all(stride < run or stride * itemsize % SECTOR == 0 for stride in strides)


def _overfetch(tiling: Tiling, slot: int, itemsize: int) -> float:
    return overfetch(_run(tiling, slot), itemsize, _aligned(tiling, slot, itemsize))


def _launcher(gpu: Gpu, block: Block, parts: int, table: Contraction) -> Launcher:
    tiling = _tile(table, block)
    down, across = tiling.counts
    bands = ceil_div(across, KNOBS.get("band", _BAND))
    digits = (ceil_div(across, bands), down, bands, tiling.batch.size)
    along_rows = tiling.along_rows(C)
    group, edge = tiling.sides(C)[not along_rows]
    regroups = group.head.bit_count() == 1 and edge % group.head == 0
    groups, axes = pack_groups(tiling.groups, table)
    fields = struct.pack(
        "=8Iq4I",
        *(number for digit in digits for number in divisor(digit)),
        prod(table.sizes[:3]) * table.out_dtype.itemsize,
        tiling.part_terms(parts),
        along_rows,
        group.head.bit_length() - 1 if regroups else 0,
        flags_of(table),
    )
    shape = groups + fields + axes
    a_mode, b_mode = (tiling.mode(slot, block.wide(table.dtype)) for slot in (A, B))
    if dict(block.extra).get("FIXED") == "auto":
        block = block._replace(extra=(*block.extra, ("FIXED", a_mode | b_mode << 2)))
    aligned = KNOBS.get("aligned", _aligned(tiling, C, table.out_dtype.itemsize))
    signature = ("P", "P", "P", f"{table.out_dtype.itemsize}s", *"iii", f"{len(shape)}s")
    grid = block.grid(prod(digits) * parts, table.dtype)
    start = gpu.launcher(block.code("contract_direct", table.dtype), grid, signature)

    def launch(c: int, a: int, b: int, alpha: bytes) -> None:
        modes = at_address(a_mode, a), at_address(b_mode, b), aligned and c % SECTOR == 0
        start(c, a, b, alpha, *modes, shape)

    return launch


def at_address(mode: int, address: int) -> int:
    """An operand's mode, given where it lies."""
    return mode & ~WIDE_COPIES if address % WIDE_BYTES else mode
