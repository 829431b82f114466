"""The simplest tables, for the work that the runtime and the kernels hand on by themselves."""

import numpy as np

from tilewise.dtypes import DType
from tilewise.tables import (
    Contraction,
    Dim,
    GroupedContraction,
    Instruction,
    Map,
    Placement,
    Program,
)
from tilewise.tables.build import make_map


def place(*strides: int) -> Placement:
    """One box, at the start of its buffer."""
    return Placement(np.zeros(1, np.int64), np.array([strides], np.int64))


def copying(dtype: DType) -> Program:
    return (Instruction("input", dtype, (0,)),)


def flat_copy(dtype: DType, count: int) -> Map:
    return make_map(copying(dtype), np.array([[count]]), place(1), [place(1)])


def square_product(dtype: DType, n: int) -> Contraction:
    dims = ((), (Dim(n, n, 0, n),), (Dim(n, 0, 1, 1),), (Dim(n, 1, n, 0),))
    return Contraction(dtype, False, False, False, *dims, (0, 0, 0))


def pair_product(table: GroupedContraction, output: int, pair: int) -> Contraction:
    """The product of one pair. Each group has one index, even if its extent is 1."""
    chosen = ((table.a, table.pair_a[pair]), (table.b, table.pair_b[pair]), (table.c, output))
    a, b, c = (side.strides[row].tolist() for side, row in chosen)
    start_a, start_b, start_c = (int(side.offsets[row]) for side, row in chosen)
    batch, m, n = table.c.extents[output].tolist()
    k = int(table.a.extents[table.pair_a[pair], 2])
    return Contraction(
        *(table.dtype, table.conj_a, table.conj_b, table.accumulate),
        batch=(Dim(batch, a[0], b[0], c[0]),),
        m=(Dim(m, a[1], 0, c[1]),),
        n=(Dim(n, 0, b[2], c[2]),),
        k=(Dim(k, a[2], b[1], 0),),
        offsets=(start_a, start_b, start_c),
    )
