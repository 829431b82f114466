"""From a grouped contraction to lists of jobs of even cost. Mirrors ``grouped_tables.cuh``."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.cuda.boxes import enumerate_pieces
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.contract.blocks import Block, bundling, grouped_menu
from tilewise.compute.cuda.contract.bundles import Bundles, bundle, to_bundle
from tilewise.compute.cuda.contract.kinds import (
    LEAST_STEPS,
    STEP,
    THIN_BITS,
    THIN_ELEMENTS,
    Floats,
    assign,
    even_edges,
    log2_ceil,
)
from tilewise.compute.cuda.contract.locality import in_bands, turns
from tilewise.compute.cuda.contract.route import LAUNCH_CYCLES
from tilewise.structure.rows import offsets_of, volumes
from tilewise.tables import GroupedContraction, Matrices
from tilewise.tables.elementwise import Ints

Jobs: TypeAlias = NDArray[np.int32]  # (jobs, 8), each row a ``Job``

PANEL_SHARE = 0.22  # of L2, whose two halves may each keep a copy


class Schedule(NamedTuple):
    launches: list[tuple[Block | None, Jobs]]  # None stands for the thin kernel
    bundled: list[tuple[Block, Bundles]]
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


def estimate(card: Card, table: GroupedContraction) -> float:
    steps = np.add.reduceat((-(-table.a.extents[:, 2] // STEP))[table.pair_a], table.first[:-1])
    return (
        LAUNCH_CYCLES + assign(card, table, (*grouped_menu(card, table.dtype), None), steps).total
    )


def schedule(card: Card, table: GroupedContraction, among: Sequence[Block | None] = ()) -> Schedule:
    among = among or (*grouped_menu(card, table.dtype), None)
    depths = table.a.extents[:, 2]
    before = offsets_of((-(-depths // STEP))[table.pair_a])  # steps ahead of each pair
    kinds = assign(card, table, among, np.diff(before[table.first]))
    step = np.array([block.depth if block else STEP for block in among])[kinds.numbers]
    if (step != STEP).any():
        before = offsets_of(-(-depths[table.pair_a] // step.repeat(np.diff(table.first))))
    steps = np.diff(before[table.first])
    parts = _count_parts(table, steps, kinds.lasts / max(kinds.total / 3, LAUNCH_CYCLES))
    stretches, targets, workspace = _split(table, before, parts)

    # Long jobs start first, and the others keep the order that is best for the cache.
    length = kinds.lasts / parts
    usual = max(kinds.total / 32, 4 * float(np.sort(length)[len(length) // 2]))
    longer = log2_ceil(length / usual)
    turn = turns(table, int(card.l2_bytes * PANEL_SHARE))
    order = np.argsort((turn - longer * (turn.max() + 1))[stretches.output], kind="stable")
    launches, bundled = [], []
    for number in np.flatnonzero(np.bincount(kinds.numbers)).tolist():
        chosen = order[kinds.numbers[stretches.output[order]] == number]
        if (bundler := bundling(block := among[number], table.dtype)) is not None:
            outputs = stretches.output[chosen]
            taken = (parts[outputs] == 1) & (longer[outputs] == 0)
            taken[taken] = to_bundle(card, table, bundler, outputs[taken], steps[outputs[taken]])
            if taken.any():
                bundled.append((bundler, bundle(table, bundler, outputs[taken])))
                chosen = chosen[~taken]
        if len(chosen):
            mine = _Stretches(*(column[chosen] for column in stretches))
            launches.append((block, _jobs(table, block, mine, kinds.spread)))
    return Schedule(launches, bundled, _additions(table, parts), targets, workspace)


def _count_parts(table: GroupedContraction, steps: Ints, wanted: Floats) -> Ints:
    """Split the sums that would outlast the rest, as far as there is room for the parts."""
    parts = np.clip(np.ceil(wanted).astype(np.int64), 1, np.maximum(steps // LEAST_STEPS, 1))
    sizes = volumes(table.c.extents)
    parts[sizes >= THIN_ELEMENTS] = 1
    while (parts * sizes)[parts > 1].sum() * table.out_dtype.itemsize > table.workspace_allowance:
        parts = np.maximum(parts * 3 // 4, 1)
    return parts


def _split(
    table: GroupedContraction, before: Ints, parts: Ints
) -> tuple[_Stretches, Matrices, int]:
    output, part = enumerate_pieces(parts)
    pair, end = table.first[output], table.first[output + 1]
    steps = before[end] - before[pair]
    start, stop = before[pair] + steps * np.array([part, part + 1]) // parts[output]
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
        item, number = enumerate_pieces(batch * down * across)
        matrix, number = np.divmod(number, (down * across)[item])
        # Within a large output, blocks go down bands of columns, as in the direct kernel.
        row, column = in_bands(number, down[item], across[item], 16)
        rows, columns = even_edges(m, block.rows, 16)[item], even_edges(n, block.columns, 8)[item]
        place = (matrix, row * rows, column * columns)
    steps = sums.last_steps if block is None or block.loads else sums.steps
    stretch = (column[item] for column in (sums.pair, sums.end, sums.skipped, steps))
    return np.stack([sums.target[item], *place, *stretch], axis=1, dtype=np.int32)


def _elements(sizes: Ints, lane_bits: Ints) -> tuple[Ints, Ints]:
    """The thin kernel's jobs: for each, its item and its first element."""
    together = 1 << (THIN_BITS - lane_bits)
    item, number = enumerate_pieces(-(-sizes // together))
    return item, number * together[item]


def _additions(table: GroupedContraction, parts: Ints) -> Jobs:
    split = np.flatnonzero(parts > 1)
    extents, counts = table.c.extents[split], parts[split]
    end = len(parts) + np.cumsum(counts)
    lane_bits = np.minimum(log2_ceil(counts / 16), 4)
    item, top = _elements(extents.prod(axis=1), lane_bits)
    unused = np.zeros_like(item)
    columns = (split[item], extents[item, 0], top, lane_bits[item], (end - counts)[item], end[item])
    return np.stack([*columns, unused, unused], axis=1, dtype=np.int32)
