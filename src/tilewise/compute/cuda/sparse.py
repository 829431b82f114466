"""The kernels of ``tilewise.sparse`` on a card. Ours are portable, and take every type."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.backend import Buffer, HostBytes
from tilewise.compute.cuda.boxes import power_above, power_below
from tilewise.compute.cuda.compiler import Code, c_type
from tilewise.compute.cuda.gpu import Gpu, Grid, Launcher, upload_array
from tilewise.compute.cuda.portable import AllocatingGpu, Plain, moved_type
from tilewise.compute.sparse import Csr, Vector
from tilewise.dtypes import TUNED, DType
from tilewise.errors import BackendUnavailableError, DeviceError
from tilewise.tables.elementwise import ReduceOp

if TYPE_CHECKING:
    from tilewise.compute.cuda.context import CardContext
    from tilewise.compute.cuda.loans import Loans

_THREADS = 256
_MOST_BLOCKS = 1 << 16  # further work is done in rounds
_LINE = 32  # threads along a row of a dense matrix, at most
_TERMS_PER_THREAD = 4
# cuSPARSE takes workspace for every pair of entries that meet, and counts them in 32 bits: from
# about 2³⁰ pairs it fails, and later returns zeros. Its workspace also overflows past 2²² rows.
_MOST_PAIRS, _MOST_PAIRS_OF_A_ROW, _MOST_ROWS = 1 << 26, 1 << 28, 1 << 21
_SIGNATURES = {"gather": "PPPqq", "clear": "Pq", "scatter": "PPPq", "sparse_rows": "PPPPPqqii"}


class _CudaCard(AllocatingGpu, Gpu, Protocol):
    context: "CardContext"
    loans: "Loans"

    def download(self, buffer: Buffer) -> HostBytes: ...

    def library_calls(self) -> AbstractContextManager[None]: ...


class GpuKernels:
    def __init__(self, gpu: AllocatingGpu) -> None:
        self._gpu = gpu
        self._launcher = lru_cache(256)(self._new_launcher)

    def gather(self, source: Vector, picks: Vector, width: int) -> Buffer:
        count = picks.size * width
        out = self._gpu.allocate(count * source.dtype.itemsize)
        code = _mover("gather", source.dtype, picks.dtype)
        self._launch(code, count, out, source.buffer, picks.buffer, count, width)
        return out

    def scatter(self, source: Vector, places: Vector, size: int) -> Buffer:
        out, count = self._gpu.allocate(size * source.dtype.itemsize), places.size
        code = _mover("scatter", source.dtype, places.dtype)
        self._launch(code._replace(entry="clear"), size, out, size)
        self._launch(code, count, out, source.buffer, places.buffer, count)
        return out

    def reduce(self, values: Vector, starts: Vector, op: ReduceOp, width: int) -> Buffer:
        return self._rows(op, Csr(starts, starts, values, 0), None, width)

    def multiply(self, matrix: Csr, dense: Vector, width: int) -> Buffer:
        return self._rows("sum", matrix, dense.buffer, width)

    def multiply_sparse(self, a: Csr, b: Csr) -> Csr | None:
        return None

    def _rows(self, op: ReduceOp, matrix: Csr, dense: Buffer | None, width: int) -> Buffer:
        starts, columns, values, _ = matrix
        runs, terms = starts.size - 1, values.size // (1 if dense else width)
        across = min(power_above(width), _LINE)
        # Lines of whole sectors can run on alone; single threads need neighbours along the run.
        each = _TERMS_PER_THREAD * across
        along = min(power_below(terms / runs / each * 2), _THREADS // across)
        code = _reducer(op, values.dtype, starts.dtype, dense is not None)
        out = self._gpu.allocate(runs * width * values.dtype.itemsize)
        buffers = (out, starts.buffer, columns.buffer, values.buffer, dense or 0)
        bits = (across.bit_length() - 1, along.bit_length() - 1)
        self._launch(
            code, runs * -(-width // across) * across * along, *buffers, runs, width, *bits
        )
        return out

    def _launch(self, code: Code, threads: int, *arguments: Buffer | int) -> None:
        launch = self._launcher(code, min(-(-threads // _THREADS), _MOST_BLOCKS))
        launch(*(x.address if isinstance(x, Buffer) else x for x in arguments))

    def _new_launcher(self, code: Code, blocks: int) -> Launcher:
        return Plain(self._gpu).launcher(code, Grid(blocks, _THREADS), _SIGNATURES[code.entry])


class CudaKernels(GpuKernels):
    """Adds cuSPARSE's product of sparse matrices, which is deterministic.

    Its products with dense operands are not by default, so those stay ours.
    """

    def __init__(self, backend: _CudaCard) -> None:
        super().__init__(backend)
        self._backend = backend

    def multiply_sparse(self, a: Csr, b: Csr) -> Csr | None:
        if a.values.dtype not in TUNED or max(a.starts.dtype.itemsize, b.starts.dtype.itemsize) > 4:
            return None
        starts = self._on_host(a.starts)
        lengths = np.diff(self._on_host(b.starts))
        slices = row_slices(starts, lambda: self._on_host(a.columns), lengths)
        if slices is None:
            return None
        with self._backend.library_calls():
            try:
                from cupyx import cusparse

                right = _cupy(b)
                parts = [cusparse.spgemm(_cupy(self._cut(a, starts, s)), right) for s in slices]
            except ImportError as error:
                raise BackendUnavailableError(f"cuSPARSE cannot be loaded: {error}") from error
            except RuntimeError as error:
                raise DeviceError(f"cuSPARSE failed in a product: {error}") from error
            counts = np.zeros(len(starts), np.int64)
            for rows, part in zip(slices, parts, strict=True):
                counts[rows.start + 1 : rows.stop + 1] = np.diff(part.indptr.get())
            index = np.dtype(np.int32 if counts.sum() < 2**31 else np.int64)
            columns = self._joined([part.indices for part in parts], index)
            values = self._joined([part.data for part in parts], a.values.dtype)
        return Csr(self._on_card(counts.cumsum(dtype=index)), columns, values, b.width)

    def _cut(self, matrix: Csr, starts: NDArray[Any], rows: range) -> Csr:
        if len(rows) == len(starts) - 1:
            return matrix
        first, count = int(starts[rows.start]), int(starts[rows.stop] - starts[rows.start])
        columns, values = (  # copies, which are aligned
            Vector(self._backend.duplicate(vector.part(first, count).buffer), vector.dtype)
            for vector in (matrix.columns, matrix.values)
        )
        own_starts = self._on_card(starts[rows.start : rows.stop + 1] - starts[rows.start])
        return Csr(own_starts, columns, values, matrix.width)

    def _joined(self, parts: list[Any], dtype: DType) -> Vector:
        ends = list(accumulate((part.size for part in parts), initial=0))
        whole = Vector(self._backend.allocate(ends[-1] * dtype.itemsize), dtype)
        for part, start in zip(parts, ends, strict=False):
            if part.size:
                whole.part(start, part.size).buffer.memory.view(dtype)[...] = part
        return whole

    def _on_host(self, vector: Vector) -> NDArray[Any]:
        return self._backend.download(vector.buffer).view(vector.dtype)

    def _on_card(self, values: NDArray[Any]) -> Vector:
        return Vector(upload_array(self._backend, values), values.dtype)

    def _launch(self, code: Code, threads: int, *arguments: Buffer | int) -> None:
        with self._backend.loans.ordered([x for x in arguments if isinstance(x, Buffer)]):
            self._backend.context.run(super()._launch, code, threads, *arguments)


def row_slices(
    starts: NDArray[Any], columns: Callable[[], NDArray[Any]], lengths: NDArray[Any]
) -> list[range] | None:
    """Runs of a matrix's rows that cuSPARSE can multiply by one whose rows have ``lengths``.

    Rows that meet no entry may be left out. None if one row alone is too much.
    """
    rows = len(starts) - 1
    # Most products are far inside the limits, which this shows without reading the columns.
    if rows <= _MOST_ROWS and int(starts[-1]) * int(lengths.max()) <= _MOST_PAIRS:
        return [range(rows)]
    pairs_before = np.append(0, lengths[columns()].cumsum(dtype=np.int64))[starts]
    if np.diff(pairs_before).max() > _MOST_PAIRS_OF_A_ROW:
        return None
    slices, first = [], 0
    while first < rows:
        fitting = int(pairs_before.searchsorted(pairs_before[first] + _MOST_PAIRS, "right")) - 1
        end = min(max(fitting, first + 1), first + _MOST_ROWS)
        if pairs_before[end] > pairs_before[first]:
            slices.append(range(first, end))
        first = end
    return slices


@lru_cache(256)
def _reducer(op: ReduceOp, dtype: DType, index: DType, is_product: bool) -> Code:
    return Code.of(
        "sparse_rows.cu",
        "sparse_rows",
        RESULT=c_type(dtype),
        INDEX=c_type(index),
        THREADS=_THREADS,
        COMBINE=op.upper(),
        PRODUCT=is_product,
    )


@lru_cache(256)
def _mover(entry: str, dtype: DType, index: DType) -> Code:
    element = moved_type(dtype)
    return Code.of("sparse_moves.cu", entry, ELEMENT=element, INDEX=c_type(index), THREADS=_THREADS)


def _cupy(matrix: Csr) -> Any:
    from cupyx.scipy.sparse import csr_matrix

    parts = (matrix.values, matrix.columns, matrix.starts)
    shape = (matrix.starts.size - 1, matrix.width)
    result = csr_matrix(tuple(part.buffer.memory.view(part.dtype) for part in parts), shape)
    result.has_canonical_format = True
    return result
