"""Dense tensors as a back end's sparse kernels take and give them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.arrays import convert
from tilewise.compute.backend import Backend, Buffer, fault
from tilewise.compute.sparse import Csr, SparseKernels, Vector, sparse_kernels
from tilewise.dtypes import DType
from tilewise.errors import Error
from tilewise.notation.form import Form
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.options import current
from tilewise.runtime.tensor import Tensor
from tilewise.runtime.wording import caller
from tilewise.sparse.indices import Indices, Runs
from tilewise.structure.axis import default_tiling
from tilewise.structure.layout import Layout, dense_layout
from tilewise.tables.elementwise import ReduceOp

_PAIR = Form("einsum", (convert.identity(1),) * 2)


class Work(NamedTuple):
    """A kernel's call, as a profile shows it."""

    name: str
    flops: int
    traffic: int

    @staticmethod
    def of(name: str, flops: int, *read: Vector) -> "Work":
        return Work(name, flops, sum(vector.buffer.nbytes for vector in read))


@lru_cache(maxsize=256)
def packed_layout(shape: tuple[int, ...]) -> Layout:
    return dense_layout(default_tiling(shape))


def shaped(backend: Backend, buffer: Buffer, shape: Sequence[int], dtype: DType) -> Tensor:
    return Tensor(backend, buffer, packed_layout(tuple(shape)), dtype)


def uploaded(backend: Backend, values: NDArray[Any]) -> Tensor:
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return shaped(backend, backend.upload(data), values.shape, values.dtype)


def zeros(like: Tensor, shape: Sequence[int]) -> Tensor:
    nothing = convert.emptied(shaped(like.backend, like.buffer, shape, like.dtype))
    return convert.converted(nothing, sparse=False)


def typed(tensor: Tensor, dtype: DType) -> Tensor:
    return tensor if tensor.dtype == dtype else convert.converted(tensor, dtype)


def multiplied(x: Tensor, y: Tensor) -> Tensor:
    return evaluate(_PAIR, _PAIR.parts[0].names, [x, y])[0]


def whole(tensor: Tensor) -> Tensor:
    """A sparse array is whole on each rank, and so must be the dense tensors that it meets."""
    return tensor if tensor.spread is None else convert.redistributed(tensor, None)


def is_packed(tensor: Tensor) -> bool:
    return tensor.layout is dense_layout(tensor.layout.tiling)


def as_vector(packed: Tensor) -> Vector:
    """All the stored elements of a tensor that has them end to end."""
    return Vector(packed.buffer, packed.dtype).part(0, packed.layout.elements)


def gathered(
    source: Tensor, picks: Indices | None, row: Sequence[int] = (), window: slice = slice(None)
) -> Tensor:
    """The picked rows of a packed tensor, each of shape ``row``; None picks all."""
    if picks is None:
        return source
    start, stop, _ = window.indices(len(picks))
    shape = (stop - start, *row)
    if not prod(shape):
        return zeros(source, shape)
    chosen = picks.on(source.backend).part(start, stop - start)
    work = Work("sparse gather", 0, chosen.buffer.nbytes + prod(shape) * source.dtype.itemsize)
    return _made(source, shape, work, lambda use: use.gather(as_vector(source), chosen, prod(row)))


def scattered(source: Tensor, places: Indices | None, size: int) -> Tensor:
    """A vector of zeros, but for ``source`` at its places; None is all of them."""
    if places is None:
        return source
    if not len(places):
        return zeros(source, (size,))
    vectors = as_vector(source), places.on(source.backend)
    work = Work.of("sparse scatter", 0, *vectors)
    return _made(source, (size,), work, lambda use: use.scatter(*vectors, size))


def reduced(values: Tensor, runs: Runs, op: ReduceOp, width: int = 1) -> Tensor:
    """Each run of rows as one, in a flat vector."""
    if len(runs) == 1:
        return zeros(values, (0,))
    if not values.backend.on_host and runs.pieces:
        return reduced(reduced(values, runs.pieces[0], op, width), runs.pieces[1], op, width)
    vectors = as_vector(values), runs.on(values.backend)
    shape, work = ((len(runs) - 1) * width,), Work.of("sparse reduce", vectors[0].size, *vectors)
    return _made(values, shape, work, lambda use: use.reduce(*vectors, op, width))


def product(rows: Runs, columns: Indices, values: Tensor, dense: Tensor, width: int) -> Tensor:
    """A compressed matrix times a packed tensor with rows of ``width``, as a flat vector."""
    backend, shape = values.backend, ((len(rows) - 1) * width,)
    if not len(columns) or not width:
        return zeros(values, shape)
    if not backend.on_host and rows.pieces:
        parts = product(rows.pieces[0], columns, values, dense, width)
        return reduced(parts, rows.pieces[1], "sum", width)
    depth = dense.layout.elements // width
    matrix = Csr(rows.on(backend), columns.on(backend), as_vector(values), depth)
    factor = as_vector(dense)
    work = Work.of("sparse times dense", 2 * len(columns) * width, *matrix[:3], factor)
    return _made(values, shape, work, lambda use: use.multiply(matrix, factor, width))


def run(backend: Backend, work: Work, kernel: Callable[[SparseKernels], Any]) -> Any:
    options, results = current(), []
    if options.cancel is not None:
        options.cancel.check()

    def call() -> None:
        try:
            results.append(kernel(sparse_kernels(backend)))
        except Error:
            raise
        except Exception as error:
            raise fault(backend, f'kernel "{work.name}"', error) from error

    if (recorder := options.recorder) is None:
        call()
    else:
        with recorder.statement(work.name, caller()):
            recorder.timed(backend, work.name, "", work, call)()
    return results[0]


def _made(
    like: Tensor, shape: Sequence[int], work: Work, kernel: Callable[[SparseKernels], Buffer]
) -> Tensor:
    written = prod(shape) * like.dtype.itemsize
    buffer = run(like.backend, work._replace(traffic=work.traffic + written), kernel)
    return shaped(like.backend, buffer, shape, like.dtype)
