"""The simplest tables, for the work that the runtime gives a back end by itself."""

import numpy as np

from tilewise.dtypes import DType
from tilewise.tables import Contraction, Dim, Instruction, Map, Placement, Program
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
