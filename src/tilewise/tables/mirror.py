"""Products with their two factors in each other's roles."""

import numpy as np

from tilewise.tables.contract import Contraction, Dim, GroupedContraction, Matrices


def swapped(table: Contraction) -> Contraction:
    """The same contraction with A and B exchanged."""
    batch, m, n, k = (
        tuple(Dim(dim.extent, dim.b, dim.a, dim.c) for dim in dims)
        for dims in (table.batch, table.n, table.m, table.k)
    )
    a, b, c = table.offsets
    flags = table.conj_b, table.conj_a, table.accumulate
    return Contraction(table.dtype, *flags, batch, m, n, k, (b, a, c), table.rounds)


def transposed(matrices: Matrices) -> Matrices:
    order = np.array([0, 2, 1])
    return Matrices(
        matrices.offsets, matrices.extents.take(order, 1), matrices.strides.take(order, 1)
    )


def swapped_pairs(table: GroupedContraction) -> GroupedContraction:
    """The same products with A and B exchanged."""
    flags = (table.dtype, table.conj_b, table.conj_a, table.accumulate)
    a, b, c = map(transposed, (table.b, table.a, table.c))
    return GroupedContraction(
        *flags, a, b, c, table.first, table.pair_b, table.pair_a, table.gathered
    )
