"""Merges small blocks into larger matrices, wherever they lie along their axes.

Rows that meet the same inner positions and the same columns behave as one taller row, and likewise
for the other two directions. This turns each symmetry sector into a single product.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.plan.pair import Entries
from tilewise.structure.rows import Ints, distinct, is_rising, offsets_of
from tilewise.tables import Matrices

# Costs in multiply-adds. Kernels work on register tiles, so they round a matrix's sides up.
_SIDE, _DEPTH = 16, 4
_PER_PAIR, _PER_COPIED_ELEMENT, _PER_COPIED_BLOCK = 512, 32, 512
_PER_READ_ELEMENT = 8  # of a factor, anew for each pair
_LACKED = (1, 0, 2)  # by A, B and C, among rows, columns and inner positions


class Direction(NamedTuple):
    """Segments of rows, columns or inner positions, laid end to end in runs."""

    run: Ints  # of each segment
    start: Ints  # of each segment within its run
    size: Ints  # of each run, in elements
    members: Ints  # of each run, in segments

    @staticmethod
    def of(run: Ints, sizes: Ints) -> "Direction":
        order, members = run.argsort(kind="stable"), np.bincount(run)
        ends, first = offsets_of(sizes[order]), offsets_of(members)
        start = np.empty_like(run)
        start[order] = ends[:-1] - ends[first[:-1]][run[order]]
        return Direction(run, start, ends[first[1:]] - ends[first[:-1]], members)

    @staticmethod
    def unmerged(sizes: Ints) -> "Direction":
        numbers = np.arange(len(sizes))
        return Direction(numbers, 0 * numbers, sizes, 0 * numbers + 1)

    @property
    def merges(self) -> bool:
        return len(self.size) < len(self.run)


class Merged(NamedTuple):
    """One tensor as matrices, sorted by row and then column."""

    entries: Entries
    holder: Ints  # the matrix that holds each block
    rows: Direction
    columns: Direction

    @staticmethod
    def of(blocks: Entries, rows: Direction, columns: Direction) -> "Merged":
        row = rows.run[blocks.rows] if rows.merges else blocks.rows
        column = columns.run[blocks.columns] if columns.merges else blocks.columns
        keys = row * len(columns.size) + column
        if is_rising(keys):
            return Merged(Entries(row, column), np.arange(len(keys)), rows, columns)
        first, holder = distinct(keys)
        return Merged(Entries(row[first], column[first]), holder, rows, columns)

    @property
    def is_complete(self) -> bool:
        """Whether blocks fill every matrix."""
        needed = self.rows.members[self.entries.rows] * self.columns.members[self.entries.columns]
        return int(needed.sum()) == len(self.holder)


def like_segments(sizes: Ints, *neighbours: Entries) -> Direction:
    """Runs of segments with equal neighbours, told by a hash: check with ``is_complete``."""
    signature = np.zeros(len(sizes), np.uint64)
    for salt, (segments, others) in enumerate(neighbours):
        marks = _marks(salt, int(others.max()).bit_length())
        np.add.at(signature, segments, marks[others])
    first, run = distinct(signature.view(np.int64))
    if len(first) == len(sizes):
        return Direction.unmerged(sizes)
    # Number the runs by their first members, to keep the order of the data.
    return Direction.of(first.argsort().argsort()[run], sizes)


@lru_cache(maxsize=32)
def _marks(salt: int, bits: int) -> NDArray[np.uint64]:
    return np.asarray(np.random.default_rng(salt).integers(0, 2**64, 2**bits, np.uint64))


def best_merge(
    entries: Sequence[Entries],
    sizes: Sequence[Ints],
    elements: Sequence[int],
    direct: list[Matrices | None],
    allowed: bool,
) -> tuple[list[Merged], list[Matrices | None]]:
    """The tensors as matrices, merged if that pays for the copies; and those needing no copy.

    A, B and C have these blocks and numbers of elements; ``sizes`` are those of the segments.
    """

    def as_matrices(rows: Direction, columns: Direction, inner: Direction) -> list[Merged]:
        return list(map(Merged.of, entries, (rows, inner, rows), (inner, columns, columns)))

    unmerged = list(map(Direction.unmerged, sizes))
    plain = as_matrices(*unmerged)
    if not allowed:
        return plain, direct
    a, b, c = entries
    a_t, b_t, c_t = (Entries(e.columns, e.rows) for e in entries)
    neighbours = ((a, c), (b_t, c_t), (a_t, b))
    directions = [like_segments(s, *n) for s, n in zip(sizes, neighbours, strict=True)]
    if not any(direction.merges for direction in directions):
        return plain, direct
    merges = [as_matrices(*directions)]
    # The largest tensor stays where it is if only the direction that it lacks is merged.
    largest = elements.index(max(elements))
    if direct[largest] is not None and directions[lacked := _LACKED[largest]].merges:
        unmerged[lacked] = directions[lacked]
        merges.append(as_matrices(*unmerged))
    options = [(plain, direct)]
    for merged in merges:
        if all(tensor.is_complete for tensor in merged):
            moves = (tensor.rows.merges or tensor.columns.merges for tensor in merged)
            options.append((merged, [None if m else d for m, d in zip(moves, direct, strict=True)]))
    return min(options, key=lambda option: _cost(*option))


def _cost(tensors: Sequence[Merged], direct: Sequence[Matrices | None]) -> float:
    """For one element of the batch, which scales all options alike."""
    a, b, _ = tensors
    inner = len(a.columns.size)

    def rounded(sizes: Ints, unit: int) -> Ints:
        return -(-sizes // unit) * unit

    heights = np.bincount(a.entries.columns, rounded(a.rows.size, _SIDE)[a.entries.rows], inner)
    widths = np.bincount(b.entries.rows, rounded(b.columns.size, _SIDE)[b.entries.columns], inner)
    of_a, of_b = (np.bincount(each, None, inner) for each in (a.entries.columns, b.entries.rows))
    each_term = heights * widths + _PER_READ_ELEMENT * (heights * of_b + widths * of_a)
    cost = float(each_term @ rounded(a.columns.size, _DEPTH)) + _PER_PAIR * float(of_a @ of_b)
    for tensor, found in zip(tensors, direct, strict=True):
        if found is None:
            rows, columns = tensor.entries
            elements = float(tensor.rows.size[rows] @ tensor.columns.size[columns])
            cost += _PER_COPIED_ELEMENT * elements + _PER_COPIED_BLOCK * len(tensor.holder)
    return cost
