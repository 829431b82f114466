"""From a grouped contraction to lists of jobs of even cost. Mirrors ``grouped_tables.cuh``."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.contract.blocks import Block, grouped_menu
from tilewise.compute.cuda.contract.locality import panels
from tilewise.compute.cuda.contract.route import (
    L2_BYTES_PER_CYCLE,
    LAUNCH_CYCLES,
    terms_per_cycle,
)
from tilewise.tables import GroupedContraction, Matrices
from tilewise.tables.elementwise import Ints

Floats: TypeAlias = NDArray[np.float64]
Jobs: TypeAlias = NDArray[np.int32]  # (jobs, 8), each row a ``Job``

THIN_BITS = 6  # log2 of the threads in a block of the thin kernel
_LEAST_STEPS = 8  # in a part of a split sum
KNOBS: Any = {}


class Schedule(NamedTuple):
    launches: list[tuple[Block | None, Jobs]]  # None stands for the thin kernel
    additions: Jobs  # those that add up split sums
    targets: Matrices  # the outputs, and after them the parts in the workspace
    workspace: int  # elements


class _Stretches(NamedTuple):
    """The sums behind the outputs, each whole or in parts."""

    output: Ints
    target: Ints
    pair: Ints
    end: Ints
    skipped: Ints  # steps of the first pair that belong to the part before
    steps: Ints
    last_steps: Ints  # where it ends within its last pair


def schedule(card: Card, table: GroupedContraction) -> Schedule:
    blocks = grouped_menu(card, table.dtype)
    kinds: list[Block | None] = [*blocks, None]
    pair_steps = -(-table.a.extents[:, 2] // blocks[0].depth)[table.pair_a]
    before = np.concatenate([[0], np.cumsum(pair_steps)])  # steps ahead of each pair
    steps = np.diff(before[table.first])
    spread = _thin_spread(table)

    costs = [_costs(card, table, block, steps, spread) for block in kinds]
    kind = _choose(card, costs, steps)
    jobs, cycles, lasts = (np.choose(kind, column) for column in zip(*costs, strict=True))
    even = float(jobs @ cycles) / card.multiprocessors  # the whole, if it could be spread evenly
    parts = _count_parts(table, steps, lasts / max(even / 3, LAUNCH_CYCLES))
    stretches, targets, workspace = _split(table, before, parts)

    # Long jobs start first, and the others keep the order that is best for the cache.
    length = lasts / parts
    longer = np.log2(np.maximum(length / max(even / 32, 4 * float(np.median(length))), 0.5)) + 1
    panel = panels(table, int(card.l2_bytes * KNOBS.get("panel", 0.3)))
    rank = panel - np.floor(longer).astype(np.int64) * (panel.max() + 1)
    order = np.argsort(rank[stretches.output], kind="stable")
    launches = []
    for number in np.flatnonzero(np.bincount(kind)):
        chosen = order[kind[stretches.output[order]] == number]
        mine, block = _Stretches(*(column[chosen] for column in stretches)), kinds[number]
        launches.append((block, _jobs(table, block, mine, spread)))
    return Schedule(launches, _additions(table, parts), targets, workspace)


def _log2_ceil(values: Any) -> Ints:
    return np.ceil(np.log2(np.maximum(values, 1))).astype(np.int64)


def _thin_spread(table: GroupedContraction) -> tuple[Ints, Ints]:
    """log2 of the threads that one element of each output spreads over k, and over its pairs."""
    batch, m, n = table.c.extents.T
    counts, leading = np.diff(table.first), table.first[:-1]
    depth = table.depths / counts
    a, b = table.a.strides[table.pair_a[leading]], table.b.strides[table.pair_b[leading]]
    along_k = np.abs(np.where(m >= n, a[:, 2], b[:, 1])) == 1
    spare = np.maximum(THIN_BITS - _log2_ceil(batch * m * n), 0)
    terms = np.where(along_k, np.minimum(_log2_ceil(depth / 8), 5), 0)
    pairs = np.minimum(_log2_ceil(counts), np.maximum(spare - terms, 0))
    return np.maximum(terms, np.minimum(spare - pairs, _log2_ceil(depth))), pairs


def _costs(
    card: Card,
    table: GroupedContraction,
    block: Block | None,
    steps: Ints,
    spread: tuple[Ints, Ints],
) -> tuple[Floats, Floats, Floats]:
    """For each output: its jobs, a job's share of a multiprocessor, and how long a job lasts."""
    batch, m, n = table.c.extents.T.astype(np.float64)
    if block is None:
        lanes, counts = 2.0 ** (spread[0] + spread[1]), np.diff(table.first)
        rounds = table.depths / lanes / 4 + 2 * np.ceil(counts / 2.0 ** spread[1])
        lasts = 2500 + 600 * rounds
        jobs = np.ceil(batch * m * n * lanes / (1 << THIN_BITS))
        return jobs, np.where(batch * m * n < 2**31 - 64, lasts / 16, np.inf), lasts
    size = table.dtype.itemsize
    rate = terms_per_cycle(card, table.dtype, vendor=False)
    arithmetic = block.rows * block.columns * block.depth / rate
    fetching = (block.rows + block.columns) * block.depth * size / L2_BYTES_PER_CYCLE
    step = max(arithmetic + 0.2 * fetching, fetching, 600 / block.resident)
    cycles = steps * step + (4000 / block.resident + block.rows * block.columns * size / 64)
    jobs = batch * np.ceil(m / block.rows) * np.ceil(n / block.columns)
    return jobs, cycles, cycles * block.resident


def _choose(card: Card, costs: list[tuple[Floats, Floats, Floats]], steps: Ints) -> Ints:
    """The cheapest kind of job for each output, among the kinds that are worth a launch."""
    totals = np.array([jobs * cycles for jobs, cycles, _ in costs]) / card.multiprocessors
    # The card idles while the last jobs end, so little work is better done in small blocks.
    share = totals.min(axis=0) / totals.min(axis=0).sum()
    unsplit = np.minimum(1, 4 * _LEAST_STEPS / steps)
    totals += np.array([lasts for _, _, lasts in costs]) * (share * unsplit / 2)
    kinds = list(range(len(costs)))
    if "kind" in KNOBS:
        return np.full(len(steps), KNOBS["kind"] % len(costs))
    while True:
        choice = totals[kinds].argmin(axis=0)
        used = [kinds[index] for index in np.flatnonzero(np.bincount(choice))]
        if len(used) == 1:
            return np.full(len(steps), used[0])
        without = [totals[[k for k in used if k != kind]].min(axis=0).sum() for kind in used]
        if min(without) - totals[used].min(axis=0).sum() > LAUNCH_CYCLES:
            return np.array(kinds)[choice]
        kinds = [kind for kind in used if kind != used[int(np.argmin(without))]]


def _count_parts(table: GroupedContraction, steps: Ints, wanted: Floats) -> Ints:
    """Split the sums that would outlast the rest, while the parts take less room than A and B."""
    parts = np.clip(np.ceil(wanted).astype(np.int64), 1, np.maximum(steps // _LEAST_STEPS, 1))
    sizes = table.c.extents.prod(axis=1)
    parts[sizes >= 2**31 - 64] = 1
    room = (table.a.elements + table.b.elements) * table.dtype.itemsize // table.out_dtype.itemsize
    while (parts * sizes)[parts > 1].sum() > room:
        parts = np.maximum(parts * 3 // 4, 1)
    return parts


def _expand(counts: Ints) -> tuple[Ints, Ints]:
    """Each item's number as often as its count, and beside it 0, 1, 2, ..."""
    items = np.repeat(np.arange(len(counts)), counts)
    return items, np.arange(len(items)) - (np.cumsum(counts) - counts)[items]


def _split(
    table: GroupedContraction, before: Ints, parts: Ints
) -> tuple[_Stretches, Matrices, int]:
    output, part = _expand(parts)
    pair, end = table.first[output], table.first[output + 1]
    start, steps = before[pair], before[end] - before[pair]
    start, stop = (start + steps * number // parts[output] for number in (part, part + 1))
    cut = np.flatnonzero(parts[output] > 1)
    pair[cut] = np.searchsorted(before, start[cut], side="right") - 1
    end[cut] = np.searchsorted(before, stop[cut], side="left")
    target = output.copy()
    target[cut] = len(parts) + np.arange(len(cut))
    stretches = _Stretches(
        output, target, pair, end, start - before[pair], stop - start, stop - before[end - 1]
    )
    extents = table.c.extents[output[cut]]
    _, m, n = extents.T
    sizes, strides = extents.prod(axis=1), np.stack([m * n, n, np.ones_like(n)], axis=1)
    compact = Matrices(np.cumsum(sizes) - sizes, extents, strides)
    targets = Matrices(*map(np.concatenate, zip(table.c, compact, strict=True)))
    return stretches, targets, int(sizes.sum())


def _jobs(
    table: GroupedContraction, block: Block | None, sums: _Stretches, spread: tuple[Ints, Ints]
) -> Jobs:
    batch, m, n = table.c.extents[sums.output].T
    if block is None:
        terms, pairs = (bits[sums.output] for bits in spread)
        item, top = _elements(batch * m * n, terms + pairs)
        place = (batch[item], top, (terms | pairs << 8)[item])
    else:
        down, across = -(-m // block.rows), -(-n // block.columns)
        item, number = _expand(batch * down * across)
        matrix, number = np.divmod(number, (down * across)[item])
        # Within a large output, blocks go down bands of columns, as in the direct kernel.
        band, number = np.divmod(number, 16 * down[item])
        row, column = np.divmod(number, np.minimum(across[item] - 16 * band, 16))
        place = (matrix, row * block.rows, (16 * band + column) * block.columns)
    steps = sums.last_steps if block is None else sums.steps
    stretch = (column[item] for column in (sums.pair, sums.end, sums.skipped, steps))
    return np.stack([sums.target[item], *place, *stretch], axis=1, dtype=np.int32)


def _elements(sizes: Ints, lane_bits: Ints) -> tuple[Ints, Ints]:
    """The thin kernel's jobs: for each, its item and its first element."""
    together = 1 << (THIN_BITS - lane_bits)
    item, number = _expand(-(-sizes // together))
    return item, number * together[item]


def _additions(table: GroupedContraction, parts: Ints) -> Jobs:
    split = np.flatnonzero(parts > 1)
    extents, counts = table.c.extents[split], parts[split]
    end = len(parts) + np.cumsum(counts)
    lane_bits = np.minimum(_log2_ceil(counts / 16), 4)
    item, top = _elements(extents.prod(axis=1), lane_bits)
    unused = np.zeros_like(item)
    columns = (split[item], extents[item, 0], top, lane_bits[item], (end - counts)[item], end[item])
    return np.stack([*columns, unused, unused], axis=1, dtype=np.int32)
