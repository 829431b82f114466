"""The planner sees stored tiles, elementwise factors, repeats and transposes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw

RNG = np.random.default_rng(0)


def test_factors_are_ordered_by_the_work_on_stored_tiles():
    x, d = RNG.normal(size=(128, 256)), np.kron(np.eye(16), RNG.normal(size=(16, 16)))
    X, D = tw.asarray(x), tw.asarray(d, tiles=16, sparse=True)
    assert tw.explain("ij,jk,kl->il", X, D, D).flops == 2 * 256 * 16 * (16 + 128)
    assert_allclose(tw.einsum("ij,jk,kl->il", X, D, D).to_numpy(), x @ d @ d, atol=1e-10)


@pytest.mark.parametrize("brackets", ["l*w*r", "l*(w*r)", "(l*r)*w", "w*(-l*-r)"])
def test_an_elementwise_factor_goes_where_it_is_cheapest(brackets):
    x, gaps = RNG.normal(size=(40, 5, 12)), RNG.random((5, 12))
    L, d = tw.asarray(x), tw.asarray(gaps)["i,a"]
    product = eval(brackets, {"l": L["P,i,a"], "r": L["Q,i,a"], "w": d / (d**2 + 0.25)})
    assert product.explain("P,Q").scratch <= 2 * L.nbytes
    expected = np.einsum("pia,ia,qia", x, gaps / (gaps**2 + 0.25), x)
    assert_allclose(product.evaluate("P,Q").to_numpy(), expected, atol=1e-12)


def test_a_repeated_part_is_computed_once(device):
    a, b = RNG.normal(size=(2, 24, 24))
    A, B = (tw.asarray(x, device=device) for x in (a, b))
    both = np.sin(A["i,k"] * B["k,j"]) + np.cos(A["j,l"] * B["l,i"])
    assert both.explain("i,j").flops < 1.5 * 2 * 24**3
    assert_allclose(both.evaluate("i,j").to_numpy(), np.sin(a @ b) + np.cos(a @ b).T, atol=1e-12)
    # Equal layouts in other memory are no repeat.
    other = np.sin(A["i,k"] * B["k,j"]) + np.cos(B["j,l"] * A["l,i"])
    assert_allclose(other.evaluate("i,j").to_numpy(), np.sin(a @ b) + np.cos(b @ a).T, atol=1e-12)


@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize("conjugate", [False, True])
def test_a_product_with_its_own_transpose_takes_about_half(device, dtype, conjugate):
    A = tw.random((650, 130), seed=1, dtype=dtype, device=device)
    a, right = A.to_numpy(), A["j,k"].conj() if conjugate else A["j,k"]
    whole = (A["i,k"] * A.copy()["j,k"]).explain("i,j").flops
    assert (A["i,k"] * right).explain("i,j").flops < 0.62 * whole
    C = tw.ones((650, 650), dtype, device=device)
    C["i,j"] += 2 * A["i,k"] * right
    assert_allclose(C.to_numpy(), 1 + 2 * a @ (a.conj() if conjugate else a).T, rtol=1e-12)


def recording(values, **keywords):
    asked = np.zeros(values.shape, int)

    def function(*box):
        asked[box] += 1
        return values[box]

    return tw.generated(function, values.shape, **keywords), asked


@pytest.mark.parametrize("per_tile", [False, True])
@pytest.mark.parametrize("view", ["G", "G.transpose(0, 2, 1)", "G[:, 4:, 4:]"])
def test_only_the_tiles_that_meet_stored_ones_are_generated(per_tile, view):
    g = RNG.normal(size=(6, 24, 24))
    G, asked = recording(g, tiles=(6, 4, 4), per_tile=per_tile)
    G, g = (eval(view, {"G": x}) for x in (G, g))
    d = np.kron(np.eye(len(g[0]) // 4, k=1), RNG.normal(size=(4, 4)))
    J = (G["P,m,n"] * tw.asarray(d, tiles=4, sparse=True)["m,n"]).evaluate("P")
    assert_allclose(J.to_numpy(), np.einsum("pmn,mn", g, d))
    assert_array_equal(eval(view, {"G": asked}), np.broadcast_to(d != 0, g.shape))


@pytest.mark.parametrize("view", ["G", "G.T", "G[4:, 2:]"])
def test_generated_tiles_are_screened_by_their_bounds(view):
    g = 0.05 ** abs(np.subtract.outer(np.arange(32), np.arange(32) - 2.0))
    bounds = np.linalg.norm(g.reshape(8, 4, 8, 4), axis=(1, 3))
    G, asked = recording(g, tiles=4, bounds=bounds, per_tile=True)
    G, g = (eval(view, {"G": x}) for x in (G, g))
    x = RNG.normal(size=g.shape[1])
    with tw.options(threshold=1e-7):
        y = (G["i,j"] * tw.asarray(x, tiles=4)["j"]).evaluate("i")
    assert 0 < np.linalg.norm(y.to_numpy() - g @ x) <= y.screening_error < 1e-6
    assert asked.sum() < 0.65 * g.size
    assert_allclose((G["i,j"] * tw.asarray(x)["j"]).evaluate("i").to_numpy(), g @ x, atol=1e-14)


@pytest.mark.parametrize("bounds", [np.ones((2, 3)), -np.ones((2, 2)), np.full((2, 2), np.nan)])
def test_bounds_that_make_no_sense_are_refused(bounds):
    with pytest.raises(tw.InvalidError, match="bounds"):
        tw.generated(np.zeros, (4, 4), tiles=2, bounds=bounds)


def decaying(rate, size=96, edge=4):
    tile = np.arange(size) // edge
    return RNG.normal(size=(size, size)) * rate ** abs(tile[:, None] - tile)


@pytest.mark.parametrize(("rate", "skips"), [(0.5, False), (1e-2, True)])
def test_a_large_product_is_screened_only_where_that_saves_enough(device, rate, skips):
    a = decaying(rate)
    A = tw.asarray(a, tiles=4, sparse=True)
    with tw.options(threshold=1e-8):
        C = A @ A
    assert (C.screening_error > 0, C.stored_tiles < 24 * 24) == (skips, skips)
    assert np.linalg.norm(C.to_numpy() - a @ a) <= C.screening_error + 1e-12


def test_screening_follows_the_values_the_scalars_and_the_threshold(device):
    A = tw.asarray(decaying(0.5), tiles=4, sparse=True)
    errors = []
    for rate, factor, threshold in [
        *((0.1, 1.0, 1e-6), (0.1, 1.0, 1e-6), (0.1, 1e9, 1e-6)),
        *((0.1, 1e9, 1e3), (0.9, 1e9, 1e3), (0.05, 1.0, 1e-6)),
    ]:
        A[...] = a = decaying(rate) if len(errors) in (0, 4, 5) else A.to_numpy()
        with tw.options(threshold=threshold):
            C = (factor * A["i,k"] * A["k,j"]).evaluate("i,j")
        errors.append(C.screening_error)
        assert np.linalg.norm(C.to_numpy() - factor * a @ a) <= errors[-1] + 1e-12 * factor
    assert errors[0] == errors[1] > 0 == errors[4]
