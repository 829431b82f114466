"""How the direct kernel's blocks cover a contraction, and what that costs."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import inf
from typing import NamedTuple

from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.contract.blocks import ALONG_ROWS, WIDE_COPIES, Block
from tilewise.compute.cuda.contract.indexing import (
    A,
    B,
    C,
    Group,
    in_multiples,
    nearest,
    reach,
    run_of,
    walk,
)
from tilewise.compute.cuda.contract.route import (
    LINE,
    SECTOR,
    ceil_div,
    memory_cycles,
    overlapped,
    round_up,
    terms_per_cycle,
)
from tilewise.tables import Contraction, Dim

# The model's weights, fitted to timings on Hopper. They only have meaning together.
_HELPED, _UNHELPED = 0.9, 1.08  # on the arithmetic at its peak rate
_BEST_SLOWDOWN = 1.28  # on that again, when nothing else limits it
_COMPLEX_SLOWDOWN = 1.13
_EDGE_SHARE = 0.56  # of the arithmetic beyond an edge that is still paid for
_SHORT_RUN = 0.067  # of the bytes by which a run falls short of a line, likewise
_FRAGMENT_LINE = 0.29  # cycles, like all that follow, for each line that a warp reads
_COPY = 0.21
_READ_REQUEST, _WRITE_REQUEST, _SECTOR_MOVED = 1.35, 0.42, 0.52
_STORE = 0.28
_STEP_ISSUE, _STEP_LATENCY, _START_LATENCY = 11, 710, 4250
_SPLIT_SECTOR = 8.7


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
            min((reach(axis.strides, slot) for axis in group.box(edge)), default=inf)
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


def tile(table: Contraction, block: Block, head: int) -> Tiling:
    """Where an operand and C are contiguous along different indices, ``head`` is the operand's."""
    return Tiling(
        block,
        walk(table.batch, C),
        _order(table, table.m, A, C, min(head, block.rows // 4)),
        _order(table, table.n, B, C, min(head, block.columns // 4)),
        _order(table, table.k, A, B, block.depth // 4),
    )


def tilings(table: Contraction, blocks: Sequence[Block]) -> Iterator[tuple[int, Tiling]]:
    """The distinct tilings by each block, each after a head that makes it."""
    for block in blocks:
        heads = (2 * _in_sector(table), _in_sector(table), 1)
        distinct = {tile(table, block, head): head for head in heads}
        yield from ((head, tiling) for tiling, head in distinct.items())


def _in_sector(table: Contraction) -> int:
    return SECTOR // table.dtype.itemsize


@lru_cache(maxsize=32)  # most blocks ask for the same orders
def _order(table: Contraction, dims: tuple[Dim, ...], other: int, lead: int, head: int) -> Group:
    """A group's order for the two tensors that have it."""
    _, m, n, k = table.sizes
    sides = (table.m + table.k, table.n + table.k, table.m + table.n)
    runs = {slot: nearest(dims, slot) <= nearest(sides[slot], slot) for slot in (other, lead)}
    if all(runs.values()):
        return walk(dims, lead, other, head)
    return walk(dims, max(runs, key=lambda slot: (runs[slot], (m * k, n * k, m * n)[slot])))


class _Access(NamedTuple):
    """What moving one element of a tensor takes, on average."""

    lines: float  # requests to L2
    sectors: float
    runs: float  # of contiguous elements within a block
    aligned: bool  # whether those all start with a sector


def access(tiling: Tiling, slot: int, itemsize: int) -> _Access:
    group, edge = tiling.sides(slot)[not tiling.along_rows(slot)]
    run = run_of(group.box(edge), slot)
    strides = (abs(axis.strides[slot]) for each in tiling.groups for axis in each.axes)
    aligned = all(stride < run or stride * itemsize % SECTOR == 0 for stride in strides)
    # Neighbouring threads copy a line's worth of positions; the stores regroup them first.
    at_once = run if slot == C else run_of(group.box(min(edge, LINE // itemsize)), slot)
    nbytes = at_once * itemsize + (0 if aligned else SECTOR - itemsize)
    lines = max(1.0, nbytes / LINE) if aligned else 1 + (at_once - 1) * itemsize / LINE
    return _Access(lines / at_once, max(1.0, nbytes / SECTOR) / at_once, 1 / run, aligned)


def estimates(card: Card, table: Contraction, tiling: Tiling, splits: Sequence[int]) -> list[float]:
    """The kernel's cycles with the sum in each number of parts."""
    block, size, (down, across) = tiling.block, table.dtype.itemsize, tiling.counts
    rows, columns = tiling.m.size / down, tiling.n.size / across
    a, b = access(tiling, A, size), access(tiling, B, size)
    c = access(tiling, C, table.out_dtype.itemsize)

    # Warps at the edges leave fragments out, but others wait for the busiest.
    used = round_up(tiling.m.size, 16) * round_up(tiling.n.size, 8) / (down * across)
    area = used + _EDGE_SHARE * (block.rows * block.columns - used)
    arithmetic = area / terms_per_cycle(card, table.dtype, vendor=False)
    arithmetic *= _HELPED if block.helped else _UNHELPED
    copying = _STEP_ISSUE / block.depth * block.threads / 128
    copying += _FRAGMENT_LINE * area * size / 128 * (1 / block.warp_rows + 1 / block.warp_columns)
    fetching = 0.0
    for slot, moving, count in ((A, a, rows), (B, b, columns)):
        wide = tiling.mode(slot, block.wide(table.dtype)) & WIDE_COPIES
        copying += _COPY * count * (size / 16 if wide else 1)
        fetching += count * (_READ_REQUEST * moving.lines + _SECTOR_MOVED * moving.sectors)
    storing = _STORE * block.rows * block.columns
    writing = rows * columns * (_WRITE_REQUEST * c.lines + _SECTOR_MOVED * c.sectors)

    batch, m, n, k = table.sizes
    memory = memory_cycles(card, table.traffic)
    # Runs under a line waste bandwidth, and so do sectors that are written in two goes.
    for moving, elements in ((a, batch * m * k), (b, batch * n * k), (c, batch * m * n)):
        if elements * size > card.l2_bytes / 4:
            memory += _SHORT_RUN * memory_cycles(card, elements * max(0, LINE * moving.runs - size))
            if moving is c and not c.aligned:
                memory += _SPLIT_SECTOR * elements * c.runs / card.multiprocessors

    def total(parts: int) -> float:
        terms = round_up(min(tiling.part_terms(parts), tiling.k.size), 8)
        blocks = ceil_div(parts * batch * down * across, card.multiprocessors)
        alone = _START_LATENCY + storing + terms * (arithmetic + _STEP_LATENCY / block.depth)
        busy = overlapped(
            blocks * terms * arithmetic,
            blocks * (terms * copying + storing),
            blocks * (terms * fetching + writing),
            max(1, blocks / block.resident) * alone,
            memory,
        )
        return max(busy, blocks * terms * arithmetic * _BEST_SLOWDOWN)

    slowdown = _COMPLEX_SLOWDOWN if table.dtype.kind == "c" else 1
    return [slowdown * total(parts) for parts in splits]
