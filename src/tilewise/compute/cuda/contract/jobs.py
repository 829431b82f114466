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

_THIN_JOBS = 4  # at least, for the average output, so that few blocks lie beyond its end
_MOST_SHIFT = 10
PANEL_SHARE = 0.22  # of L2, whose two halves may each keep a copy


class Thin(NamedTuple):
    """Jobs of the thin kernel. Large outputs get several blocks in each, to keep the list short."""

    jobs: Jobs
    shift: int  # log2 of the blocks in a job


class Schedule(NamedTuple):
    launches: list[tuple[Block, Jobs]]
    thin: Thin | None
    bundled: list[tuple[Block, Bundles]]
    additions: Thin | None  # which add up split sums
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
    launches, bundled, thin = [], [], None
    for number in np.flatnonzero(np.bincount(kinds.numbers)).tolist():
        chosen = order[kinds.numbers[stretches.output[order]] == number]
        if (bundler := bundling(block := among[number], table.dtype)) is not None:
            outputs = stretches.output[chosen]
            taken = (parts[outputs] == 1) & (longer[outputs] == 0)
            taken[taken] = to_bundle(card, table, bundler, outputs[taken], steps[outputs[taken]])
            if taken.any():
                bundled.append((bundler, bundle(table, bundler, outputs[taken])))
                chosen = chosen[~taken]
        mine = _Stretches(*(column[chosen] for column in stretches))
        if block is None:
            thin = _thin_jobs(table, mine, kinds.spread)
        elif len(chosen):
            launches.append((block, _jobs(table, block, mine)))
    additions = _additions(table, parts) if workspace else None
    return Schedule(launches, thin, bundled, additions, targets, workspace)


def _count_parts(table: GroupedContraction, steps: Ints, wanted: Floats) -> Ints:
    """Split the sums that would outlast the rest, as far as there is room for the parts."""
    if wanted.max() <= 1:
        return np.ones_like(steps)
    parts = np.clip(np.ceil(wanted).astype(np.int64), 1, np.maximum(steps // LEAST_STEPS, 1))
    sizes = volumes(table.c.extents)
    parts[sizes >= THIN_ELEMENTS] = 1
    while (parts * sizes)[parts > 1].sum() * table.out_dtype.itemsize > table.workspace_allowance:
        parts = np.maximum(parts * 3 // 4, 1)
    return parts


def _split(
    table: GroupedContraction, before: Ints, parts: Ints
) -> tuple[_Stretches, Matrices, int]:
    if parts.max() == 1:
        output, pair, end = np.arange(len(parts)), table.first[:-1], table.first[1:]
        steps, last = before[end] - before[pair], before[end] - before[end - 1]
        return _Stretches(output, output, pair, end, 0 * output, steps, last), table.c, 0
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


def _jobs(table: GroupedContraction, block: Block, sums: _Stretches) -> Jobs:
    batch, m, n = table.c.extents[sums.output].T
    down, across = -(-m // block.rows), -(-n // block.columns)
    steps, counts = sums.last_steps if block.loads else sums.steps, batch * down * across
    rows, columns = even_edges(m, block.rows, 16), even_edges(n, block.columns, 8)
    jobs = _repeated(
        counts, sums.target, 0, rows, columns, sums.pair, sums.end, sums.skipped, steps
    )
    item, number = enumerate_pieces(counts)
    jobs[:, 1], number = np.divmod(number, (down * across)[item])
    # Within a large output, blocks go down bands of columns, as in the direct kernel.
    row, column = in_bands(number, down[item], across[item], 16)
    jobs[:, 2] *= row
    jobs[:, 3] *= column
    return jobs


def _thin_jobs(table: GroupedContraction, sums: _Stretches, spread: tuple[Ints, Ints]) -> Thin:
    extents, (terms, pairs) = table.c.extents[sums.output], (bits[sums.output] for bits in spread)
    stretch = sums.pair, sums.end, sums.skipped, sums.last_steps
    return _thin(sums.target, extents, terms + pairs, terms | pairs << 8, *stretch)


def _additions(table: GroupedContraction, parts: Ints) -> Thin:
    split = np.flatnonzero(parts > 1)
    counts = parts[split]
    end, lane_bits = len(parts) + np.cumsum(counts), np.minimum(log2_ceil(counts / 16), 4)
    return _thin(split, table.c.extents[split], lane_bits, lane_bits, end - counts, end, 0, 0)


def _thin(outputs: Ints, extents: Ints, lane_bits: Ints, *rest: Ints | int) -> Thin:
    """Given log2 of the threads for each element, and the fields of a ``Job`` from ``left`` on."""
    blocks = -(-volumes(extents) >> (THIN_BITS - lane_bits))
    shift = min(
        max(1, int(blocks.sum()) // (_THIN_JOBS * len(blocks))).bit_length() - 1, _MOST_SHIFT
    )
    counts = -(-blocks >> shift)
    jobs = _repeated(counts, outputs, extents[:, 0], 1 << (THIN_BITS + shift - lane_bits), *rest)
    jobs[:, 2] *= enumerate_pieces(counts)[1]
    return Thin(jobs, shift)


def _repeated(counts: Ints, *fields: Ints | int) -> Jobs:
    jobs = np.empty((len(counts), len(fields)), np.int32)
    for column, field in enumerate(fields):
        jobs[:, column] = field
    return jobs.repeat(counts, axis=0)
