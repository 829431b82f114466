"""The sparse kernels of host memory: compiled ones, on the CPU's thread pool."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.backend import Buffer
from tilewise.compute.cpu.direct import launcher
from tilewise.compute.cpu.machine import LINE
from tilewise.compute.cpu.native.launch import useful_threads
from tilewise.compute.cpu.sparse import keys, rows
from tilewise.compute.cpu.sparse.moves import move
from tilewise.compute.host import address_of
from tilewise.compute.scope import current
from tilewise.compute.sparse.vectors import Csr, Vector, index_type
from tilewise.dtypes import COMPLEX128, FLOAT64, DType
from tilewise.structure.rows import Ints
from tilewise.tables.elementwise import ReduceOp

REDUCERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}
# An entry takes about a nanosecond, and a pair of entries in a sparse product this many.
_PAIR_NANOSECONDS = 4
# A processor learns the lengths of this many rows. Among more, it matters whether they vary.
_PREDICTABLE_ROWS, _SAMPLE = 1 << 13, 128
_PANEL_BYTES = 256
# So many threads gain more on a matrix's transpose than moving its values there costs.
_WORTH_TRANSPOSING = 4


class HostKernels:
    def __init__(self, allocate: Callable[[int], Buffer]) -> None:
        self._allocate = allocate

    def gather(self, source: Vector, picks: Vector, width: int) -> Buffer:
        row = width * source.dtype.itemsize
        return _moved(source, picks, self._allocate(picks.size * row), row, scatters=False)

    def scatter(self, source: Vector, places: Vector, size: int) -> Buffer:
        out = self._zeros(size * source.dtype.itemsize)
        return _moved(source, places, out, source.dtype.itemsize, scatters=True)

    def reduce(self, values: Vector, starts: Vector, op: ReduceOp, width: int) -> Buffer:
        if op == "sum" and width == 1:
            return self._sums(Csr(starts, starts, values, 0), of_columns=False)
        out = self._blank((starts.size - 1) * width, values.dtype)
        given, found = (_array(x).reshape(-1, width) for x in (values, out))
        with np.errstate(all="ignore"):
            REDUCERS[op].reduceat(given, _array(starts)[:-1], 0, values.dtype, found)
        return out.buffer

    def multiply(self, matrix: Csr, dense: Vector, width: int) -> Buffer:
        return self.multiplier(matrix, width, current().threads)(dense.buffer)

    def multiplier(self, matrix: Csr, width: int, threads: int) -> Callable[[Buffer], Buffer]:
        """``multiply`` for any dense factor, with all else worked out once."""
        dtype, allocate = matrix.values.dtype, self._allocate
        panels = -(-width * dtype.itemsize // _PANEL_BYTES)
        threads = useful_threads(threads, matrix.columns.size * (1 + width // 4))
        shape = -(-width // panels), panels == 1
        run = launcher(threads, rows.times_dense, *_kind(matrix), *shape)
        own, nbytes = _matrix(matrix), (matrix.starts.size - 1) * width * dtype.itemsize

        # It refers to the matrix, which must live as long as these addresses are used.
        def multiply(dense: Buffer, _owner: Csr = matrix) -> Buffer:
            out = allocate(nbytes)
            run(*own, address_of(dense.memory), address_of(out.memory), width)
            return out

        return multiply

    def takes_transposed(self, entries: int) -> bool:
        """Whether ``multiply_transposed`` beats making the transpose. Their bits are the same."""
        return useful_threads(current().threads, entries) < _WORTH_TRANSPOSING

    def multiply_transposed(self, matrix: Csr, dense: Buffer | None) -> Buffer:
        """``dense @ matrix`` for a vector; with none, the sums of the columns."""
        if dense is None:
            return self._sums(matrix, of_columns=True)
        out = self._zeros(matrix.width * matrix.values.dtype.itemsize)
        run = launcher(1, rows.vector_times, *_kind(matrix))
        run(*_matrix(matrix), address_of(dense.memory), address_of(out.memory), 1)
        return out

    def multiply_sparse(self, a: Csr, b: Csr) -> Csr:
        dtype, width, height = a.values.dtype, b.width, a.starts.size - 1
        pairs = a.columns.size * b.columns.size // (b.starts.size - 1)
        # Each thread has scratch for a whole row, which must not outweigh its work.
        threads = useful_threads(
            min(current().threads, 1 + pairs // width), pairs * _PAIR_NANOSECONDS
        )
        factors, indices = (*_matrix(a), *_matrix(b)), (a.starts.dtype, b.starts.dtype)

        def run(result: tuple[int, ...], scratch: int, *kernel: Any) -> None:
            scratch += -scratch % LINE + LINE
            zeros = self._zeros(threads * scratch)
            launcher(threads, *kernel)(*factors, *result, width, address_of(zeros.memory), scratch)

        ends = np.zeros(height + 1, np.int64)
        scratch = width * (mark := index_type(height)).itemsize
        run((address_of(ends), 0, 0), scratch, rows.count_product, mark, *indices, ends.dtype)
        count = int(np.add.accumulate(ends, out=ends)[-1])
        index = index_type(max(count, width))
        sizes = (height + 1, index), (count, index), (count, dtype)
        parts = [self._blank(*size) for size in sizes]
        _array(parts[0])[:] = ends
        depth = max(-(-(width - 1).bit_length() // rows.WORD_SHIFT), 1)
        bitmaps = sum(8 * ((width >> rows.WORD_SHIFT * level) + 1) for level in range(1, depth))
        scratch = bitmaps + width * dtype.itemsize
        run(tuple(map(_address, parts)), scratch, rows.fill_product, dtype, depth, *indices, index)
        return Csr(parts[0], parts[1], parts[2], width)

    def merged(self, one: Ints, other: Ints) -> tuple[Ints, NDArray[Any], NDArray[Any]]:
        """The union of two sets of rising keys, and the place in it of each key of both."""
        one, other = np.ascontiguousarray(one, np.int64), np.ascontiguousarray(other, np.int64)
        index = index_type(most := len(one) + len(other))
        union = _array(self._blank(most, one.dtype))
        first, second = (_array(self._blank(len(x), index)) for x in (one, other))
        run = launcher(1, keys.merge, index)
        run(*_keys(one, first), *_keys(other, second), *_keys(union, union))
        count = max([int(places[-1]) + 1 for places in (first, second) if len(places)], default=0)
        return union[:count] if 4 * count > 3 * most else union[:count].copy(), first, second

    def transposed(self, given: Ints, height: int, width: int) -> tuple[Ints, NDArray[Any]]:
        """The keys of a matrix's transpose, and where each of them came from."""
        given, index = np.ascontiguousarray(given, np.int64), index_type(len(given))
        turned, picks = (_array(self._blank(len(given), x)) for x in (given.dtype, index))
        starts, run = np.zeros(width + 1, index), launcher(1, keys.transpose, index)
        run(*_keys(given, given), *_keys(turned, picks), height, width, address_of(starts))
        return turned, picks

    def _blank(self, count: int, dtype: DType) -> Vector:
        """From the back end's pool, since fresh pages would cost more than a pass over them."""
        return Vector(self._allocate(count * dtype.itemsize), dtype)

    def _sums(self, matrix: Csr, of_columns: bool) -> Buffer:
        """Terms are added one by one, so single precision would lose digits in a long sum."""
        dtype = matrix.values.dtype
        wide = {"f": FLOAT64, "c": COMPLEX128}.get(dtype.kind, dtype)
        count = matrix.width if of_columns else matrix.starts.size - 1
        out = Vector((self._zeros if of_columns else self._allocate)(count * wide.itemsize), wide)
        threads = 1 if of_columns else useful_threads(current().threads, matrix.values.size)
        run = launcher(threads, rows.sums, *_kind(matrix), wide, of_columns)
        run(*_matrix(matrix), 0, _address(out), 1)
        if wide == dtype:
            return out.buffer
        rounded = self._blank(count, dtype)
        with np.errstate(all="ignore"):
            _array(rounded)[:] = _array(out)
        return rounded.buffer

    def _zeros(self, nbytes: int) -> Buffer:
        buffer = self._allocate(nbytes)
        buffer.memory.fill(0)
        return buffer


def _moved(source: Vector, places: Vector, out: Buffer, row: int, scatters: bool) -> Buffer:
    piece, count = min(row & -row, LINE), places.size
    threads = useful_threads(current().threads, count * (1 + row // 32))
    run = launcher(threads, move, piece, piece == row, places.dtype, scatters)
    run(_address(source), address_of(out.memory), _address(places), count, row // piece)
    return out


def _kind(matrix: Csr) -> tuple[DType, DType, bool]:
    """The types of values and of indices, and whether a sample of the rows is uneven."""
    count, is_uneven = matrix.starts.size, False
    if count > _PREDICTABLE_ROWS:
        starts = _array(matrix.starts)[count // 2 :][:_SAMPLE]
        changes = np.count_nonzero(starts[2:] + starts[:-2] - 2 * starts[1:-1])
        is_uneven = bool(changes > _SAMPLE // 2)
    return matrix.values.dtype, matrix.starts.dtype, is_uneven


def _matrix(matrix: Csr) -> tuple[int, ...]:
    """The fields of ``rows.Matrix``."""
    return (*map(_address, matrix[:3]), matrix.starts.size - 1)


def _keys(numbers: Ints, places: NDArray[Any]) -> tuple[int, int, int]:
    return address_of(numbers), len(numbers), address_of(places)


def _address(vector: Vector) -> int:
    """A buffer's own ``address`` need not be a pointer."""
    return address_of(vector.buffer.memory)


def _array(vector: Vector) -> NDArray[Any]:
    array: NDArray[Any] = vector.buffer.memory.view(vector.dtype)
    return array
