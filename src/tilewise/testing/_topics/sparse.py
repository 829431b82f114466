"""The optional sparse kernels, one by one and then through ``tilewise.sparse``."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewise as tw
from tilewise.compute.backend import Buffer
from tilewise.compute.selection import get_backend
from tilewise.compute.sparse import Csr, SparseKernels, Vector, sparse_kernels
from tilewise.compute.sparse.host import REDUCERS
from tilewise.dtypes import DType, is_half
from tilewise.errors import UnsupportedError
from tilewise.sparse import SparseArray
from tilewise.sparse import asarray as as_sparse
from tilewise.structure.rows import offsets_of
from tilewise.testing._data import SUPPORTED, Rng, Values, fractions, generator, whole_numbers

ARITHMETIC = [dtype for dtype in SUPPORTED if not is_half(dtype)]
# The least and the most entries in a run, and the width of the dense side.
RUNS = ((1, 3, 1), (1, 90, 1), (700, 900, 1), (1, 9, 5), (200, 300, 3), (1, 20, 70))


class _Device:
    def __init__(self, device: str) -> None:
        self.backend = get_backend(device)
        try:
            self.kernels: SparseKernels = sparse_kernels(self.backend)
        except UnsupportedError as error:
            pytest.skip(str(error))

    def vector(self, values: Values) -> Vector:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        return Vector(self.backend.upload(data), values.dtype)

    def csr(self, values: Values, stored: Values, index: Any) -> Csr:
        starts, columns = offsets_of(stored.sum(axis=1)), np.nonzero(stored)[1]
        parts = (starts.astype(index), columns.astype(index), values[stored])
        starts_, columns_, data = map(self.vector, parts)
        return Csr(starts_, columns_, data, values.shape[1])

    def read(self, buffer: Buffer, dtype: DType) -> Values:
        return self.backend.download(buffer).view(dtype)

    def check(self, buffer: Buffer, expected: Values) -> None:
        assert_array_equal(self.read(buffer, expected.dtype), expected.ravel(), strict=True)


def index_type(dtype: DType) -> Any:
    """Each type of index is met by half of the types of value."""
    return np.int64 if SUPPORTED.index(dtype) % 2 else np.int32


def matrix(
    rng: Rng, dtype: DType, shape: tuple[int, int], fill: float, draw: Callable[..., Values]
) -> tuple[Values, Values]:
    """Values, and where they are stored; the first row is empty."""
    stored = rng.random(shape) < fill
    stored[0], stored[1, 0] = False, True
    return np.where(stored, draw(rng, dtype, shape), dtype.type(0)), stored


@pytest.mark.parametrize("dtype", SUPPORTED, ids=str)
def test_gather_and_scatter(device: str, dtype: DType) -> None:
    on, rng, index = _Device(device), generator("moves", dtype), index_type(dtype)
    for count, width in ((1, 1), (777, 1), (300, 7)):
        source, picks = whole_numbers(rng, dtype, (50, width)), rng.integers(50, size=count)
        got = on.kernels.gather(on.vector(source), on.vector(picks.astype(index)), width)
        on.check(got, source[picks])
        values, places = whole_numbers(rng, dtype, (count,)), rng.permutation(999)[:count]
        expected = np.zeros(999, dtype)
        expected[places] = values
        got = on.kernels.scatter(on.vector(values), on.vector(places.astype(index)), 999)
        on.check(got, expected)


@pytest.mark.parametrize("dtype", ARITHMETIC, ids=str)
def test_runs_are_reduced(device: str, dtype: DType) -> None:
    on, rng = _Device(device), generator("runs", dtype)
    ops: Any = ("sum", "prod") if dtype.kind == "c" else REDUCERS
    for op, (least, most, width) in ((op, run) for op in ops for run in RUNS):
        starts = offsets_of(rng.integers(least, most, 19))
        values = whole_numbers(rng, dtype, (starts[-1], width))
        if dtype.kind in "fc" and op == "prod":
            values = np.where(values.real > 0, 1, -1).astype(dtype)
        if dtype.kind == "f":
            values[starts[5] - 1, 0] = np.nan
        vectors = on.vector(values), on.vector(starts.astype(index_type(dtype)))
        with np.errstate(all="ignore"):
            runs = [REDUCERS[op].reduce(run, 0, dtype) for run in np.split(values, starts[1:-1])]
        on.check(on.kernels.reduce(*vectors, op, width), np.array(runs))


@pytest.mark.parametrize("dtype", ARITHMETIC, ids=str)
def test_sparse_times_dense(device: str, dtype: DType) -> None:
    on, rng = _Device(device), generator("times dense", dtype)
    for least, most, width in RUNS:
        a, stored = matrix(rng, dtype, (21, 1000), (least + most) / 2000, whole_numbers)
        b, csr = whole_numbers(rng, dtype, (1000, width)), on.csr(a, stored, index_type(dtype))
        on.check(on.kernels.multiply(csr, on.vector(b), width), a @ b)


@pytest.mark.parametrize("dtype", ARITHMETIC, ids=str)
def test_sparse_times_sparse(device: str, dtype: DType) -> None:
    on, rng = _Device(device), generator("times sparse", dtype)
    (a, in_a), (b, in_b) = (matrix(rng, dtype, s, 0.1, whole_numbers) for s in ((30, 50), (50, 40)))
    c = on.kernels.multiply_sparse(on.csr(a, in_a, np.int32), on.csr(b, in_b, np.int32))
    if c is not None:
        starts, columns, values = (on.read(part.buffer, part.dtype) for part in c[:3])
        keys = np.repeat(np.arange(30), np.diff(starts)) * 40 + columns
        assert (np.diff(keys) > 0).all(), "columns do not rise within a row"
        assert_array_equal(values, (a @ b).flat[keys], strict=True)
        assert np.count_nonzero(values) == np.count_nonzero(a @ b)
    A, B = (as_sparse(x, device=device) for x in (a, b))
    assert_array_equal(tw.einsum("ik,kj->ij", A, B).to_numpy(), a @ b, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_bits_repeat(device: str, dtype: str) -> None:
    _Device(device)
    rng = generator("sparse bits", dtype)
    a = matrix(rng, np.dtype(dtype), (200, 300), 0.3, fractions)[0]
    x = tw.asarray(fractions(rng, a.dtype, (300,)), device=device)

    def results() -> list[bytes]:
        A = as_sparse(a, device=device)
        products = tw.einsum("ij,j->i", A, x), tw.einsum("ij,kj->ik", A, A), tw.einsum("ij->j", A)
        return [product.to_numpy().tobytes() for product in products]

    assert results() == results()


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr"])
@pytest.mark.parametrize("dtype", ["float32", "complex128", "int64"])
def test_statements(device: str, dtype: str, format: str) -> None:
    _Device(device)
    rng = generator("sparse statements", dtype, format)
    a, b = (matrix(rng, np.dtype(dtype), (12, 18), 0.2, whole_numbers)[0] for _ in "ab")
    u, v = (whole_numbers(rng, a.dtype, (extent, 3)) for extent in a.shape)
    A = as_sparse(a, format, device, blocksize=(2, 3) if format == "bsr" else None)
    B, C = as_sparse(b, device=device), tw.Array()
    U, V = (tw.asarray(x, device=device) for x in (u, v))
    C["i,j"] = 2 * A["i,j"] * U["i,r"] * V["j,r"] - B["i,j"]
    assert isinstance(C, SparseArray) and (C.device, C.format) == (device, format)
    assert_array_equal(C.to_scipy().toarray(), 2 * a * (u @ v.T) - b, strict=True)
    assert_array_equal(tw.einsum("ij,ir->rj", A, U).to_numpy(), u.T @ a, strict=True)
    assert_array_equal(as_sparse(A.to_tiled(5)).to_dense().to_numpy(), a, strict=True)
    assert_array_equal(A.map_reduce(lambda x: x + 1, "sum", 0).to_numpy(), (a + 1).sum(axis=0))


@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_one_long_row_among_short_ones(device: str, dtype: str) -> None:
    _Device(device)
    rng = generator("long row", dtype)
    a = matrix(rng, np.dtype(dtype), (40, 20_000), 0.0002, whole_numbers)[0]
    a[7] = 3
    x = whole_numbers(rng, a.dtype, (20_000, 2))
    A, X = as_sparse(a, device=device), tw.asarray(x, device=device)
    assert_array_equal(tw.einsum("ij,jk->ik", A, X).to_numpy(), a @ x, strict=True)
    assert_array_equal(A.map_reduce(abs, "max", 1).to_numpy(), abs(a).max(axis=1), strict=True)
