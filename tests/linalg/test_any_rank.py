import numpy as np
import pytest
import scipy.linalg

import tilewise as tw
from support.linalg_cases import (
    SEEDS,
    allowed,
    as_matrix,
    block_diagonal,
    check_orthonormal,
    close,
    deficient,
    noise,
    rectangular,
    shape_of,
)

RANKS = pytest.mark.parametrize("made", [np.copy, deficient], ids=["whole", "deficient"])
CUTOFF = 1e-10


@pytest.mark.parametrize("seed", SEEDS)
@RANKS
def test_pinv_agrees_with_scipy(tuned_device, seed, made):
    A, split, a, _, columns = rectangular(seed, tuned_device, made)
    for limits in ({"rtol": CUTOFF}, {"rtol": 0.7}, {"atol": 1.0, "rtol": 0.1}):
        inverse, rank = tw.linalg.pinv(A, return_rank=True, **limits, **split)
        expected, count = scipy.linalg.pinv(a, return_rank=True, **limits)
        close(as_matrix(inverse, len(columns)), expected)
        assert rank == count and (inverse.rule is None) == (A.rule is None)


def test_the_cutoff_follows_the_largest_value_of_all_sectors(tuned_device):
    a = block_diagonal([np.ones((3, 2)), np.full((1, 2), 1e-17)], tuned_device)
    close(tw.linalg.pinv(a).to_numpy(), scipy.linalg.block_diag(np.ones((2, 3)) / 6, [[0], [0]]))
    assert tw.linalg.null_space(a).shape == (4, 3)
    assert tw.linalg.lstsq(a, tw.ones(4, device=tuned_device))[2] == 1


@pytest.mark.on_ranks
@pytest.mark.parametrize("seed", SEEDS)
@RANKS
def test_lstsq_agrees_with_scipy(tuned_device, seed, made):
    A, split, a, rows, columns = rectangular(seed, tuned_device, made)
    rng = np.random.default_rng(seed)
    for rest, sparse in (((), False), ((2, 2), bool(seed % 2))):
        b = noise(rng, shape_of(rows) + rest, seed % 5 == 0)
        B = tw.asarray(b, tiles=2, sparse=sparse, device=tuned_device)
        x, residues, rank, s = tw.linalg.lstsq(A, B, CUTOFF, **split)
        given = b.reshape(len(a), -1)
        expected = scipy.linalg.lstsq(a, given, CUTOFF)
        close(as_matrix(x, len(columns)), expected[0])
        close(np.sort(s.to_numpy())[::-1], expected[3][: s.size])
        assert rank == expected[2] and x.shape == shape_of(columns) + rest
        squares = (abs(a @ expected[0] - given) ** 2).sum(axis=0).reshape(rest)
        close(residues.to_numpy(), squares if len(a) > a.shape[1] == rank else [])


def test_lstsq_gives_a_charged_right_side_a_charged_solution(tuned_device):
    rng = np.random.default_rng(0)
    a = block_diagonal(
        [noise(rng, shape, False) for shape in [(4, 2), (3, 3), (2, 1)]], tuned_device
    )
    axes, rule = (a.axes[0], tw.Axis([2, 1], charges=[1, 2])), tw.Rule((1, -1), -1)
    b = noise(rng, (9, 3), True) * allowed(axes, rule)
    x, residues, *_ = tw.linalg.lstsq(a, tw.asarray(b, tiles=axes, rule=rule, device=tuned_device))
    expected = scipy.linalg.lstsq(a.to_numpy(), b)
    close(as_matrix(x, 1), expected[0])
    close(residues.to_numpy(), expected[1])
    assert x.rule == rule


@pytest.mark.parametrize("seed", SEEDS)
@RANKS
def test_null_space_agrees_with_scipy(tuned_device, seed, made):
    A, split, a, _, columns = rectangular(seed, tuned_device, made)
    N = tw.linalg.null_space(A, CUTOFF, **split)
    found, expected = as_matrix(N, len(columns)), scipy.linalg.null_space(a, CUTOFF)
    check_orthonormal(found)
    close(found @ found.conj().T, expected @ expected.conj().T)
    assert (N.rule is None) == (A.rule is None)
    if A.rule:  # its legs meet those of a with opposite signs
        assert N.rule.signs[:-1] == tuple(-A.rule.signs[n] for n in split.get("columns", [1]))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("side", ["right", "left"])
@RANKS
def test_polar_agrees_with_scipy(tuned_device, seed, made, side):
    A, split, a, rows, columns = rectangular(seed, tuned_device, made)
    U, P = tw.linalg.polar(A, side, **split)
    u, p = as_matrix(U, len(rows)), as_matrix(P, len(columns if side == "right" else rows))
    close(u @ p if side == "right" else p @ u, a)
    close(p, scipy.linalg.polar(a, side)[1])
    close(u @ u.conj().T @ u, u)
    if A.rule is None:
        check_orthonormal(u if len(u) >= len(u.T) else u.T)
    assert (U.rule is None) == (A.rule is None)


def test_polar_is_unitary_though_no_sector_is_square(device):
    a = tw.asarray(
        scipy.linalg.block_diag([[1, 2]], [[3], [4]], 0), tiles=1, sparse=True, device=device
    )
    u, p = tw.linalg.polar(a)
    check_orthonormal(u.to_numpy())
    close((u @ p).to_numpy(), a.to_numpy())


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 2)])
@pytest.mark.parametrize("sparse", [False, True])
def test_empty_and_zero_matrices(device, shape, sparse):
    a, (m, n) = tw.zeros(shape, tiles=2, sparse=sparse, device=device), shape
    close(tw.linalg.pinv(a).to_numpy(), np.zeros((n, m)))
    close(tw.linalg.lstsq(a, tw.ones(m, device=device))[0].to_numpy(), np.zeros(n))
    basis, (u, p) = tw.linalg.null_space(a).to_numpy(), tw.linalg.polar(a)
    close(basis @ basis.T, np.eye(n))
    close(p.to_numpy(), np.zeros((n, n)))
    close(scipy.linalg.svdvals(u.to_numpy()), np.ones(min(shape)))
    assert [x.shape for x in tw.linalg.lq(a)] == [shape, (n, n)]
