"""Merges small blocks into larger matrices, wherever they lie along their axes.

Rows that meet the same inner positions and the same columns behave as one taller row, and likewise
for the other two directions. This turns each symmetry sector into a single product.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.plan.pair import Entries
from tilewise.structure.rows import Ints, distinct, is_rising, offsets_of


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
    return np.random.default_rng(salt).integers(0, 2**64, 2**bits, np.uint64)
