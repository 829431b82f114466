"""Converged means the best roots, whatever the guesses: against exact diagonalisation."""

import numpy as np
import pytest

import tilewise as tw
from support.scale import SCALE
from support.solver_cases import KINDS, guesses, operator
from tilewise.solvers import ConvergenceError, davidson, eigs

N = 16


def problem(seed):
    rng = np.random.default_rng(seed)
    hermitian, complex_, roots = bool(rng.integers(2)), rng.integers(4) == 0, rng.integers(1, 4)
    matrix = operator(KINDS[seed % len(KINDS)], rng, N, hermitian, complex_)
    starts = [tw.asarray(guess) for guess in guesses(rng, matrix, roots)]
    return rng, matrix, rng.choice([1e-12, 1, 1e12]), hermitian, starts


@pytest.mark.parametrize("seed", {*range(16 * SCALE), 213})  # with a triple zero
def test_davidson_finds_the_lowest_roots(seed):
    rng, matrix, scale, hermitian, starts = problem(seed)
    A = tw.asarray(scale * matrix)
    diagonal = A.diagonal() if rng.integers(2) else None
    found = davidson(A, starts, hermitian=hermitian, diagonal=diagonal)
    exact = np.sort(np.linalg.eigvals(matrix).real)[: len(starts)]
    np.testing.assert_allclose(found.values.real / scale, exact, 0, 1e-4)


MULTIPLE_ROOTS, HURT_BY_BALANCING = (41, 113, 233, 397, 449, 905, 1313), (1057, 1357, 3693)


@pytest.mark.parametrize("seed", {*range(16 * SCALE), *MULTIPLE_ROOTS, *HURT_BY_BALANCING})
def test_eigs_finds_the_roots_at_each_end_from_one_guess(seed):
    _, matrix, scale, _, starts = problem(100 + seed)
    which = ["LM", "LR", "SR"][seed % 3]
    order = {"LM": lambda x: -abs(x), "LR": lambda x: -x.real, "SR": np.real}[which]
    found = eigs(tw.asarray(scale * matrix), starts[0], len(starts), which)
    values, exact = found.values / scale, np.sort(order(np.linalg.eigvals(matrix)))
    np.testing.assert_allclose(order(values), exact[: len(starts)], 1e-9, 1e-7)
    vectors = np.array([vector.to_numpy() for vector in found.vectors]).T
    np.testing.assert_allclose(matrix @ vectors, vectors * values, 0, 1e-9 * abs(matrix).max())
    assert np.linalg.svd(vectors).S.min() > 0.01


def test_without_exploring_the_guesses_decide():
    A, guess = tw.asarray(np.diag([1.0, 2, 3])), tw.asarray([0.0, 1, 0])
    assert davidson(A, guess, explore=False).values == 2 == eigs(A, guess, explore=False).values
    assert [*davidson(A, guess).values, *eigs(A, guess).values] == pytest.approx([1, 3])


def test_eigs_refuses_what_it_cannot_find():
    A = tw.random((N, N)) - 0.5
    with pytest.raises(ConvergenceError, match="eigs did not converge in 2"):
        eigs(A, tw.ones(N), max_iterations=2)
    for arguments, message in [
        ((A, tw.ones(N), 1, "SM"), "which is"),
        ((A, tw.zeros(N)), "zero or empty"),
        ((tw.zeros((0, 0)), tw.zeros(0)), "zero or empty"),
        ((tw.eye(2), tw.ones(2), 3), "span only 2"),
    ]:
        with pytest.raises(tw.InvalidError, match=message):
            eigs(*arguments)
