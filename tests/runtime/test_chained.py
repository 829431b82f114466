"""Statements on symmetric arrays that run again and again, and so become one native call."""

from unittest import mock

import numpy as np
import pytest

import tilewise as tw
from support.scale import SCALE
from support.signed_groups import AXES, check, random_array, random_generators, summed_over
from tilewise.runtime.chained import Chained

RUNS = 6


@pytest.fixture
def chained():
    with mock.patch.object(Chained, "run", autospec=True, side_effect=Chained.run) as run:
        yield run


def statements(A, B, X, R, factor, own, other):
    """New results, targets that are written in place, and a number."""
    product, swapped = tw.Array(), tw.Array()
    product[own] = factor * A[own.replace("a", "z")] * X["z,a"] + B[own]
    swapped[own] = (A[own] * B[other]).antisymmetrize("a,b")
    R[own] += factor * A[own] - 3 * B[own]
    B[own] = A[own] - B[own]
    return [product, swapped, R, B], A[own].dot(B[other])


@pytest.mark.parametrize("seed", range(6 * SCALE))
def test_later_runs_give_the_right_values_and_the_bits_of_the_first(seed):
    rng = np.random.default_rng(seed)
    rank, axis = int(rng.integers(2, 5)), AXES[rng.integers(4)]
    generators, order = random_generators(rng, rank), rng.permutation(rank)
    own, other = ",".join("abcd"[:rank]), ",".join("abcd"[n] for n in order)
    likes = [random_array(rng, rank, axis, generators) for _ in range(3)]
    likes.append(random_array(rng, 2, axis))

    def inputs(number):
        """Copies inherit their symmetry, so they are never checked."""
        for n, (array, values) in enumerate(likes):
            yield array * (scale := np.sqrt(2 + number + 7 * n)), values * scale

    def run(number, factor):
        (A, a), (B, b), (R, r), (X, x) = inputs(number)
        arrays, dot = statements(A, B, X, R, factor, own, other)
        both = a * b.transpose(np.argsort(order))
        expected = factor * np.tensordot(x, a, (0, 0)) + b, both - both.swapaxes(0, 1)
        for array, values in zip(arrays, [*expected, r + factor * a - 3 * b, a - b], strict=True):
            check(array, values)
        assert dot == pytest.approx((a * (a - b).transpose(np.argsort(order))).sum(), abs=1e-6)
        return [dot, *(array.to_numpy().tobytes() for array in arrays)]

    first, *_ = [run(number, 0.3) for number in range(RUNS)]
    assert run(0, 0.3) == first
    for factor in (0.7, 3, 0.0, 0.3):
        run(1, factor)


def test_a_declared_target_still_refuses_values_without_its_symmetry():
    x = np.random.default_rng(0).normal(size=(5, 5))
    S = tw.asarray(x + x.T, symmetric=[(0, 1)])
    for n in range(RUNS):
        S["i,j"] = tw.asarray(n * (x + x.T))["i,j"]
    with pytest.raises(tw.InvalidError, match="not symmetric"):
        S["i,j"] = tw.asarray(x)["i,j"]


def test_numbers_count_by_their_bits():
    S = 1 * tw.ones((3, 3), symmetric=[(0, 1)])
    for zero in [0.0] * RUNS + [-0.0] * RUNS:
        assert (np.signbit((S * zero).to_numpy()) == np.signbit(zero)).all()
    with pytest.raises(tw.InvalidError, match="does not fit"):
        (S["i,j"] * 10**5000).evaluate("i,j")


def test_operands_that_overlapped_at_first_need_not_later():
    x = np.random.default_rng(0).normal(size=(20, 5))
    s = summed_over(x[:5], [((1, 0), 1)])
    S, X = tw.asarray(s, symmetric=[(0, 1)]), tw.asarray(x)
    for start in [2] * RUNS + [9, 1, 3] + [9] * RUNS + [2]:
        found = tw.einsum("ij,jk,lk->il", S, X[:5], X[start : start + 5])
        check(found, s @ x[:5] @ x[start : start + 5].T)


def test_a_profile_and_a_threshold_see_a_statement_that_was_chained(chained):
    x = np.random.default_rng(0).normal(size=(6, 6))
    S = tw.asarray(1e-3 * (x + x.T), tiles=2, symmetric=[(0, 1)])
    for _ in range(RUNS):
        check(S @ S, 1e-6 * (x + x.T) @ (x + x.T))
    assert chained.called
    with tw.profile() as profile:
        S @ S
    assert profile.statements[0].kernels
    with tw.options(threshold=1.0):
        assert not (S @ S).to_numpy().any()
