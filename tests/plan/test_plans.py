"""What plans do and leave undone, seen through ``explain``."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilewise as tw
from tilewise.plan import pair


@pytest.fixture(autouse=True)
def on_the_reference():
    with tw.options(device="reference"):
        yield


def test_factors_are_ordered_by_cost():
    M, v = tw.ones((100, 100)), tw.ones(100)
    plan = (M["i,j"] * M["j,k"] * M["k,l"] * v["l"]).explain("i")
    assert plan.flops == 3 * 2 * 100**2
    assert plan.flops == tw.explain("ij,jk,kl,l", M, M, M, v).flops
    assert all(word in plan for word in ("order", "kernel", "flops", "bytes", "traffic"))


def test_packed_pairs_are_multiplied_as_one_matrix_where_they_lie():
    pairs = {"antisymmetric": [(0, 1), (2, 3)]}
    t, V = (
        tw.random((8, 8, 32, 32), tiles=(2, 2, 8, 8), **pairs),
        tw.random((32,) * 4, tiles=8, **pairs),
    )
    plan = (t["i,j,c,d"] * V["a,b,c,d"]).explain("i,j,a,b")
    assert plan.flops < 1.01 * 2 * 28 * 496**2 and plan.scratch <= t.nbytes


def test_terms_go_straight_into_the_target():
    M, N = tw.ones((50, 50)), tw.ones((50, 50))
    plan = (2 * (M["i,k"] * M["k,j"] - M["k,i"] * N["j,k"] / 3) + M["j,i"]).explain("i,j")
    assert plan.kernels == ("numpy map", "numpy contract", "numpy contract")
    assert plan.scratch == 0


def test_elementwise_work_is_fused():
    R, e = tw.ones((4, 4, 6, 6)), tw.ones(4)
    f = tw.ones(6)
    plan = (R["i,j,a,b"] / (e["i"] + e["j"] - f["a"] - f["b"])).explain("i,j,a,b")
    assert (plan.kernels, plan.scratch) == (("numpy map",), 0)


def test_scratch_is_reused():
    M = tw.ones((64, 64))
    total = sum(M.copy()["i,k"] * M.copy()["k,l"] * M.copy()["l,j"] for _ in range(5))
    assert total.explain("i,j").scratch == M.nbytes


def test_a_statement_that_changes_nothing_launches_nothing():
    M = tw.ones((8, 8))
    assert tw.explain("ij->ij", M, out=M).kernels == ()
    assert M["i,j"].conj().explain("i,j").flops == 0


def test_a_fully_stored_sparse_array_is_multiplied_as_a_dense_one():
    S = tw.random((64, 64), tiles=4, sparse=True)
    assert tw.explain("ik,kj", S, S).kernels == ("numpy contract",)


def test_symmetry_sectors_merge_into_one_product_each():
    rng = np.random.default_rng(0)
    sizes = (2, 1, 3, 2)
    irrep = np.repeat(range(4), sizes)
    i, j, k, m = np.ix_(irrep, irrep, irrep, irrep)
    t, v = rng.normal(size=(2, 8, 8, 8, 8)) * (i ^ j ^ k ^ m == 0)
    T, V = (tw.asarray(x, tiles=(sizes,) * 4, sparse=True) for x in (t, v))
    for subscripts in ("ijcd,abcd->ijab", "icka,kbcj->ijab"):
        assert "4 pairs into 4 blocks" in tw.explain(subscripts, T, V)
        assert_allclose(tw.einsum(subscripts, T, V).to_numpy(), np.einsum(subscripts, t, v))


def test_pairs_are_right_across_panels(monkeypatch):
    monkeypatch.setattr(pair, "_PANEL", 16)
    rng = np.random.default_rng(5)
    a, b, s = rng.normal(size=(3, 30, 30)) * (rng.random((3, 30, 30)) < 0.3)
    A, B, S = (tw.asarray(x, tiles=1, sparse=True) for x in (a, b, s))
    C = tw.Array()
    C["i,j"] = (A["i,k"] * B["k,j"]).mask(S["i,j"])
    assert_allclose(C.to_numpy(), a @ b * (s != 0))
