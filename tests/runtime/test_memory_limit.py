"""Statements are sliced until their scratch fits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilewise as tw
from support.expression_cases import Generator, random_array
from support.scale import SCALE
from tilewise.plan.lower import Lowering, lower
from tilewise.runtime import fit, launches


@pytest.mark.parametrize("batch", range(SCALE))
def test_random_statements_agree_however_they_are_sliced(batch, monkeypatch):
    rng = np.random.default_rng(batch)

    def lower_in_random_slices(statement):
        indices = rng.permutation(len(statement.names))[:3].tolist()
        slicing = {index: int(rng.integers(2, 4)) for index in indices}
        return slicing, lower(statement, slicing)

    monkeypatch.setattr(fit, "lean_plan", lower_in_random_slices)
    for seed in range(25):
        generator = Generator([batch, seed, 7], ["float64"], "reference")
        names = generator.new_names(rng.integers(0, 4))
        case, left = generator.expression(names, 2), ",".join(names)
        value = case.over(names)
        target, before = random_array(rng, value.shape, float, "reference")
        # A limit of its own keeps these plans from other tests.
        with tw.options(memory_limit=2**30 + 1, threshold=1e-9 * (seed % 2)):
            target[left] += case.expression
            if names and value.size:
                assert case.expression.min() == pytest.approx(value.min(), abs=1e-9)
        assert_allclose(target.to_numpy(), before + value, atol=1e-9)


def test_a_large_intermediate_is_sliced(device):
    rng = np.random.default_rng(0)
    v, t = rng.normal(size=(40,) * 4), rng.normal(size=(30, 40))
    V, T, R = tw.asarray(v, device=device), tw.asarray(t, device=device), tw.Array()
    ladder = V["a,b,c,d"] * T["i,c"] * T["j,d"]
    expected, limit = np.einsum("abcd,ic,jd->ijab", v, t, t, optimize=True), 2_000_000
    assert ladder.explain("i,j,a,b").scratch > 4 * limit
    with tw.options(memory_limit=limit, threads=2):
        assert ladder.explain("i,j,a,b").scratch <= limit
        R["i,j,a,b"] = ladder
        assert ladder.norm() == pytest.approx(np.linalg.norm(expected.ravel()))
        assert ladder.min() == pytest.approx(expected.min())
    assert_allclose(R.to_numpy(), expected, atol=1e-10)


def test_what_cannot_fit_is_refused_before_anything_is_written():
    A, C = tw.ones((50, 50)), tw.zeros((50, 50))
    refusal = pytest.raises(tw.TooLargeError, match="memory_limit")
    with tw.options(memory_limit=8), refusal:
        C["i,j"] = A["i,j"] + A["i,k"] * A["k,l"] * A["l,j"]
    assert not C.to_numpy().any()


@pytest.mark.parametrize("dtype", ["float64", "complex64", "float16"])
def test_slices_share_their_kernels(device, dtype, monkeypatch):
    rng, prepared, choose = np.random.default_rng(0), [], launches.choose_kernel
    a, b, c = (rng.integers(-1, 2, shape).astype(dtype) for shape in ((61, 3), (3, 59), (59, 3)))
    A, B, C, R = (tw.asarray(x, device=device) for x in (a, b, c, a))
    monkeypatch.setattr(launches, "choose_kernel", lambda *x: prepared.append(x) or choose(*x))
    monkeypatch.setattr(fit, "lean_plan", lambda x: (cut := {0: 12, 2: 2}, lower(x, cut)))
    with tw.options(memory_limit=2**30 + 2), tw.profile() as p:
        R["i,l"] += (abs(A["i,k"] * B["k,j"]) * C["j,l"]) + A["i,m"].sum("m")
    assert len(prepared) < 0.7 * len(p.statements[0].kernels)
    assert_allclose(R.to_numpy(), a + abs(a @ b) @ c + a.sum(axis=1)[:, None])


@pytest.mark.parametrize("limit", [1, 1000, 10_000])
def test_a_hopeless_limit_is_refused_without_planning_its_slices(limit, monkeypatch):
    M, products, multiply = tw.ones((1000, 1000), device="reference"), [], Lowering.multiply
    monkeypatch.setattr(Lowering, "multiply", lambda *x: products.append(1) or multiply(*x))
    with tw.options(memory_limit=limit), pytest.raises(tw.TooLargeError, match="memory_limit"):
        tw.einsum("ab,bc,cd,de,ef,fg", *[M] * 6)
    assert len(products) < 400
