"""What the sparse kernels take and give."""

from typing import NamedTuple

from tilewise.compute.backend import Buffer
from tilewise.dtypes import DType


class Vector(NamedTuple):
    """Contiguous elements that fill a buffer. Indices are int32 or int64."""

    buffer: Buffer
    dtype: DType

    @property
    def size(self) -> int:
        return self.buffer.nbytes // self.dtype.itemsize

    def part(self, start: int, size: int) -> "Vector":
        item = self.dtype.itemsize
        return Vector(self.buffer.part(start * item, size * item), self.dtype)


class Csr(NamedTuple):
    """Row ``r`` has the entries ``starts[r]`` to ``starts[r + 1]``; both indices have one type."""

    starts: Vector
    columns: Vector
    values: Vector
    width: int  # the number of columns
