"""Orders of a contraction's outputs in which tiles are reused while they are in L2."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.structure.rows import Ints, distinct, volumes
from tilewise.tables import GroupedContraction

_ROUNDS = 2
_LEAST_USES = 8  # of a tile of B; with fewer, finding the order takes longer than it saves
_FADING = 0.93  # of a tile's chance of being in the cache, with each line that passes
_RECENT = 0.2  # the weight of that chance, beside a tile's being read in the same panel
_MOST_COMPARED = 2**28  # multiply-adds spent on the order of the rows, or of the columns


class _Lines(NamedTuple):
    """The row, or the column, of each output and of each tile of one operand."""

    of_output: Ints
    of_tile: Ints


def in_bands(number: Ints, down: Ints | int, across: Ints | int, band: int) -> tuple[Ints, Ints]:
    """The row and the column, if numbers go down a band of columns and then down the next."""
    left = number // (band * down) * band
    row, column = np.divmod(number - left * down, np.minimum(across - left, band))
    return row, left + column


def turns(table: GroupedContraction, panel_bytes: int) -> Ints:
    """For each output, a number by which to sort it.

    Outputs come row by row, so every row would stream B from memory anew. They go instead by panels
    of columns with about this much of B, and lines that share inner positions are put side by side.
    Every other panel goes upwards, so that it starts with the rows of A that were read last.
    """
    sizes = volumes(table.b.extents) * table.dtype.itemsize
    # Each panel streams A anew, which pays only if A's tiles are used more often than that.
    pays = 1 < sizes.sum() / panel_bytes < len(table.pair_a) / len(table.a.offsets)
    if not pays or len(table.pair_b) < _LEAST_USES * len(sizes):
        return np.zeros(len(table.first) - 1, np.int64)
    # Tiles of A at one inner position meet the same tiles of B, and so the same first one.
    firsts = np.full(len(table.a.offsets), len(sizes), np.int32)
    np.minimum.at(firsts, table.pair_a, table.pair_b)
    inner_a, inner_b = distinct(firsts.astype(np.int64))[1], np.empty_like(sizes)
    inner_b[table.pair_b] = inner_a[table.pair_a]
    rows, columns = _lines(table, table.pair_a), _lines(table, table.pair_b)
    shares = np.bincount(columns.of_tile, sizes) / panel_bytes
    row, _ = _chained(rows.of_tile, inner_a, np.zeros(int(rows.of_tile.max()) + 1))
    column, panel = _chained(columns.of_tile, inner_b, shares)
    down, across, panel = row[rows.of_output], column[columns.of_output], panel[columns.of_output]
    down = np.where(panel % 2, len(row) - 1 - down, down)
    order: Ints = (panel * len(row) + down) * len(column) + across
    return order


def _lines(table: GroupedContraction, pairs: NDArray[np.int32]) -> _Lines:
    """The table names no lines, but outputs that share a tile lie in one: each takes the number of
    the first output that a few such links lead to."""
    outputs = len(table.first) - 1
    counts, of_output = np.diff(table.first), np.arange(outputs, dtype=np.int32)
    of_tile = np.full(int(pairs.max()) + 1, outputs, np.int32)
    for _ in range(_ROUNDS):
        np.minimum.at(of_tile, pairs, np.repeat(of_output, counts))
        of_output = np.minimum.reduceat(of_tile[pairs], table.first[:-1])
    number = np.cumsum(np.bincount(of_tile) > 0) - 1
    return _Lines(number[of_output], number[of_tile])


def _chained(lines: Ints, inner: Ints, shares: NDArray[np.float64]) -> tuple[Ints, Ints]:
    """The place and the panel of each line, given the share of a panel that it fills.

    The next line is always the one that has most in common with its panel and the lines before it.
    """
    count, depth = len(shares), int(inner.max()) + 1
    if count * count * max(depth, 64) > _MOST_COMPARED:
        return np.arange(count), shares.cumsum().astype(np.int64)
    stored = np.zeros((count, depth), np.float32)
    stored[lines, inner] = 1
    weights = stored / stored.sum(axis=1, keepdims=True)
    cached, in_panel = np.zeros((2, depth), np.float32)
    taken, filled = np.zeros(count, np.float32), 0.0
    places, panels = np.empty((2, count), np.int64)
    for place in range(count):
        line = np.argmax(weights @ (_RECENT * cached + in_panel) - taken)
        places[line], panels[line], taken[line] = place, filled, np.inf
        cached = np.maximum(cached * _FADING, stored[line])
        filled += shares[line]
        is_open = shares[line] > 0 and int(filled) == panels[line]
        in_panel = np.maximum(in_panel, stored[line]) * is_open
    return places, panels
