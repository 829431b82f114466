"""The sparse kernels of host memory, through SciPy and NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from tilewise.compute.backend import Buffer
from tilewise.compute.host import address_of
from tilewise.compute.sparse.vectors import Csr, Vector
from tilewise.tables.elementwise import ReduceOp

REDUCERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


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
        return _buffer(_scipy(matrix) @ _array(dense).reshape(-1, width))

    def multiply_sparse(self, a: Csr, b: Csr) -> Csr:
        c = _scipy(a) @ _scipy(b)
        c.sort_indices()
        starts, columns, values = (
            Vector(_buffer(part), part.dtype) for part in (c.indptr, c.indices, c.data)
        )
        return Csr(starts, columns, values, b.width)


def _array(vector: Vector) -> NDArray[Any]:
    array: NDArray[Any] = vector.buffer.memory.view(vector.dtype)
    return array


def _buffer(array: NDArray[Any]) -> Buffer:
    memory = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return Buffer(memory, address_of(memory), memory.nbytes)


def _scipy(matrix: Csr) -> Any:
    parts = tuple(map(_array, (matrix.values, matrix.columns, matrix.starts)))
    return csr_array(parts, (matrix.starts.size - 1, matrix.width))
