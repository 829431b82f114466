import numpy as np
import pytest
import scipy.linalg

import tilewise as tw
from support.linalg_cases import (
    SEEDS,
    as_matrix,
    check_orthonormal,
    close,
    deficient,
    rectangular,
    square,
)
from tilewise.structure.layout import packed_layout


@pytest.mark.on_ranks
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("full", [None, False, True])
def test_svd_agrees_with_scipy(tuned_device, seed, full):
    a, split, matrix, rows, _ = rectangular(seed, tuned_device)
    U, S, Vh = found = tw.linalg.svd(a, full, **split)
    u, s, vh = as_matrix(U, len(rows)), S.to_numpy(), as_matrix(Vh, 1)
    check_orthonormal(u)
    check_orthonormal(vh.T)
    close(u[:, : len(s)] * s @ vh[: len(s)], matrix)
    expected = scipy.linalg.svd(matrix, full is not False)
    close(s if a.rule is None else np.sort(s)[::-1], expected[1][: len(s)])
    if not full:
        close(tw.linalg.svd(a, compute_uv=False, **split).to_numpy(), s)
    if full or not (split or a.rule):
        assert [x.shape for x in (u, s, vh)] == [x.shape for x in expected]
    assert (U.rule is None) == (Vh.rule is None) == (a.rule is None)
    assert U.axes[:-1] == rows and U.device == S.device == a.device and found.discarded == 0


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("limits", [{"max_rank": 3}, {"max_discarded": 0.1, "sort": True}])
def test_truncation_keeps_the_largest_values_of_all_sectors(tuned_device, seed, limits):
    a, split, matrix, rows, _ = rectangular(seed, tuned_device)
    found = tw.linalg.svd(a, **limits, **split)
    s, exact = found.s.to_numpy(), scipy.linalg.svdvals(matrix)
    shares = np.cumsum(exact[::-1] ** 2)[::-1] / (np.sum(exact**2) or 1)
    rank = min(3, np.sum(exact > 1e-12)) if "max_rank" in limits else np.sum(shares > 0.1)
    close((s if "sort" in limits else np.sort(s)[::-1])[:rank], exact[:rank])
    assert len(s) == rank or (len(s) <= 3 and np.sort(s)[: len(s) - rank].max() < 1e-12)
    lost = as_matrix(found.U, len(rows)) * s @ as_matrix(found.Vh, 1) - matrix
    close(np.linalg.norm(lost) ** 2, found.discarded * np.sum(exact**2))


@pytest.mark.on_ranks
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mode", [None, "economic", "full"])
def test_qr_agrees_with_scipy(tuned_device, seed, mode):
    a, split, matrix, rows, _ = rectangular(seed, tuned_device)
    Q, R = tw.linalg.qr(a, mode=mode, **split)
    q, r = as_matrix(Q, len(rows)), as_matrix(R, 1)
    check_orthonormal(q)
    close(q @ r, matrix)
    assert a.rule or not np.tril(r, -1).any()
    assert (Q.rule is None) == (R.rule is None) == (a.rule is None)
    if mode == "full" or not (split or a.rule):
        assert [q.shape, r.shape] == [x.shape for x in scipy.linalg.qr(matrix, mode=mode or "full")]
    if mode is None:
        close(as_matrix(*tw.linalg.qr(a, mode="r", **split), 1), r)


def test_the_bond_has_a_tile_and_a_charge_for_each_sector(device):
    spin = tw.Axis([1, 1], charges=[1, -1])
    psi = tw.random((2,) * 4, tiles=[spin] * 4, rule=tw.Rule((1, 1, 1, 1)), device=device)
    U, s, Vh = tw.linalg.svd(psi, rows=(0, 2))
    assert U.axes[2] == s.axes[0] == Vh.axes[0] == tw.Axis([1, 2, 1], charges=[-2, 0, 2])
    assert (U.rule, Vh.rule) == (tw.Rule((1, 1, -1)), tw.Rule((1, 1, 1)))
    again = tw.Array()
    again["a,b,c,d"] = U["a,c,k"] * s["k"] * Vh["k,b,d"]
    assert again.rule == psi.rule and (again["a,b,c,d"] - psi["a,b,c,d"]).norm() < 1e-14


def test_sectors_are_never_joined_into_one_matrix():
    n, block = 200_000, np.array([[3.0, 0.0], [4.0, 5.0]])
    a = tw.from_tiles({(7, 90_000): block, (99_999, 1): 2 * block}, (n, n), 2)
    U, s, _ = tw.linalg.svd(a, rows=0)
    close(s.to_numpy(), np.sqrt([180, 45, 20, 5]))
    assert U.nbytes == 64


def test_one_layout_is_factorised_afresh_for_other_values_sides_and_ranks():
    axis = tw.Axis([2, 3, 2], charges=[-1, 0, 1])
    rule, rng = tw.Rule((1, 1, -1)), np.random.default_rng(0)
    allowed = tw.ones((7, 7, 7), tiles=axis, rule=rule).to_numpy()
    for rows, rank in [((0, 1), 4), ((0,), 4), ((1, 0), 4), ((0, 2), 4), ((0, 1), 2)] * 3:
        values = allowed * rng.standard_normal((7, 7, 7)) * rng.random(7)
        u, s, vh = tw.linalg.svd(
            tw.asarray(values, tiles=axis, rule=rule), rows=rows, max_rank=rank
        )
        matrix = np.moveaxis(values, rows, range(len(rows))).reshape(7 ** len(rows), -1)
        left, sizes, right = np.linalg.svd(matrix)
        found = u.to_numpy().reshape(-1, rank) * s.to_numpy() @ vh.to_numpy().reshape(rank, -1)
        np.testing.assert_allclose(found, left[:, :rank] * sizes[:rank] @ right[:rank], atol=1e-12)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mode", [None, "economic", "full"])
def test_lq_is_the_qr_of_the_transpose(tuned_device, seed, mode):
    a, split, matrix, rows, _ = rectangular(seed, tuned_device, deficient if seed % 5 else np.copy)
    L, Q = tw.linalg.lq(a, mode=mode, **split)
    low, q = as_matrix(L, len(rows)), as_matrix(Q, 1)
    check_orthonormal(q.T)
    close(low @ q, matrix)
    assert a.rule or not np.triu(low, 1).any()
    assert (Q.rule is None) == (L.rule is None) == (a.rule is None)
    if mode == "full" or not (split or a.rule):
        assert [q.T.shape, low.T.shape] == [
            x.shape for x in scipy.linalg.qr(matrix.T, mode=mode or "full")
        ]
    if mode is None:
        close(as_matrix(*tw.linalg.lq(a, mode="l", **split), len(rows)), low)


@pytest.mark.parametrize("seed", SEEDS)
def test_positive_triangles_are_choleskys(tuned_device, seed):
    A, split, a, rows, _ = square(seed, tuned_device)
    Q, R = tw.linalg.qr(A, positive=True, **split)
    q, r = as_matrix(Q, len(rows)), as_matrix(R, 1)
    close(q @ r, a)
    close(r[np.argsort((r != 0).argmax(axis=1))], scipy.linalg.cholesky(a.conj().T @ a))
    low = as_matrix(tw.linalg.lq(A, positive=True, **split)[0], len(rows))
    close(low[:, np.argsort((low != 0).argmax(axis=0))], np.linalg.cholesky(a @ a.conj().T))


def test_a_zero_on_the_diagonal_stays_zero_when_made_positive(tuned_device):
    q, r = tw.linalg.qr(tw.asarray([[0, -1j], [0, 0]], device=tuned_device), positive=True)
    check_orthonormal(q.to_numpy())
    close((q @ r).to_numpy(), [[0, -1j], [0, 0]])


@pytest.mark.parametrize("seed", SEEDS)
def test_factors_are_laid_out_as_any_new_array_is(seed):
    with tw.options(comm=None):
        array, split, *_ = rectangular(3 * seed + 2, "cpu")
    for factor in (*tw.linalg.svd(array, max_rank=2, **split)[::2], *tw.linalg.qr(array, **split)):
        layout = factor._contents().layout
        assert packed_layout(layout) is layout
