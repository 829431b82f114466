"""Products so small or narrow that packing would cost more than they do, read where they lie.

They go to the grouped kernel, as one pair for each value of the outer batch indices.
"""

import numpy as np

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cpu.contract.forms import UNIT, A, B, C
from tilewise.compute.cpu.contract.grouped import prepare_pairs
from tilewise.compute.cpu.machine import Machine
from tilewise.compute.cpu.runs import Axis, offsets_of
from tilewise.tables import Contraction, Dim, GroupedContraction, Matrices

_SMALL = 32  # the most rows, columns and terms in one product of a batch
_NARROW = 8  # the most terms, and rows or columns, of a single long product
_MANY = 256


def prepare_direct(machine: Machine, table: Contraction, settings: Settings) -> Launch | str:
    batch, m, n, k = table.sizes
    if min(m, n) == 1 or k == 1:
        return "it is not a product of matrices"
    small = max(m, n, k) <= _SMALL and batch >= _MANY and table.batch[-1].extent >= _NARROW
    narrow = max(min(m, n), k) <= _NARROW and max(m, n) >= _MANY
    if not (small or narrow):
        return "it is neither a long batch of small products nor a long and narrow one"
    if max(map(len, (table.m, table.n, table.k))) > 1:
        return "its row, column or summed indices are not contiguous with each other"
    (rows,), (columns,) = table.m, table.n
    if not any(
        dim.c == 1 and (dim[tensor] == 1 or (narrow and dim.extent <= _NARROW))
        for dim, tensor in ((rows, A), (columns, B))
    ):
        return "neither operand is contiguous along the same index as the output"

    return prepare_pairs(machine, _as_pairs(table), settings)


def _as_pairs(table: Contraction) -> GroupedContraction:
    batch, m, n, k = ((UNIT, *dims)[-1] for dims in (table.batch, table.m, table.n, table.k))

    def matrices(tensor: int, rows: Dim, columns: Dim) -> Matrices:
        outer = [Axis(dim.extent, dim[tensor]) for dim in table.batch[-2::-1]]
        offsets = table.offsets[tensor - 1] + offsets_of(outer)
        dims = np.tile([batch, rows, columns], (len(offsets), 1, 1))
        return Matrices(offsets, dims[..., 0], dims[..., tensor])

    a, b, c = matrices(A, m, k), matrices(B, k, n), matrices(C, m, n)
    first = np.arange(len(c.offsets) + 1)
    pairs = first[:-1].astype(np.int32)
    flags = (table.dtype, table.conj_a, table.conj_b, table.accumulate)
    return GroupedContraction(*flags, a, b, c, first, pairs, pairs)
