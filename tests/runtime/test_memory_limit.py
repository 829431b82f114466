"""Statements are sliced until their scratch fits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from expression_cases import SCALE, Generator, random_array


@pytest.mark.parametrize("batch", range(2 * SCALE))
def test_random_statements_agree_when_sliced(batch):
    sliced = 0
    for seed in range(30):
        generator = Generator([batch, seed, 7], ["float64"], "reference")
        names = generator.new_names(generator.rng.integers(0, 4))
        case, left = generator.expression(names, 2), ",".join(names)
        scratch = case.expression.explain(left).scratch
        target, before = random_array(generator.rng, case.over(names).shape, float, "reference")
        # Each scratch buffer takes at least 256 bytes, however finely it is sliced.
        with tw.options(memory_limit=max(scratch // 2, 1536), threshold=1e-9 * (seed % 2)):
            try:
                target[left] += case.expression
            except tw.TooLargeError:
                assert_array_equal(target.to_numpy(), before)
                continue
        sliced += scratch > 1536
        assert_allclose(target.to_numpy(), before + case.over(names), atol=1e-9)
    assert sliced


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
    refusal = pytest.raises(tw.TooLargeError, match=r"needs [\d,]+ bytes.* leaves 8 free")
    with tw.options(memory_limit=8), refusal:
        C["i,j"] = A["i,j"] + A["i,k"] * A["k,l"] * A["l,j"]
    assert not C.to_numpy().any()
