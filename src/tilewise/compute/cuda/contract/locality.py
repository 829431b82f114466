"""An order of a grouped contraction's outputs in which B's tiles are reused while in L2."""

import numpy as np

from tilewise.tables import GroupedContraction
from tilewise.tables.elementwise import Ints

_ROUNDS = 2


def panels(table: GroupedContraction, panel_bytes: int) -> Ints:
    """For each output, the number of its panel of columns, each with about this much of B.

    Outputs come row by row, so every row would stream B from memory anew. The table does not name
    columns, but outputs that share a tile of B lie in one: each takes the number of the first
    output that a few such links lead to.
    """
    sizes = table.b.extents.prod(axis=1) * table.dtype.itemsize
    outputs = len(table.first) - 1
    # Each panel streams A anew, which pays only if A's tiles are used more often than that.
    if not 1 < sizes.sum() / panel_bytes < len(table.pair_a) / len(table.a.offsets):
        return np.zeros(outputs, np.int64)
    counts, columns = np.diff(table.first), np.arange(outputs, dtype=np.int32)
    of_tile = np.full(len(sizes), outputs, np.int32)
    for _ in range(_ROUNDS):
        np.minimum.at(of_tile, table.pair_b, np.repeat(columns, counts))
        columns = np.minimum.reduceat(of_tile[table.pair_b], table.first[:-1])
    before = np.cumsum(np.bincount(of_tile, sizes, outputs))
    numbers: Ints = (before // panel_bytes).astype(np.int64)[columns]
    return numbers
