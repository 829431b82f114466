"""Functions of sparse arrays against NumPy, and their memory on a matrix of a million rows."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from support.namespace_calls import NAMES, called
from tilewise import array_api

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Each takes the module, a square matrix, and a vector with as many elements as that has rows.
SPARSE = {
    "reshape": lambda m, a, v: a.reshape(-1, 2, len(a)),
    "ravel": lambda m, a, v: m.ravel(a.T),
    "triu": lambda m, a, v: m.triu(a, 1),
    "tril": lambda m, a, v: m.tril(a, -2),
    "kron": lambda m, a, v: m.kron(a, a[:3, :2]),
    "concatenate": lambda m, a, v: m.concatenate([a, a.T[:, ::2], a.astype("f4")], 1),
    "stack": lambda m, a, v: m.stack([a, 2 * a], 1),
    "block": lambda m, a, v: m.block([[a, a], [a.T, -a]]),
    "pad": lambda m, a, v: m.pad(a, 2),
    "roll": lambda m, a, v: m.roll(a, 3),
    "tile": lambda m, a, v: m.tile(a, (2, 1)),
    "repeat": lambda m, a, v: m.repeat(a, 2, 1),
    "take": lambda m, a, v: m.take(a, [[3, 0], [3, 1]], 0),
    "permuted rows": lambda m, a, v: a[np.arange(len(a))[::-1]],
    "permuted columns": lambda m, a, v: a[:, np.arange(len(a)) // -2],
    "grid": lambda m, a, v: a[np.ix_(np.arange(len(a))[::-1], np.arange(len(a)) // 2)],
    "delete": lambda m, a, v: m.delete(a, 1, 0),
    "flip": lambda m, a, v: m.flip(a),
    "rows": lambda m, a, v: a[5:1:-2, 1:],
    "diagonal": lambda m, a, v: m.diagonal(a, 1),
    "diag": lambda m, a, v: m.diag(a[1], -2),
    "imag": lambda m, a, v: (a * 1j).imag,
    "broadcast_to": lambda m, a, v: m.broadcast_to(a[:, None], (2, len(a), 3, len(a))),
    "shift": lambda m, a, v: a - 2 * (np.diag if m is np else tw.diagonal_array)(v),
    "eye": lambda m, a, v: (
        a - (np.eye(len(a)) if m is np else tw.eye(len(a), tiles=2, sparse=True, device=a.device))
    ),
    "repeat flat": lambda m, a, v: m.repeat(a, 3),
    "sort": lambda m, a, v: m.sort(a, 0),
    "sort flat": lambda m, a, v: m.sort(a, None),
    "isin": lambda m, a, v: m.isin(a, [-1, 3]),
    "long sum": lambda m, a, v: sum(a.T * n if n % 2 else a for n in range(12)),
}
REDUCTIONS = "argmax argmin var std nanvar nanargmax mean ptp count_nonzero median nanmedian"
SMALL = {
    f"{name} {axis}": lambda m, a, v, name=name, axis=axis: getattr(m, name)(a, axis)
    for name in REDUCTIONS.split()
    for axis in (None, 0, 1)
} | {
    "trace": lambda m, a, v: m.trace(a),
    "element": lambda m, a, v: a[3, 2],
    "quantile": lambda m, a, v: m.quantile(a, [0.1, 0.9], None, method="higher"),
}
BOTH = SPARSE | SMALL


@pytest.mark.parametrize("format", ["csr", "csc", "coo"])
@pytest.mark.parametrize("name", BOTH)
def test_against_numpy(device, name, format):
    rng = np.random.default_rng(len(name))
    a = rng.integers(-2, 3, (6, 6)) * (rng.random((6, 6)) < 0.5) * 1.0
    a[1], a[2], a[:, 4] = [-1, -2, 0, -1, -1, -1], 0, 3
    a[0, 1] = (
        np.nan if name.startswith(("nan", "arg", "sort", "median")) and format == "coo" else a[0, 1]
    )
    v = rng.random(6)
    found = BOTH[name](tw, tw.sparse.asarray(a, format, device), tw.asarray(v, device=device))
    assert_allclose(found.to_numpy(), BOTH[name](np, a, v), atol=1e-12)
    assert name in SMALL or isinstance(found, tw.sparse.SparseArray)


@pytest.fixture(scope="module")
def million_rows():
    size = 10**6
    places = np.random.default_rng(0).integers(0, size, (2, 20_000))
    matrix = scipy.sparse.coo_array((np.ones(20_000), places), (size, size))
    return tw.sparse.asarray(matrix, "csr", "cpu")


@contextmanager
def capped():
    """Room for some tables with a number for each row. Tiles for those entries take 650 MB."""
    with tw.options(device="cpu", memory_limit=100 << 20):
        tracemalloc.start()
        try:
            yield
            assert tracemalloc.get_traced_memory()[1] < 200 << 20
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("name", BOTH)
def test_memory_follows_the_entries(name, million_rows):
    with capped():
        v = tw.ones(10**6)
        assert BOTH[name](tw, million_rows, v).nbytes < 10 << 20


# Their results are as large as a dense matrix, or have more elements than an int64 can count.
TOO_LARGE = """acos acosh arccos arccosh cos cosh cumprod cumsum cumulative_prod cumulative_sum
divmod equal exp exp2 float_power floor_divide fmod greater_equal isclose isfinite less_equal log
log10 log2 logaddexp logaddexp2 logical_not mod nancumprod nancumsum pow power reciprocal remainder
argpartition argsort searchsorted full_like ones_like kron outer unique_all unique_inverse"""
# The arguments that are found for these fit only a small matrix, or it gives a million arrays.
OTHER_SHAPES = "broadcast_to cross linalg.cross lexsort meshgrid reshape take_along_axis unstack"
# Factorisations take dense blocks, within memory_limit.
FACTORISATIONS = """cholesky cond det eig eigh eigvals eigvalsh inv lstsq matrix_rank pinv qr
slogdet solve svd svdvals tensorinv tensorsolve"""
LEFT_OUT = {*OTHER_SHAPES.split(), *(f"linalg.{name}" for name in FACTORISATIONS.split())}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if name not in LEFT_OUT])
def test_every_function_follows_the_entries_or_refuses_at_once(name, million_rows):
    with capped():
        if name in TOO_LARGE.split() or (name.startswith("fft") and "shift" not in name):
            with pytest.raises(tw.TooLargeError):
                called(array_api, name, million_rows)
        else:
            assert sum(x.nbytes for x in called(array_api, name, million_rows)) < 20 << 20


def test_sorting_takes_the_arguments_of_dense_arrays():
    a = np.array([[0, -2, 5, 0], [3, 0, 0, -1]], "i1")
    S = tw.sparse.asarray(a)
    assert_array_equal(tw.sort(S, descending=True).to_numpy(), np.sort(a)[:, ::-1])
    assert_array_equal(tw.partition(S, [1, 2]).to_numpy(), np.sort(a))
    assert_array_equal(tw.isin(S, S[0], invert=True).to_numpy(), ~np.isin(a, a[0]))
    assert_array_equal(tw.isin(S, [0, 3]).to_numpy(), np.isin(a, [0, 3]))
    with pytest.raises(tw.InvalidError, match="out of range"):
        tw.partition(S, 4)


def test_what_stands_for_a_view_is_read_only():
    S = tw.sparse.asarray(np.eye(4))
    for copy in (S.reshape(2, 8), S.diagonal(), tw.broadcast_to(S, (2, 4, 4))):
        with pytest.raises(tw.InvalidError, match="read-only"):
            copy[0] = 5
    assert_array_equal(S.to_numpy(), np.eye(4))


def test_products_give_the_same_bits_on_any_number_of_threads():
    m = scipy.sparse.random_array((3000, 3000), density=0.004, rng=0, format="csr")
    S, X = tw.sparse.asarray(m, device="cpu"), tw.random((3000, 8), seed=0, device="cpu")
    found = []
    for threads in (1, 3):
        with tw.options(threads=threads):
            found.append([(S @ X).to_numpy(), *(S @ S).find()])
    for one, several in zip(*found, strict=True):
        assert_array_equal(one, several)
    assert_allclose(found[1][0], m @ X.to_numpy())
    assert_allclose(found[1][-1], scipy.sparse.find((m @ m).sorted_indices())[-1])
