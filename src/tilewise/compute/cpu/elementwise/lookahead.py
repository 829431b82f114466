"""Blocks for large permutations, each fetched from memory while the one before it is worked on.

Hardware prefetchers follow long runs, which a permutation has in only one of its operands.
"""

from collections.abc import Sequence
from math import ceil, inf, prod
from typing import NamedTuple

import numpy as np

from tilewise.compute.cpu.elementwise.boxes import Boxes
from tilewise.compute.cpu.machine import LINE, Machine
from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.launch import Tables
from tilewise.compute.cpu.native.values import Operand, Value
from tilewise.compute.cpu.runs import FRACTION, Axis, cache_lines
from tilewise.structure.rows import Ints, box_offsets

_WAY = 64 << 10  # addresses this far apart compete for one set of the second cache
_MOST_SHAPES = 8


class Lines(NamedTuple):
    """The cache lines of a block, in each operand's own order."""

    offsets: Address  # a row for each line, with a column for each operand that is fetched
    rows: Field
    pace: Field  # rows for each element of the block before


def cut_blocks(machine: Machine, boxes: Boxes, itemsizes: Sequence[int], room: int) -> Boxes:
    """Blocks of about ``room`` elements, grown by lengthening whichever run is the shortest."""
    sizes = boxes.sizes
    if sizes.max() <= 2 * room:
        return boxes
    extents, chunks = boxes.extents.max(axis=0).tolist(), [1] * boxes.rank
    strides = (abs(boxes.strides[sizes.argmax()]) * itemsizes).T
    orders = [[axis for axis in np.argsort(row, kind="stable") if row[axis]] for row in strides]
    periods = np.where(strides == 0, _WAY, _WAY // np.gcd(strides, _WAY))[1:]

    def doubled(axis: int) -> list[int]:
        chunk = extents[axis] if extents[axis] <= 2.5 * chunks[axis] else 2 * chunks[axis]
        return [*chunks[:axis], chunk, *chunks[axis + 1 :]]

    def frontier(order: Sequence[int]) -> tuple[float, int]:
        run = 1
        for axis in order:
            run *= chunks[axis]
            if chunks[axis] < extents[axis]:
                in_set = np.ceil(doubled(axis) / periods).prod(axis=1).max(initial=0)
                crowded = in_set > machine.lines_in_set and run * itemsizes[0] >= LINE
                return (inf if crowded else run), axis
        return inf, 0

    # Runs that start inside cache lines waste both ends, so they are worth a larger block.
    ragged = bool((strides[strides > LINE] % LINE).any())
    most = max(room, min(3 * room, machine.level2 // 3 // sum(itemsizes))) if ragged else room
    while prod(chunks) < 0.7 * most:
        run, axis = min(map(frontier, orders))
        if run == inf or (prod(chunks) >= 0.7 * room and run * itemsizes[0] >= 12 * LINE):
            break
        chunks = doubled(axis)
    for axis, extent in enumerate(extents):
        chunk = ceil(extent / ceil(extent / chunks[axis]))
        chunks[axis] = chunk + -chunk % 8 if 8 < chunk < extent else chunk
    blocks, parent, _ = boxes.cut(np.broadcast_to(chunks, boxes.extents.shape))
    # In the order of an input, successive blocks fall in different sets and on the same pages.
    lead = int(np.count_nonzero(strides, axis=1)[::-1].argmax())
    return blocks.take(np.lexsort((blocks.offsets[:, -1 - lead], parent)))


def list_lines(
    tables: Tables, blocks: Boxes, itemsizes: Sequence[int], streamed_runs: Boxes | None
) -> tuple[int, tuple[int, ...]]:
    """The table of each block's ``Lines``, and the operands that they belong to.

    Of many shapes only the largest few are listed; the others take the start of the longest list.
    """
    sizes = blocks.sizes
    largest = int(sizes.argmax())

    def axes(boxes: Boxes, block: int, operand: int) -> list[Axis]:
        return [
            *map(Axis, boxes.extents[block].tolist(), boxes.strides[block, :, operand].tolist())
        ]

    def lines(block: int, operand: int) -> Ints:
        if operand or streamed_runs is None:
            return cache_lines(axes(blocks, block, operand), itemsizes[operand])
        # Of a streamed output only the ends of runs are read, since they share their lines.
        run, *outer = axes(streamed_runs, block, 0)[::-1]
        return box_offsets([Axis(2, run.extent - 1), *outer]) * itemsizes[0]

    counts = [len(lines(largest, operand)) for operand in range(len(itemsizes))]
    # An input with few lines is broadcast, and stays in cache.
    operands = [n for n, count in enumerate(counts) if not n or 8 * count > max(counts)]
    if streamed_runs is not None:
        extents, offsets, strides = streamed_runs
        bounds = (offsets[:, 0], extents[:, -1], strides[:, :-1, 0])
        if not any((bound * itemsizes[0] % LINE).any() for bound in bounds):
            operands.remove(0)
    if not operands:
        return 0, ()
    addresses, rows, left = np.zeros_like(sizes), np.zeros_like(sizes), sizes.copy()
    for shape in range(_MOST_SHAPES):
        block = int(left.argmax())
        lists = [lines(block, operand) for operand in operands]
        count = max(map(len, lists))
        alike = (blocks.extents == blocks.extents[block]).all(axis=1)
        served = alike if shape else slice(None)
        addresses[served] = tables.add_columns(a[np.arange(count) * len(a) // count] for a in lists)
        rows[served] = count * sizes[served] // sizes[block]
        left[alike] = 0
        if not left.any():
            break
    paces = (rows << FRACTION) // np.roll(sizes, 1) + 1
    return tables.add_columns(Lines(addresses, rows, paces)), tuple(operands)


class Lookahead:
    """Emits the prefetches of block ``number``, spread over ``passes`` over the current one."""

    def __init__(
        self, f: Function, lines: Value, number: Value, starts: Sequence[Value], passes: Value
    ) -> None:
        self.f, self.starts = f, starts
        if starts:
            self.offsets, self.count, pace = f.read(Lines, lines, number)
            self.pace = (pace + passes - 1) // passes
            self.line, self.due = f.variable(0), f.variable(0)

    def advance(self, elements: Operand) -> None:
        if not self.starts:
            return
        self.due.add(self.pace * elements)
        with self.f.steps(self.line, (self.due >> FRACTION).min(self.count), 1) as line:
            row = self.offsets + line * (8 * len(self.starts))
            for n, start in enumerate(self.starts):
                (start + row[n]).prefetch(2)
