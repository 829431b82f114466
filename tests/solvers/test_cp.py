import numpy as np
import pytest

import tilewise as tw
from tilewise.solvers import ConvergenceError, cp_als


def of_rank(rank, shape, complex_=False):
    rng, factors = np.random.default_rng(rank), []
    for axis, extent in enumerate(shape):
        real, imaginary = rng.standard_normal((2, extent, rank))
        factors += [real + 1j * imaginary if complex_ else real, [axis, len(shape)]]
    return np.einsum(*factors, range(len(shape)))


def relative_error(found, tensor):
    return np.linalg.norm(found.to_array().to_numpy() - tensor) / np.linalg.norm(tensor)


@pytest.mark.parametrize(("shape", "complex_"), [((7, 8, 9), True), ((5, 4, 6, 5), False)])
def test_an_exact_rank_is_recovered(device, shape, complex_):
    tensor = of_rank(3, shape, complex_)
    found = cp_als(tw.asarray(tensor, tiles=4, device=device), 3, tolerance=1e-12)
    assert found.converged and found.error < 1e-10
    assert relative_error(found, tensor) == pytest.approx(found.error, abs=1e-14)
    assert (np.diff(found.weights.to_numpy()) <= 0).all()
    for factor in found.factors:
        np.testing.assert_allclose(np.linalg.norm(factor.to_numpy(), axis=0), 1)


def test_on_a_matrix_the_error_is_that_of_the_truncated_svd():
    matrix = np.random.default_rng(0).standard_normal((9, 7))
    s = np.linalg.svd(matrix).S
    found = cp_als(tw.asarray(matrix), 2, tolerance=1e-12)
    assert found.error == pytest.approx(np.linalg.norm(s[2:]) / np.linalg.norm(s))


def test_the_rank_grows_until_the_error_is_met_in_each_array_of_a_tuple():
    tensors = of_rank(4, (7, 8, 9)), of_rank(2, (7, 8, 9)) * 1e-30
    tensors[1][:4] = 0
    found = cp_als(tuple(tw.asarray(t, tiles=4, sparse=True) for t in tensors), error=1e-6)
    assert [result.rank for result in found] == [4, 2]
    assert max(map(relative_error, found, tensors)) <= 1e-6


def test_zeros_decompose_into_zero_weights():
    found = cp_als(tw.zeros((3, 3, 3)), 2)
    assert found.error == 0 and not found.to_array().to_numpy().any()


def test_falling_short_is_reported():
    tensor = tw.asarray(of_rank(4, (7, 8, 9)))
    with pytest.raises(ConvergenceError, match="at rank 2") as caught:
        cp_als(tensor, error=1e-6, max_rank=2)
    assert caught.value.result.error > 0.1
    assert not cp_als(tensor, 4, max_iterations=2, strict=False).converged


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cp_als(tw.ones((2, 2))), "either a rank"),
        (lambda: cp_als(tw.ones((2, 2)), 1, error=0.1), "either a rank"),
        (lambda: cp_als(tw.ones(2), 1), "two or more axes"),
        (lambda: cp_als(tw.ones((2, 2)), 0), "rank must be"),
        (lambda: cp_als(tw.full((2, 2), np.nan), 1), "NaN"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(tw.InvalidError, match=message):
        call()
