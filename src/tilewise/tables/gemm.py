"""Recognises the contractions that a BLAS can take as they lie in memory."""

from typing import Literal, NamedTuple

from tilewise.tables.contract import Contraction, Dim

_UNIT = Dim(1, 0, 0, 0)
_MAX_BLAS_INT = 2**31 - 1


class GemmOperand(NamedTuple):
    slot: int  # 0 for the table's A, 1 for its B
    trans: Literal["N", "T", "C"]
    leading: int
    batch_stride: int


class Gemm(NamedTuple):
    """The arguments of a column-major, strided-batched GEMM: ``C = α op(left) op(right)``."""

    batch: int
    m: int
    n: int
    k: int
    left: GemmOperand
    right: GemmOperand
    c_leading: int
    c_batch_stride: int


def as_gemm(table: Contraction) -> Gemm | str:
    """The GEMM that equals ``table``, or the reason why none does."""
    groups = {"batch": table.batch, "row": table.m, "column": table.n, "summed": table.k}
    for name, dims in groups.items():
        if len(dims) > 1:
            return f"the {name} indices are not contiguous with each other"
    batch, m, n, k = (dims[0] if dims else _UNIT for dims in groups.values())
    # A row-major C is the column-major product of the operands swapped and transposed.
    for rows, columns, slot in ((m, n, 0), (n, m, 1)):
        c_leading = _leading(rows.extent, rows.c, columns.extent, columns.c)
        left = _operand(table, slot, batch, rows, k)
        right = _operand(table, 1 - slot, batch, k, columns)
        if c_leading is None or left is None or right is None:
            continue
        sizes = (batch.extent, rows.extent, columns.extent, k.extent)
        if max(*sizes, c_leading, left.leading, right.leading) > _MAX_BLAS_INT:
            return "an extent or a stride exceeds 32 bits"
        if min(batch[1:]) < 0:
            return "a batch stride is negative"
        return Gemm(*sizes, left, right, c_leading, batch.c)
    return "an operand has no unit stride, or is conjugated without being transposed"


def _operand(
    table: Contraction, slot: int, batch: Dim, rows: Dim, columns: Dim
) -> GemmOperand | None:
    conjugated = (table.conj_a, table.conj_b)[slot]
    down, across = (rows.extent, rows[1 + slot]), (columns.extent, columns[1 + slot])
    if not conjugated and (leading := _leading(*down, *across)) is not None:
        return GemmOperand(slot, "N", leading, batch[1 + slot])
    if (leading := _leading(*across, *down)) is not None:
        return GemmOperand(slot, "C" if conjugated else "T", leading, batch[1 + slot])
    return None


def _leading(rows: int, row_stride: int, columns: int, column_stride: int) -> int | None:
    """The leading dimension of a column-major matrix, or None if it is not one."""
    if rows > 1 and row_stride != 1:
        return None
    if columns == 1:
        return rows
    return column_stride if column_stride >= rows else None
