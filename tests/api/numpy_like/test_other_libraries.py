"""Libraries that find an array's functions by the name of its module."""

import numpy as np
import opt_einsum
import pytest
import scipy.sparse.linalg as spla
from numpy.testing import assert_allclose

import tilewise as tw

EQUATION = "abc,cd,bde,eff,ag,g->da"
SHAPES = [(2, 3, 4), (4, 5), (3, 5, 2), (2, 3, 3), (2, 4), (4,)]


@pytest.fixture
def network(device):
    rng = np.random.default_rng(0)
    values = [rng.standard_normal(shape) for shape in SHAPES]
    arrays = [tw.asarray(x, tiles=2, sparse=x.ndim == 2, device=device) for x in values]
    return arrays, np.einsum(EQUATION, *values)


def check(result, expected):
    assert isinstance(result, tw.Array)
    assert_allclose(result.to_numpy(), expected)


def test_opt_einsum(network):
    arrays, expected = network
    check(opt_einsum.contract(EQUATION, *arrays, backend="tilewise"), expected)
    check(opt_einsum.contract(EQUATION, *arrays), expected)
    out = tw.zeros(expected.shape, device=arrays[0].device)
    opt_einsum.contract(EQUATION, *arrays, out=out)
    check(out, expected)
    fixed = opt_einsum.contract_expression(EQUATION, *arrays[:3], *SHAPES[3:], constants=[0, 1, 2])
    with opt_einsum.shared_intermediates():
        check(fixed(*arrays[3:], backend="tilewise"), expected)


def test_opt_einsum_on_numpys_arrays():
    a = np.arange(6.0).reshape(2, 3)
    check(opt_einsum.contract("ij,kj,kl->li", a, a, a, backend="tilewise"), (a @ a.T @ a).T)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_cotengra(network):
    cotengra = pytest.importorskip("cotengra")
    arrays, expected = network
    check(cotengra.einsum(EQUATION, *arrays, optimize="greedy"), expected)
    tree = cotengra.einsum_tree(EQUATION, *SHAPES, optimize="greedy", canonicalize=False)
    check(tree.contract(arrays, implementation="cotengra"), expected)
    mantissa, exponent = tree.contract(arrays, strip_exponent=True)
    check(mantissa * 10**exponent, expected)
    check(tree.remove_ind("c").remove_ind("a").contract(arrays), expected)


@pytest.mark.one_process("it hands an array to NumPy or pickle, which never gather one")
def test_autoray(device):
    autoray = pytest.importorskip("autoray")
    do, a = autoray.do, np.arange(6.0).reshape(2, 3)
    A = tw.asarray(a, device=device)
    assert autoray.infer_backend(A.T) == "tilewise" and autoray.get_dtype_name(A) == "float64"

    def model(x):
        y = do("tensordot", do("exp", -x), do("conj", do("transpose", x, (1, 0))), 1)
        y = do("where", y > 1, y, do("zeros_like", y)) / do("linalg.norm", y)
        y = do("concatenate", [do("reshape", y, (4,)), do("sum", autoray.dag(x), axis=1)])
        return autoray.astype(do("clip", y, 0.1, 6), "complex128")

    check(model(A), model(a))
    assert_allclose(autoray.to_numpy(A), a)
    check(do("ones", (2, 2), like=A), np.ones((2, 2)))
    check(do("array", [1.0, 2.0], like=A), [1, 2])
    assert do("random.normal", size=(2, 2), like=A).shape == (2, 2)
    lazy = autoray.lazy.array(A)
    check(do("einsum", "ij,kj", lazy, 2 * lazy).compute(), 2 * a @ a.T)


@pytest.mark.parametrize("kind", ["dense", "tiles", "csr"])
def test_scipys_solvers_take_a_matrix_as_an_operator(device, kind):
    rng = np.random.default_rng(0)
    a = np.diag(np.arange(4.0, 16)) + np.eye(12, k=1) * (1 + 1j) + np.eye(12, k=-1) * (1 - 1j)
    b, tall = rng.standard_normal(12), a[:, :7]

    def ours(x):
        A = tw.asarray(x, tiles=4, sparse=kind == "tiles", device=device)
        A = tw.sparse.asarray(A, "csr") if kind == "csr" else A
        # From version 1.18, SciPy would mix a card's products with its own vectors on the host.
        on_card = spla.LinearOperator(A.shape, A.matvec, A.rmatvec, dtype=A.dtype)
        return on_card if device == "cuda" else A

    for solver in (spla.cg, spla.gmres, spla.bicg, spla.bicgstab):
        x, status = solver(ours(a), b, rtol=1e-12)
        assert status == 0
        assert_allclose(x, np.linalg.solve(a, b), atol=1e-10)
    fitted = spla.lsqr(ours(tall.real), b, atol=1e-14, btol=1e-14)[0]
    assert_allclose(fitted, np.linalg.lstsq(tall.real, b)[0], atol=1e-10)
    lowest = spla.eigsh(ours(a.real), 2, which="SA", v0=b, return_eigenvectors=False)
    assert_allclose(np.sort(lowest), np.linalg.eigvalsh(a.real)[:2])
    largest = spla.svds(ours(tall), 1, return_singular_vectors=False, rng=rng)
    assert_allclose(largest, np.linalg.norm(tall, 2))
