"""What the sparse kernels take and give."""

from typing import NamedTuple

import numpy as np

from tilewise.compute.backend import Buffer
from tilewise.dtypes import DType

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


def index_type(bound: int) -> DType:
    """For numbers from 0 to ``bound``."""
    return _INT32 if bound < 2**31 else _INT64


class Vector(NamedTuple):
    """Contiguous elements that fill a buffer, as ``SparseKernels`` get them.

    Args:
        buffer: The memory.
        dtype: The type of the elements. Indices are int32 or int64.

    Examples:
        >>> tw.compute.Vector(tw.compute.HostMemory().allocate(16), np.dtype("int32")).size
        4
    """

    buffer: Buffer
    dtype: DType

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.buffer.nbytes // self.dtype.itemsize

    def part(self, start: int, size: int) -> "Vector":
        item = self.dtype.itemsize
        return Vector(self.buffer.part(start * item, size * item), self.dtype)


class Csr(NamedTuple):
    """A matrix in compressed sparse row form, as ``SparseKernels`` get and return it.

    Args:
        starts: Row ``r`` has the entries from ``starts[r]`` up to ``starts[r + 1]``.
        columns: The column of each entry, in the type of ``starts``.
        values: The value of each entry.
        width: The number of columns.

    Examples:
        >>> def vector(x):
        ...     return tw.compute.Vector(tw.compute.HostMemory().upload(x.view(np.uint8)), x.dtype)
        >>> unit = tw.compute.Csr(vector(np.arange(3)), vector(np.arange(2)), vector(np.ones(2)), 2)
    """

    starts: Vector
    columns: Vector
    values: Vector
    width: int
