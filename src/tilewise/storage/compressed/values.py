"""Dense tensors as a back end's sparse kernels take and give them."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.backend import Backend, Buffer, fault
from tilewise.compute.sparse import Csr, SparseKernels, Vector, host_kernels, sparse_kernels
from tilewise.dtypes import DType
from tilewise.errors import Error
from tilewise.notation.form import Form
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.options import current
from tilewise.runtime.tensor import Tensor
from tilewise.runtime.wording import caller
from tilewise.storage.compressed import room
from tilewise.storage.compressed.indices import Indices, Runs
from tilewise.storage.compressed.spaces import in_execution_space
from tilewise.structure.layout import Layout, default_layout, dense_layout
from tilewise.tables.elementwise import ReduceOp
from tilewise.tensors import convert

_PAIR = Form("einsum", (convert.identity(1),) * 2)


class _Work(NamedTuple):
    """A kernel's call, as a profile shows it."""

    name: str
    flops: int
    traffic: int

    @staticmethod
    def of(name: str, flops: int, *read: Vector) -> "_Work":
        return _Work(name, flops, sum([vector.buffer.nbytes for vector in read]))


def shaped(backend: Backend, buffer: Buffer, shape: Sequence[int], dtype: DType) -> Tensor:
    return Tensor(backend, buffer, default_layout(tuple(shape)), dtype)


def zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    room.require(prod(shape) * like.dtype.itemsize, "zeros")
    nothing = convert.emptied(shaped(like.backend, like.buffer, shape, like.dtype))
    return room.counted(convert.converted(nothing, sparse=False))


def typed(tensor: Tensor, dtype: DType) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    room.require(tensor.layout.elements * dtype.itemsize, f"conversion to {dtype}")
    return room.counted(convert.converted(tensor, dtype))


def multiplied(x: Tensor, y: Tensor) -> Tensor:
    room.require(x.layout.elements * x.dtype.itemsize, "products of entries")
    return room.counted(evaluate(_PAIR, _PAIR.parts[0].names, [x, y])[0])


def blank(backend: Backend, shape: Sequence[int], dtype: DType, step: str) -> Tensor:
    """An uninitialised packed tensor, whole on each rank."""
    room.require(nbytes := prod(shape) * dtype.itemsize, step)
    return room.counted(shaped(backend, backend.allocate(nbytes), shape, dtype))


def concatenated(*vectors: Tensor) -> Tensor:
    """Of vectors of one type."""
    ends = list(accumulate((vector.layout.elements for vector in vectors), initial=0))
    joined = blank(vectors[0].backend, ends[-1:], vectors[0].dtype, "joining entries")
    for vector, span in zip(vectors, pairwise(ends), strict=True):
        convert.write(window_on(joined, slice(*span)), vector)
    return joined


def window_on(vector: Tensor, window: slice) -> Tensor:
    if (length := window.stop - window.start) == vector.layout.elements:
        return vector
    return vector.viewed(default_layout((length,)), window.start, length)


def whole(tensor: Tensor) -> Tensor:
    """The tensor, or if it is spread a copy on every rank, as a sparse array's values must be."""
    if tensor.spread is None:
        return tensor
    room.require(tensor.layout.elements * tensor.dtype.itemsize, "a copy on every rank")
    return room.counted(convert.redistributed(tensor, None))


def is_packed(layout: Layout) -> bool:
    return layout is dense_layout(layout.tiling)


def as_vector(packed: Tensor) -> Vector:
    """All the stored elements of a tensor that has them end to end."""
    buffer, nbytes = packed.buffer, packed.layout.elements * packed.dtype.itemsize
    return Vector(buffer if buffer.nbytes == nbytes else buffer.part(0, nbytes), packed.dtype)


def as_csr(rows: Runs, columns: Indices, values: Tensor, width: int) -> Csr:
    return Csr(rows.on(values.backend), columns.on(values.backend), as_vector(values), width)


def gathered(
    source: Tensor, picks: Indices | None, row: Sequence[int] = (), window: slice = slice(None)
) -> Tensor:
    """The picked rows of a packed tensor, each of shape ``row``; None picks all."""
    return source if picks is None else _gathered(source, picks, row, window)


@in_execution_space(only_moves=True)
def _gathered(source: Tensor, picks: Indices, row: Sequence[int], window: slice) -> Tensor:
    start, stop, _ = window.indices(len(picks))
    shape = (stop - start, *row)
    if not prod(shape):
        return zeros(source, shape)
    chosen = picks.on(source.backend)
    chosen = chosen if shape[0] == len(picks) else chosen.part(start, shape[0])
    work = _Work("sparse gather", 0, chosen.buffer.nbytes + prod(shape) * source.dtype.itemsize)
    return _made(source, shape, work, lambda use: use.gather(as_vector(source), chosen, prod(row)))


def scattered(source: Tensor, places: Indices | None, size: int) -> Tensor:
    """A vector of zeros, but for ``source`` at its places; None is all of them."""
    return source if places is None else _scattered(source, places, size)


@in_execution_space(only_moves=True)
def _scattered(source: Tensor, places: Indices, size: int) -> Tensor:
    if not len(places):
        return zeros(source, (size,))
    vectors = as_vector(source), places.on(source.backend)
    work = _Work.of("sparse scatter", 0, *vectors)
    return _made(source, (size,), work, lambda use: use.scatter(*vectors, size))


@in_execution_space()
def reduced(values: Tensor, runs: Runs, op: ReduceOp, width: int = 1) -> Tensor:
    """Each run of rows as one, in a flat vector."""
    if len(runs) == 1:
        return zeros(values, (0,))
    if not values.backend.on_host and runs.pieces:
        return reduced(reduced(values, runs.pieces[0], op, width), runs.pieces[1], op, width)
    vectors = as_vector(values), runs.on(values.backend)
    shape, work = ((len(runs) - 1) * width,), _Work.of("sparse reduce", vectors[0].size, *vectors)
    return _made(values, shape, work, lambda use: use.reduce(*vectors, op, width))


@in_execution_space()
def product(rows: Runs, columns: Indices, values: Tensor, dense: Tensor, width: int) -> Tensor:
    """A compressed matrix times a packed tensor with rows of ``width``, as a flat vector."""
    backend, shape, count = values.backend, ((len(rows) - 1) * width,), len(columns)
    if not count or not width:
        return zeros(values, shape)
    if not backend.on_host and rows.pieces:
        parts = product(rows.pieces[0], columns, values, dense, width)
        return reduced(parts, rows.pieces[1], "sum", width)
    matrix = as_csr(rows, columns, values, dense.layout.elements // width)
    factor = as_vector(dense)
    work = _Work.of("sparse times dense", 2 * count * width, *matrix[:3], factor)
    return _made(values, shape, work, lambda use: use.multiply(matrix, factor, width))


def adds_by_columns(values: Tensor) -> bool:
    """Whether ``by_columns`` is there for these values, and quicker than their transpose."""
    kernels, count = host_kernels(values.backend), values.layout.elements
    return bool(
        kernels and count and not current().execution_space and kernels.takes_transposed(count)
    )


def by_columns(matrix: Csr, values: Tensor, vector: Tensor | None) -> Tensor:
    """``vector @ matrix``, or with no vector the sum of each column."""
    name, factor = ("sparse times dense", vector.buffer) if vector else ("sparse reduce", None)
    work = _Work.of(name, matrix.values.size * (2 if vector else 1), *matrix[:3])
    kernels = host_kernels(values.backend)
    assert kernels is not None
    return _made(
        values, (matrix.width,), work, lambda _: kernels.multiply_transposed(matrix, factor)
    )


@in_execution_space()
def sparse_product(
    rows: Runs,
    columns: Indices,
    values: Tensor,
    other_rows: Runs,
    other_columns: Indices,
    other_values: Tensor,
    width: int,
) -> tuple[NDArray[Any], NDArray[Any], Tensor] | None:
    """Of two compressed matrices: its starts, columns and values; None if the kernel declines."""
    backend, depth, name = values.backend, len(other_rows) - 1, "sparse times sparse"
    most = min(len(columns) * len(other_columns), (len(rows) - 1) * width) * values.dtype.itemsize
    if (left := room.bytes_left()) is not None and most > left:
        pairs = int(np.diff(other_rows.host).take(columns.host).sum(dtype=np.int64))
        room.require(min(pairs * values.dtype.itemsize, most), name)
    a, b = (
        as_csr(rows, columns, values, depth),
        as_csr(other_rows, other_columns, other_values, width),
    )
    # The flops are those of evenly filled matrices.
    work = _Work.of(name, 2 * len(columns) * len(other_columns) // depth, *a[:3], *b[:3])
    if (c := _run(backend, work, lambda use: use.multiply_sparse(a, b))) is None:
        return None
    starts, found = (
        (x.buffer.memory if backend.on_host else backend.download(x.buffer)).view(x.dtype)
        for x in c[:2]
    )
    return (
        starts,
        found,
        room.counted(shaped(backend, c.values.buffer, (len(found),), values.dtype)),
    )


def _run(
    backend: Backend, work: _Work, kernel: Callable[[SparseKernels], Any], written: int = 0
) -> Any:
    options = current()
    if options.cancel is not None:
        options.cancel.check()
    if (recorder := options.recorder) is None:
        return _called(backend, work, kernel)
    results, work = list[Any](), work._replace(traffic=work.traffic + written)
    with recorder.statement(work.name, caller()):
        recorder.timed(
            backend, work.name, "", work, lambda: results.append(_called(backend, work, kernel))
        )()
    return results[0]


def _called(backend: Backend, work: _Work, kernel: Callable[[SparseKernels], Any]) -> Any:
    try:
        return kernel(sparse_kernels(backend))
    except Error:
        raise
    except Exception as error:
        raise fault(backend, f'kernel "{work.name}"', error) from error


def _made(
    like: Tensor, shape: Sequence[int], work: _Work, kernel: Callable[[SparseKernels], Buffer]
) -> Tensor:
    room.require(written := prod(shape) * like.dtype.itemsize, work.name)
    buffer = _run(like.backend, work, kernel, written)
    return room.counted(shaped(like.backend, buffer, shape, like.dtype))
