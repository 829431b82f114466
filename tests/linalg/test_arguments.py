import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import tilewise as tw

CALLS = {
    "svd": lambda module, a: module.svd(a)[1],
    "qr": lambda module, a: module.qr(a)[1],
    "eigh": lambda module, a: module.eigh(a)[0],
    "cholesky": lambda module, a: module.cholesky(a),
    "inv": lambda module, a: module.inv(a),
    "solve": lambda module, a: module.solve(a, a),
    "solve_triangular": lambda module, a: module.solve_triangular(a, a),
    "eig": lambda module, a: module.eig(a)[0],
    "expm": lambda module, a: module.expm(a),
    "sqrtm": lambda module, a: module.sqrtm(a),
    "pinv": lambda module, a: module.pinv(a),
    "polar": lambda module, a: module.polar(a)[1],
    "lstsq": lambda module, a: module.lstsq(a, a)[0],
    "null_space": lambda module, a: module.null_space(a),
}
SPIN, ODD = tw.Axis([1, 1], charges=[1, -1]), tw.Rule((1, 1, 1), 1)
POSITIVE = np.array([[4, 1, 0], [1, 3, 1], [0, 1, 5]])


def agree(name, found, expected, **tolerances):
    """But for signs, and for the order of general eigenvalues."""
    sizes = abs(found.to_numpy()), abs(expected)
    np.testing.assert_allclose(*map(np.sort, sizes) if name == "eig" else sizes, **tolerances)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("given", "used"),
    [("int8", "float64"), ("float16", "float32"), ("float32",) * 2, ("complex64",) * 2],
)
def test_types_follow_numpy(device, name, given, used):
    a = tw.asarray(POSITIVE, given, device=device)
    found, expected = CALLS[name](tw.linalg, a), CALLS[name](scipy.linalg, POSITIVE.astype(used))
    assert found.dtype == expected.dtype
    agree(name, found, expected, atol=1e-5, rtol=1e-5 * (name == "expm") + 1e-7)
    np.testing.assert_array_equal(a.to_numpy(), POSITIVE)


@pytest.mark.parametrize("name", CALLS)
def test_views_and_empty_arrays(device, name):
    padded = tw.asarray(np.pad(POSITIVE * 1.0, 1), tiles=((1, 2, 1, 1),) * 2, device=device)
    found, expected = (
        CALLS[name](tw.linalg, padded.blocks[1:3, 1:3]),
        CALLS[name](scipy.linalg, POSITIVE),
    )
    agree(name, found, expected, atol=1e-12)
    assert not any(CALLS[name](tw.linalg, tw.zeros((0, 0), device=device)).shape)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 2)])
def test_a_matrix_that_stores_nothing_has_scipys_shapes(device, shape):
    a, dense = tw.zeros(shape, tiles=2, sparse=True, device=device), np.zeros(shape)
    found, expected = (
        (*tw.linalg.svd(a), *tw.linalg.qr(a)),
        (*scipy.linalg.svd(dense), *scipy.linalg.qr(dense)),
    )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours.to_numpy(), theirs)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_values_that_are_not_finite_are_refused(device, name, value):
    with pytest.raises(tw.linalg.LinAlgError, match="a holds NaN or infinity"):
        CALLS[name](tw.linalg, tw.asarray([[1, 0], [value, 1]], device=device))


@pytest.mark.parametrize(
    ("name", "matrix", "message"),
    [
        ("eigh", [[1, 2], [0, 1]], "a is not Hermitian"),
        ("eigh", [[1j, 0], [0, 1]], "a is not Hermitian"),
        ("cholesky", [[2, 1], [0, 2]], "a is not Hermitian"),
        ("cholesky", [[1, 2], [2, 1]], "a is not positive definite"),
        ("cholesky", [[0.7, 0.7], [0.7, 0.7]], "a is not positive definite"),
        ("cholesky", [[1, 0], [0, 0]], "a is not positive definite"),
        ("inv", [[1, 2, 3], [4, 5, 6], [7, 8, 9]], "a is singular"),
        ("inv", [[1e-310]], "overflows float64"),
        ("solve", [[1, 1], [0, 0]], "a is singular"),
        ("solve_triangular", [[1, 1], [1, 0]], "zero on its diagonal"),
    ],
)
@pytest.mark.parametrize("sparse", [False, True])
def test_unfit_matrices_are_refused(device, name, matrix, message, sparse):
    with pytest.raises(tw.linalg.LinAlgError, match=message) as caught:
        CALLS[name](tw.linalg, tw.asarray(matrix, tiles=1, sparse=sparse, device=device))
    assert isinstance(caught.value, tw.InvalidError) and isinstance(
        caught.value, np.linalg.LinAlgError
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f.svd(np.eye(2)), "use tw.asarray"),
        (lambda f: f.svd(tw.ones(2)), "which are the rows"),
        (lambda f: f.svd(tw.ones(tiles=(SPIN,) * 3, shape=(2,) * 3, rule=ODD)), "are the rows"),
        (lambda f: f.svd(tw.eye(2), method="quick"), "method"),
        (lambda f: f.svd(tw.eye(2), method="randomized"), "needs max_rank"),
        (lambda f: f.svd(tw.eye(2), max_rank=1, degeneracy=-1), "degeneracy"),
        (lambda f: f.svd(tw.eye(3), max_rank=2, degeneracy=1e-10), "first multiplet"),
        (lambda f: f.eigh(tw.eye(2), max_rank=1, subset_by_index=(0, 0)), "only one of"),
        (lambda f: f.lq(tw.eye(2), mode="r"), '"l"'),
        (lambda f: f.pinv(tw.eye(2), rtol=-1), "rtol"),
        (lambda f: f.polar(tw.eye(2), "up"), "side"),
        (lambda f: f.det(tw.ones((2, 3))), "must be square"),
        (lambda f: f.det(tw.eye(2) * 1e200), "use slogdet"),
        (lambda f: f.expm(tw.eye(2) * 1e3), "overflows"),
        (lambda f: f.sqrtm(tw.asarray([[0, 1], [0, 0]])), "no square root"),
        (lambda f: f.eig(tw.zeros((2, 2)), tw.zeros((2, 2))), "singular together"),
        (lambda f: f.solve(tw.ones((3, 2, 2)), tw.ones((3, 2))), "stack of vectors"),
        (lambda f: f.eigh(tw.ones((3, 2, 2)), tw.eye(2)), "a batch of shape"),
        (lambda f: f.solve(tw.nested({0: np.eye(2)}), tw.ones(2)), "both must be"),
        (lambda f: f.svd(tw.ones((2, 2, 2)), rows=(0, 0)), "each of the 3 axes"),
        (lambda f: f.qr(tw.ones((2, 2)), rows=2), "out of range"),
        (lambda f: f.qr(tw.ones((2, 2)), pivoting=True), "argument 'pivoting'"),
        (lambda f: f.inv(tw.eye(2), check_finite=False), "argument 'check_finite'"),
        (lambda f: f.inv(tw.eye(2)["i,j"]), "assign it"),
        (lambda f: f.solve_triangular(tw.eye(2), tw.ones(2), unit_diagonal="no"), "True or False"),
        (lambda f: f.eigh(tw.eye(2), subset_by_value=[[1], [1, 2]]), "two numbers"),
        (lambda f: f.svd(tw.eye(2), rank=1), "argument 'rank'"),
        (lambda f: f.svd(tw.eye(2), max_rank=0), "max_rank"),
        (lambda f: f.svd(tw.eye(2), max_discarded=np.nan), "max_discarded"),
        (lambda f: f.svd(tw.eye(2), True, max_rank=1), "full_matrices"),
        (lambda f: f.eigh(tw.ones((2, 3))), "must be square"),
        (lambda f: f.eigh(tw.eye(2), tw.eye(3)), "b has"),
        (lambda f: f.eigh(tw.eye(2), tw.ones((2, 2))), "b is not positive definite"),
        (lambda f: f.eigh(tw.eye(2), subset_by_index=(0, 2)), "subset_by_index"),
        (lambda f: f.solve(tw.eye(2), tw.ones(3)), "must start with"),
        (lambda f: f.solve(tw.eye(2), tw.full(2, np.nan)), "b holds NaN"),
        (lambda f: f.solve(tw.random((2, 2)), tw.ones(2), assume_a="sym"), "not symmetric"),
        (lambda f: f.solve(tw.eye(2), tw.ones(2, device="reference")), "to_device"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(tw.InvalidError, match=message):
        call(tw.linalg)


@pytest.mark.parametrize("name", CALLS)
def test_special_storage_is_expanded(name):
    symmetric = tw.asarray(POSITIVE, float, tiles=1, symmetric=[(0, 1)])
    compressed = tw.sparse.asarray(scipy.sparse.csr_array(POSITIVE * 1.0))
    for a in (symmetric, compressed, tw.diagonal_array([3.0, 1.0, 2.0], tiles=1)):
        found, expected = CALLS[name](tw.linalg, a), CALLS[name](scipy.linalg, a.to_numpy())
        agree(name, found, expected, atol=1e-12)


def test_a_block_past_the_limit_is_refused_before_any_work():
    with pytest.raises(tw.TooLargeError, match="full_matrices=False"):
        tw.linalg.svd(tw.ones((100_000, 1)))
    with tw.options(memory_limit=100_000):
        with pytest.raises(tw.TooLargeError, match=r"100 by 100 .* memory_limit"):
            tw.linalg.inv(tw.eye(100))
        assert tw.linalg.inv(tw.eye(100, tiles=10, sparse=True)).stored_tiles == 10


def test_a_slight_asymmetry_counts_half_from_each_triangle(tuned_device):
    a = np.array([[1, 0], [1e-8, 1]])
    A, near = tw.asarray(a, device=tuned_device), (a + a.T) / 2
    np.testing.assert_allclose(tw.linalg.eigh(A)[0].to_numpy(), [1 - 5e-9, 1 + 5e-9], rtol=1e-15)
    np.testing.assert_allclose(tw.linalg.cholesky(A).to_numpy(), scipy.linalg.cholesky(near))
    x = tw.linalg.solve(A, tw.ones(2, device=tuned_device), assume_a="pos")
    np.testing.assert_allclose(x.to_numpy(), [1, 1 - 1e-8], rtol=1e-15)


def test_a_large_element_hides_no_asymmetry_from_cholesky(tuned_device):
    a = tw.asarray(scipy.linalg.block_diag(1e10, [[2, 1], [0, 2]]), device=tuned_device)
    with pytest.raises(tw.linalg.LinAlgError, match="not Hermitian"):
        tw.linalg.cholesky(a)


def test_assuming_a_positive_matrix_hides_no_singularity(tuned_device):
    factor = np.eye(40) - np.tri(40, k=-1)  # every pivot is 1, but the condition is 4⁴⁰
    a = tw.asarray(factor @ factor.T, device=tuned_device)
    with pytest.raises(tw.linalg.LinAlgError, match="singular"):
        tw.linalg.solve(a, tw.ones(40, device=tuned_device), assume_a="pos")
