import numpy as np
import pytest
import scipy.linalg

import tilewise as tw
from support.linalg_cases import (
    SEEDS,
    allowed,
    as_matrix,
    by_element,
    close,
    noise,
    shape_of,
    square,
)


def positive(m):
    return m @ m.conj().T


def right_sides(case, seed):
    """A dense vector, a sparse array with other tiles, and one with a rule if the matrix has."""
    rng, shape, device = np.random.default_rng(seed), shape_of(case.rows), case.array.device
    yield tw.asarray(noise(rng, shape, seed % 5 == 0), device=device)
    axes = tw.zeros((*shape, 5), tiles=2).axes
    stored = by_element(axes, rng.random([len(axis) for axis in axes]) < 0.3)
    yield tw.asarray(noise(rng, stored.shape, False) * stored, tiles=2, sparse=True, device=device)
    if case.array.rule:
        signs = [-case.array.rule.signs[n] for n in case.split.get("rows", [0])]
        axes, rule = (*case.rows, tw.Axis([2, 1, 2], charges=[0, 1, 2])), tw.Rule([*signs, 1], 1)
        values = noise(rng, shape_of(axes), False) * allowed(axes, rule)
        yield tw.asarray(values, tiles=axes, rule=rule, device=device)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("lower", [True, False])
def test_cholesky_agrees_with_scipy(tuned_device, seed, lower):
    A, split, a, rows, _ = square(seed, tuned_device, positive)
    factor = tw.linalg.cholesky(A, lower, **split)
    close(as_matrix(factor, len(rows)), scipy.linalg.cholesky(a, lower))
    assert (factor.rule is None) == (A.rule is None)


def test_the_factor_of_a_banded_matrix_is_banded():
    a = 4 * np.eye(12) + np.eye(12, k=1) + np.eye(12, k=-1)
    assert tw.linalg.cholesky(tw.asarray(a, tiles=3, sparse=True)).stored_tiles == 7


@pytest.mark.parametrize("seed", SEEDS)
def test_inv_agrees_with_scipy(tuned_device, seed):
    A, split, a, rows, _ = square(seed, tuned_device)
    inverse = tw.linalg.inv(A, **split)
    close(as_matrix(inverse, len(rows)), scipy.linalg.inv(a))
    assert (inverse.rule is None) == (A.rule is None) and inverse.nbytes == A.nbytes


@pytest.mark.on_ranks
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("settings", [{}, {"transposed": True}, {"assume_a": "pos"}])
def test_solve_agrees_with_scipy(tuned_device, seed, settings):
    case = square(seed, tuned_device, positive if "assume_a" in settings else np.copy)
    a, count = case.matrix.T if "transposed" in settings else case.matrix, len(case.rows)
    for b in right_sides(case, seed):
        x = tw.linalg.solve(case.array, b, **settings, **case.split)
        close(as_matrix(x, count), scipy.linalg.solve(a, as_matrix(b, count)))
        assert (x.shape, x.sparse, x.rule is None) == (b.shape, b.sparse, b.rule is None)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("trans", [0, "T", 2])
def test_solve_triangular_agrees_with_scipy(tuned_device, seed, trans):
    case = square(seed, tuned_device, lambda m: m / len(m))
    settings, count = (trans, seed % 4 < 2, seed % 5 < 2), len(case.rows)
    for b in right_sides(case, seed):
        x = tw.linalg.solve_triangular(case.array, b, *settings, **case.split)
        expected = scipy.linalg.solve_triangular(case.matrix, as_matrix(b, count), *settings)
        close(as_matrix(x, count), expected)


def test_sectors_off_the_diagonal_and_sides_of_different_shapes(device):
    rows, columns = tw.Axis([2, 4], charges=[1, 2]), tw.Axis([2, 1], charges=[1, 0])
    axes, rule = (rows, tw.Axis([2]), columns), tw.Rule((1, 0, -1), 1)
    a = tw.random((6, 2, 3), tiles=axes, rule=rule, device=device)
    inverse = tw.linalg.inv(a, rows=0)
    close(as_matrix(inverse, 2), np.linalg.inv(as_matrix(a, 1)))
    assert inverse.rule == tw.Rule((0, 1, -1), -1)


def test_bad_scaling_is_not_taken_for_singularity(tuned_device):
    a = np.array([[1e-30, 2e-60], [3e30, 4.0]])
    found = tw.linalg.inv(tw.asarray(a, device=tuned_device)).to_numpy()
    np.testing.assert_allclose(found, [[-2e30, 1e-30], [1.5e60, -0.5]], rtol=1e-14)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
@pytest.mark.parametrize("n", [2, 3, 5, 40])
def test_a_matrix_that_is_singular_but_for_rounding_is_refused(tuned_device, dtype, n):
    for seed in SEEDS:
        left, right = noise(np.random.default_rng(seed), (2, n, n - 1), dtype == np.complex128)
        with pytest.raises(tw.linalg.LinAlgError, match="singular"):
            tw.linalg.inv(tw.asarray(left @ right.T, dtype, device=tuned_device))
