"""The host's compiled sparse kernels against SciPy, at sizes that reach each of their variants."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw

pytestmark = [
    pytest.mark.usefixtures("plain_options"),
    pytest.mark.one_process("these kernels serve one rank"),
]
TYPES = ["float64", "float32", "complex128", "complex64", "int64", "int8", "bool"]


def numbers(rng, dtype, shape):
    """Small whole ones, so that every order of summation gives the same."""
    real, imaginary = rng.integers(-3, 4, (2, *np.atleast_1d(shape)))
    return (real + 1j * imaginary if dtype.startswith("complex") else real).astype(dtype)


def matrix(rng, shape, entries, dtype="float64"):
    keys = np.unique(rng.integers(shape[0] * shape[1], size=entries))
    return sp.csr_array((numbers(rng, dtype, len(keys)), np.divmod(keys, shape[1])), shape)


def ours(x, format="csr"):
    return tw.sparse.asarray(x, format, "cpu") if sp.issparse(x) else tw.asarray(x, device="cpu")


def assert_same(found, expected):
    found, expected = found.pruned().asformat("csr").to_scipy(), sp.csr_array(expected)
    expected.eliminate_zeros()
    expected.sort_indices()
    assert found.dtype == expected.dtype
    for part in ("indptr", "indices", "data"):
        assert_array_equal(getattr(found, part), getattr(expected, part))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("rows", "entries"), [(30, 200), (9000, 50_000)])
def test_products_with_dense_arrays_and_sums(dtype, rows, entries):
    rng = np.random.default_rng(rows)
    m = matrix(rng, (rows, 50), entries, dtype)
    for S in ours(m), ours(m, "csc"):
        for rest in (), (1,), (3,), (41,), (300,):
            x = numbers(rng, dtype, (50, *rest))
            assert_array_equal((S @ ours(x)).to_numpy(), m @ x, strict=True)
        y = numbers(rng, dtype, rows)
        assert_array_equal((ours(y) @ S).to_numpy(), y @ m, strict=True)
        for axis in 0, 1:
            assert_array_equal(S.sum(axis).to_numpy(), m.toarray().sum(axis), strict=True)


def test_an_infinity_reaches_only_its_own_sums():
    rng = np.random.default_rng(0)
    m = matrix(rng, (9000, 9000), 40_000)
    m.data[rng.integers(m.nnz, size=500)] = np.inf
    x = np.where(rng.random(9000) < 0.01, np.inf, 1)
    assert_array_equal((ours(m) @ ours(x)).to_numpy(), m @ x)
    assert_array_equal((ours(x) @ ours(m)).to_numpy(), x @ m)
    assert_array_equal(ours(m).sum(1).to_numpy(), m.sum(1))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("width", [1, 64, 65, 4096, 4097, 2**18 + 1])
def test_sparse_times_sparse(dtype, width):
    rng = np.random.default_rng(width)
    a, b = matrix(rng, (40, 300), 100, dtype), matrix(rng, (300, width), 200 + width // 8, dtype)
    assert_same(product := ours(a) @ ours(b), a @ b)
    assert product.nnz == (a @ b).count_nonzero()
    assert_same(product.T + product.T, (a @ b).T + (a @ b).T)


@pytest.mark.parametrize("seed", range(20))
def test_sums_and_intersections_of_patterns(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 40, 2))
    a, b = (matrix(rng, s, rng.choice([0, 1, 30, 2000])) for s in (shape, shape[::-1]))
    assert_same(ours(a) - ours(b).T, a - b.T)
    assert_same(ours(a) * ours(b).T, a * b.T)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_bits_depend_neither_on_threads_nor_on_the_route(dtype):
    rng = np.random.default_rng(0)
    m = sp.random_array((9000, 9000), density=0.0008, format="csr", dtype=dtype, rng=rng)
    S, x = ours(m), ours(rng.standard_normal(9000).astype(dtype))
    found = []
    for threads in 1, 3, 6:
        with tw.options(threads=threads):
            short, stated = [S @ x, x @ S], [tw.einsum(f"ij,{n}", S, x) for n in "ji"]
            for products in short, stated:
                others = [S.sum(0), S.sum(1), (S + S.T).data, (S @ S).data]
                found.append([y.to_numpy().tobytes() for y in products + others])
    assert all(each == found[0] for each in found)


def test_a_long_sum_in_single_precision_keeps_its_digits():
    S = ours(sp.csr_array(np.full((2, 10**5), 0.1, "float32")))
    for sums in S.sum(1), S.T.asformat("csr").sum(0):
        assert_allclose(sums.to_numpy(), 10**4, rtol=2e-7)


def test_a_repeated_product_follows_its_matrix_its_factor_and_the_options():
    a = np.arange(12.0).reshape(3, 4)
    S, X = tw.sparse.asarray(a, device="cpu"), ours(np.arange(16.0).reshape(4, 4))
    for x in X, X[1], X[:, 1], X.T, X[::-1, 1:3], X[2].astype("int32"), X[3]:
        assert_array_equal((S @ x).to_numpy(), a @ x.to_numpy())
    S[0, 0] = a[0, 0] = 7
    assert_array_equal((S @ X[3]).to_numpy(), a @ X[3].to_numpy())
    with tw.profile() as profile:
        S @ X[3]
    assert "sparse times dense" in str(profile)
    slope = tw.grad(lambda x: (S @ x).sum())(X[3].copy())
    assert_array_equal(slope.to_numpy(), a.sum(0))
    traced = tw.jit(lambda S, x: 2 * (S @ x))
    for x in X[0].copy(), X[1].copy():
        assert_array_equal(traced(S, x).to_numpy(), 2 * a @ x.to_numpy())
    with pytest.raises(tw.InvalidError, match="do not match"):
        S @ X[0, :3]


@pytest.mark.parametrize("shape", [(5, 6), (4, 3, 5)])
def test_runs_of_keys_in_any_order_of_axes(shape):
    rng = np.random.default_rng(0)
    a = numbers(rng, "float64", shape)
    picks = [0, 2, -1, slice(None), slice(1, 3), slice(3, 1), slice(2, None)]
    for _ in range(150):
        order = rng.permutation(len(shape)).tolist()
        key = tuple(picks[n] for n in rng.integers(len(picks), size=len(shape)))
        S = tw.sparse.asarray(a, device="cpu").transpose(order)
        assert_array_equal(S[key].to_numpy(), a.transpose(order)[key], strict=True)


def test_scipys_claim_of_rising_indices_is_not_trusted():
    m = sp.csr_array(([1.0, 2.0, 4.0], [2, 0, 2], [0, 3]), (1, 3))
    m.has_canonical_format = True
    assert_same(ours(m), np.array([[2.0, 0, 5]]))
