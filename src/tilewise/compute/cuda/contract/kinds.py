"""Which kind of job computes each output of a grouped contraction: a shape of block, or thin."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.contract.blocks import Block
from tilewise.compute.cuda.contract.route import (
    L2_BYTES_PER_CYCLE,
    LAUNCH_CYCLES,
    LINE,
    WIDE_BYTES,
    terms_per_cycle,
)
from tilewise.dtypes import DType
from tilewise.structure.rows import distinct, sorted_union, volumes
from tilewise.tables import GroupedContraction, Matrices
from tilewise.tables.elementwise import Ints

Floats: TypeAlias = NDArray[np.float64]

THIN_BITS = 6  # log2 of the threads in a block of the thin kernel
THIN_ELEMENTS = 2**31 - (1 << THIN_BITS)  # in one of its outputs, at most
STEP = 16  # terms in a step of the thin kernel, and of the estimates
LEAST_STEPS = 8  # in a part of a split sum
_LEAST_GAIN = 0.03  # for a further launch, whose last jobs leave the card idle
_PER_DOUBLING = 3  # lengths of sums that are told apart
_SAMPLE = 256  # tiles
_MIXERS = np.random.default_rng(0).integers(2**62, size=6) * 2 + 1


class Kinds(NamedTuple):
    numbers: Ints  # for each output, of its kind among those offered
    spread: tuple[Ints, Ints]  # log2 of an element's thin threads along k, and across the pairs
    lasts: Floats  # the cycles from start to end of each of an output's jobs
    total: float  # the cycles of all the work, if it could be spread evenly


class _Shapes(NamedTuple):
    """One of each lot of outputs whose work has about the same shape."""

    batch: Ints
    m: Ints
    n: Ints
    pairs: Ints
    depth: Ints
    along_k: Ints  # whether the larger factor is contiguous along the sum
    steps: Ints
    outputs: Ints


class _Pitches(NamedTuple):
    """The shares of the operands in tiles whose rows lie a multiple of so many bytes apart."""

    wide: float
    line: float
    are_far: bool  # whether offsets within a tile may exceed 32 bits


class _Cost(NamedTuple):
    jobs: Floats
    cycles: Floats  # a job's share of a multiprocessor
    lasts: Floats


def assign(
    card: Card, table: GroupedContraction, among: Sequence[Block | None], steps: Ints
) -> Kinds:
    shapes, of_output = _distinct(table, steps)
    terms, pairs = _thin_spread(shapes)
    pitches = _pitches(table)
    costs = [
        _cost_of(block)(card, table.dtype, shapes, block, pitches)
        if block
        else _thin_cost(shapes, terms, pairs)
        for block in among
    ]
    totals = np.array([shapes.outputs * cost.jobs * cost.cycles for cost in costs])
    totals /= card.multiprocessors
    lasts = np.array([cost.lasts for cost in costs])
    # The card idles while the last jobs end, so little work is better done in small blocks.
    share = totals.min(axis=0) / totals.min(axis=0).sum()
    tails = lasts * share * np.minimum(1, 4 * LEAST_STEPS / shapes.steps) / 2
    numbers = _choose(totals + tails)
    chosen = numbers, np.arange(len(numbers))
    spread = terms[of_output], pairs[of_output]
    return Kinds(numbers[of_output], spread, lasts[chosen][of_output], totals[chosen].sum())


def lies_along_rows(matrices: Matrices) -> bool:
    """Whether most elements have their nearest neighbours in the next row."""
    _, extents, strides = matrices
    reach = np.where((extents > 1) & (strides != 0), np.abs(strides), np.inf)
    sizes = volumes(extents)
    return bool(2 * sizes[reach[:, 1] < reach[:, 2]].sum() > sizes.sum())


def log2_ceil(values: Any) -> Ints:
    bits: Ints = np.ceil(np.log2(np.maximum(values, 1))).astype(np.int64)
    return bits


def even_edges(sizes: Ints, most: int, fragment: int) -> Ints:
    """Of the blocks that cover these sizes. Mirrors ``even_edge`` in ``grouped_store.cuh``."""
    return -(-sizes // (-(-sizes // most) * fragment)) * fragment


def _distinct(table: GroupedContraction, steps: Ints) -> tuple[_Shapes, Ints]:
    batch, m, n = table.c.extents.T
    leading = table.first[:-1]
    a, b = (
        table.a.strides[:, 2][table.pair_a[leading]],
        table.b.strides[:, 1][table.pair_b[leading]],
    )
    along_k = np.abs(np.where(m >= n, a, b)) == 1
    columns = np.array([batch, m, n, np.diff(table.first), table.depths, along_k, steps])
    rough = columns[:-1].copy()
    rough[1:3] = np.where(rough[1:3] > 8, rough[1:3] + 7 & -8, rough[1:3])  # in whole fragments
    rough[3:5] = _PER_DOUBLING * np.log2(rough[3:5])
    rough[5] += 2 * (batch * m * n >= THIN_ELEMENTS)
    example, of_output = distinct(_MIXERS @ rough)
    return _Shapes._make([*columns[:, example], np.bincount(of_output)]), of_output


def _thin_spread(shapes: _Shapes) -> tuple[Ints, Ints]:
    depth = shapes.depth / shapes.pairs
    spare = np.maximum(THIN_BITS - log2_ceil(shapes.batch * shapes.m * shapes.n), 0)
    terms = np.where(shapes.along_k, np.minimum(log2_ceil(depth / 8), 5), 0)
    pairs = np.minimum(log2_ceil(shapes.pairs), np.maximum(spare - terms, 0))
    return np.maximum(terms, np.minimum(spare - pairs, log2_ceil(depth))), pairs


def _thin_cost(shapes: _Shapes, terms: Ints, pairs: Ints) -> _Cost:
    elements, lanes = shapes.batch * shapes.m * shapes.n, 2.0 ** (terms + pairs)
    rounds = shapes.depth / lanes / 4 + 2 * np.ceil(shapes.pairs / 2.0**pairs)
    lasts = 2500 + 600 * rounds
    cycles = np.where(elements < THIN_ELEMENTS, lasts / 16, np.inf)
    return _Cost(np.ceil(elements * lanes / (1 << THIN_BITS)), cycles, lasts)


def _pitches(table: GroupedContraction) -> _Pitches:
    wide, line, farthest = 0.0, 0.0, 0
    for _, extents, strides in (table.a, table.b):
        sample, strides = slice(None, None, -(-len(extents) // _SAMPLE)), np.abs(strides)
        pitches = np.maximum(strides[sample, 1], strides[sample, 2]) * table.dtype.itemsize
        sizes = volumes(extents[sample])
        shares, farthest = sizes / (2 * sizes.sum()), max(farthest, strides.max())
        wide, line = (
            wide + shares @ (pitches % WIDE_BYTES == 0),
            line + shares @ (pitches % LINE == 0),
        )
    return _Pitches(wide, line, farthest >= 2**31 // 64)


def _cost_of(block: Block) -> Callable[[Card, DType, _Shapes, Block, _Pitches], _Cost]:
    return _warp_cost if block.loads else _stream_cost if block.stays else _block_cost


def _warp_cost(card: Card, dtype: DType, shapes: _Shapes, block: Block, pitches: _Pitches) -> _Cost:
    down, across = np.ceil(shapes.m / block.rows), np.ceil(shapes.n / block.columns)
    rows, columns = np.ceil(shapes.m / 8) / down, np.ceil(shapes.n / 8) / across  # in eights
    rounds = shapes.depth / 4 + 0.4 * shapes.pairs  # of four terms
    loads = rounds * (rows + columns) * max(1, dtype.itemsize / 10)
    rate = terms_per_cycle(card, dtype, vendor=False)
    arithmetic = 16 * 8 * 4 * rounds * np.ceil(rows / 2) * columns / rate
    alone = 3500 + 800 * (0.5 * shapes.pairs + loads / block.loads) + 4.6 * arithmetic
    in_cache = 7 * loads + 9 * rows * columns  # L1 looks up about a line in each cycle
    cycles = np.cbrt(in_cache**3 + (alone / block.resident) ** 3 + (1.15 * arithmetic) ** 3)
    # Rows that lie whole lines apart meet in the banks of L1.
    cycles *= np.inf if pitches.are_far else 1 + 0.25 * pitches.line
    return _Cost(down * across * shapes.batch.astype(float), cycles, cycles * block.resident)


def _stream_cost(
    card: Card, dtype: DType, shapes: _Shapes, block: Block, pitches: _Pitches
) -> _Cost:
    """Its warps are dealt the fragments in turn, but its copiers go through whole stages."""
    down, across = np.ceil(shapes.m / block.rows), np.ceil(shapes.n / block.columns)
    tall, wide = 16 * block.rows // block.warp_rows, 8 * block.columns // block.warp_columns
    area = np.ceil(shapes.m / down / tall) * np.ceil(shapes.n / across / wide) * (tall * wide)
    ragged = shapes.pairs * (shapes.depth % (8 * shapes.pairs) > 0)
    arithmetic = area * (shapes.depth + 4 * ragged) / terms_per_cycle(card, dtype, vendor=False)
    storing = 330 / block.resident + 0.055 * shapes.m * shapes.n / (down * across)
    copied = (block.rows + block.columns) * (shapes.depth + ragged * block.depth / 2)
    each = dtype.itemsize * (0.028 - 0.007 * pitches.wide) / block.resident**0.43
    working = (1.13 + 0.16 * block.resident) * arithmetic + storing
    cycles = np.cbrt(working**3 + (copied * each + 2700 / block.resident) ** 3)
    return _Cost(down * across * shapes.batch.astype(float), cycles, cycles * block.resident)


def _block_cost(
    card: Card, dtype: DType, shapes: _Shapes, block: Block, pitches: _Pitches
) -> _Cost:
    area = block.rows * block.columns
    arithmetic = area * STEP / terms_per_cycle(card, dtype, vendor=False)
    fetching = (block.rows + block.columns) * STEP * dtype.itemsize / L2_BYTES_PER_CYCLE
    blocks = np.ceil(shapes.m / block.rows) * np.ceil(shapes.n / block.columns)
    # What lies beyond an edge is left out, which saves about a third of its cost.
    filled = 0.65 + 0.35 * shapes.m * shapes.n / (blocks * area)
    cycles = 100 + (shapes.steps * np.hypot(arithmetic, fetching) + 0.4 * area) * filled
    cycles *= 1 + 0.2 * (1 - pitches.wide)  # narrow copies
    return _Cost(shapes.batch * blocks, cycles, cycles * block.resident)


def _choose(cycles: Floats) -> Ints:
    """The cheapest row in each column, among the rows that save more than a launch costs."""
    kinds = np.arange(len(cycles))
    while True:
        choice: Ints = kinds[cycles[kinds].argmin(axis=0)]
        kinds = sorted_union(choice)
        if len(kinds) == 1:
            return choice
        best, second = np.sort(cycles[kinds], axis=0)[:2]
        gains = np.bincount(choice, second - best)[kinds]
        if gains.min() > max(5 * LAUNCH_CYCLES, _LEAST_GAIN * best.sum()):
            return choice
        kinds = kinds[kinds != kinds[gains.argmin()]]
