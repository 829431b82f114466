"""The sparse kernels of host memory, through SciPy and NumPy."""

from collections.abc import Callable
from contextlib import nullcontext
from copy import copy
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack

from tilewise.compute.backend import Buffer
from tilewise.compute.host import address_of
from tilewise.compute.scope import current
from tilewise.compute.side_by_side import side_by_side
from tilewise.compute.sparse.vectors import Csr, Vector
from tilewise.tables.elementwise import ReduceOp

REDUCERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}
# Multiplications that are worth a thread, and how many of them a pair of entries takes as long as.
_LEAST_WORK, _PAIR_COST = 1 << 17, 16


class ScipyKernels:
    def gather(self, source: Vector, picks: Vector, width: int) -> Buffer:
        return _buffer(_array(source).reshape(-1, width).take(_array(picks), axis=0))

    def scatter(self, source: Vector, places: Vector, size: int) -> Buffer:
        out = np.zeros(size, source.dtype)
        out[_array(places)] = _array(source)
        return _buffer(out)

    def reduce(self, values: Vector, starts: Vector, op: ReduceOp, width: int) -> Buffer:
        rows = _array(values).reshape(-1, width)
        with np.errstate(all="ignore"):
            return _buffer(REDUCERS[op].reduceat(rows, _array(starts)[:-1], dtype=values.dtype))

    def multiply(self, matrix: Csr, dense: Vector, width: int) -> Buffer:
        factor = _array(dense) if width == 1 else _array(dense).reshape(-1, width)
        parts = _by_rows(matrix, width, lambda rows: rows @ factor)
        return _buffer(parts[0] if len(parts) == 1 else np.concatenate(parts))

    def multiply_sparse(self, a: Csr, b: Csr) -> Csr:
        def product(rows: Any) -> Any:
            c = rows @ factor
            c.sort_indices()
            return c

        factor = _scipy(b, 0, b.starts.size - 1)
        parts = _by_rows(a, _PAIR_COST * b.columns.size // (b.starts.size - 1), product)
        c = parts[0] if len(parts) == 1 else vstack(parts, "csr")
        starts, columns, values = (
            Vector(_buffer(part), part.dtype) for part in (c.indptr, c.indices, c.data)
        )
        return Csr(starts, columns, values, b.width)


def _by_rows(matrix: Csr, cost: int, product: Callable[[Any], Any]) -> list[Any]:
    """On threads, for runs of rows with equal numbers of entries. No row's sum is split."""
    rows, entries = matrix.starts.size - 1, matrix.columns.size
    if (threads := min(current().threads, entries * cost // _LEAST_WORK)) < 2:
        return [product(_scipy(matrix, 0, rows))]
    starts = _array(matrix.starts)
    shares = (np.arange(1, threads) * entries // threads).astype(starts.dtype)
    spans = pairwise([0, *starts.searchsorted(shares).tolist(), rows])
    jobs = [lambda span=span: product(_scipy(matrix, *span)) for span in spans]
    return side_by_side(jobs, threads, nullcontext)


def _array(vector: Vector) -> NDArray[Any]:
    array: NDArray[Any] = vector.buffer.memory.view(vector.dtype)
    return array


def _buffer(array: NDArray[Any]) -> Buffer:
    memory = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return Buffer(memory, address_of(memory), memory.nbytes)


def _scipy(matrix: Csr, first: int, last: int) -> Any:
    """Some of the rows. SciPy's constructor would check them, and copy those that are few."""
    values, columns, starts = map(_array, (matrix.values, matrix.columns, matrix.starts))
    rows, span = copy(_empty(last - first, matrix.width)), slice(starts[first], starts[last])
    rows.data, rows.indices = values[span], columns[span]
    rows.indptr = starts[first : last + 1] - span.start if span.start else starts[first : last + 1]
    return rows


@lru_cache(maxsize=64)
def _empty(height: int, width: int) -> Any:
    matrix = csr_array((height, width))
    matrix.indptr = None
    return matrix
