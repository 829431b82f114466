"""Patterns, masks, absent tiles beside NaN, and screening."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw


def blocky(pattern, device, edge=4, seed=0):
    values = np.kron(pattern, np.ones((edge, edge)))
    values *= np.random.default_rng(seed).uniform(1, 2, values.shape)
    return tw.asarray(values, tiles=edge, sparse=True, device=device), values


def new(expression, names="i,j"):
    result = tw.Array()
    result[names] = expression
    return result


def test_the_result_stores_exactly_the_tiles_that_can_be_nonzero(device):
    p, q, r = np.random.default_rng(1).random((3, 12, 12)) < 0.15
    (A, a), (B, b), (S, s) = (blocky(pattern, device) for pattern in (p, q, r))
    product = A["i,k"] * B["k,j"]
    for expression, pattern, values in [
        (product, p @ q, a @ b),
        (A["i,j"] + B["j,i"], p | q.T, a + b.T),
        (A["i,j"] * B["i,j"], p & q, a * b),
        (product.mask(S["i,j"]), (p @ q) & r, a @ b * (s != 0)),
    ]:
        result = new(expression)
        assert (result.stored_tiles, result.nbytes) == (pattern.sum(), pattern.sum() * 16 * 8)
        assert_allclose(result.to_numpy(), values)
    pairs = p.astype(int) @ q
    assert product.explain("i,j").flops == 2 * 4**3 * pairs.sum()
    assert product.mask(S["i,j"]).explain("i,j").flops == 2 * 4**3 * pairs[r].sum()


def test_masks_and_sparse_factors_limit_dense_products(device):
    S, s = blocky(np.eye(8), device)
    D = tw.random((32, 32), device=device)
    d, product = D.to_numpy(), D["i,k"] * D["k,j"]
    assert product.mask(S["i,j"]).explain("i,j").flops == 2 * 8 * 16 * 32
    assert (S["i,j"] * product).explain("i,j").flops == 2 * 8 * 16 * 32 + 8 * 16
    assert_allclose(new(S["i,j"] * product).to_numpy(), s * (d @ d))


def test_an_absent_tile_times_anything_is_zero(device):
    S, s = blocky(np.diag([1, 0]), device)
    N = tw.full((8, 8), np.nan, device=device)
    for expression in (S["i,j"] * N["i,j"], np.nan * S["i,j"], S["i,j"] / N["i,j"]):
        assert_array_equal(new(expression).to_numpy(), np.where(s != 0, np.nan, 0))
    assert_array_equal(new(S["i,k"] * N["k,j"]).to_numpy()[4:], 0)
    assert_array_equal(new(S["i,j"] * N["i,j"] + 1).to_numpy()[4:], 1)
    assert_array_equal(new(S["i,j"] / S["i,j"]).to_numpy(), s != 0)
    assert_array_equal(new(1 / S["i,j"]).to_numpy()[4:], np.inf)


def test_many_sparse_terms(device):
    patterns = np.random.default_rng(2).random((9, 5, 5)) < 0.3
    arrays, values = zip(*(blocky(pattern, device, 2) for pattern in patterns), strict=True)
    assert_allclose(new(sum(A["i,j"] for A in arrays)).to_numpy(), sum(values))


def test_screening_skips_small_work_and_bounds_it(device):
    distance = np.abs(np.subtract.outer(range(10), range(10)))
    A, a = blocky(10.0**-distance, device)
    exact = (A["i,k"] * A["k,j"]).explain("i,j").flops
    with tw.options(threshold=1e-3):
        assert (A["i,k"] * A["k,j"]).explain("i,j").flops < exact / 2
        square, cube = new(A["i,k"] * A["k,j"]), new(A["i,k"] * A["k,l"] * A["l,j"])
        scaled = new(1e-2 * A["i,j"])
    for result, values in ((square, a @ a), (cube, a @ a @ a), (scaled, 1e-2 * a)):
        error = np.linalg.norm(result.to_numpy() - values)
        assert result.stored_tiles < 100
        assert 0 < error <= result.screening_error < 50 * error
    square["i,j"] = A["i,j"]
    assert square.screening_error == 0


def test_screening_follows_new_values():
    values = np.full((4, 4), 1e-9)
    shared, own = tw.asarray(values, tiles=2, copy=False), tw.asarray(values, tiles=2, sparse=True)
    with tw.options(threshold=1e-6):
        assert new(shared["i,k"] * own["k,j"]).stored_tiles == 0
        values[:] = 1e9
        assert new(shared["i,k"] * own["k,j"]).stored_tiles == 4
        own.blocks[0, 0]["i,j"] = 1.0
        assert new(own["i,j"]).stored_tiles == 1
        own["i,j"] += 1.0
        assert new(own["i,j"]).stored_tiles == 4


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_nan_and_infinity_are_never_screened_away(device, special):
    tiny = np.full((4, 4), 1e-200)
    T = tw.asarray(tiny, tiles=2, sparse=True, device=device)
    tiny[0, 0] = special
    N = tw.asarray(tiny, tiles=2, sparse=True, device=device)
    with tw.options(threshold=1.0):
        assert_array_equal(new(N["i,k"] * T["k,j"]).to_numpy()[0], special)
        assert_array_equal(new(N["i,j"] + T["i,j"]).to_numpy()[0, 0], special)
        assert not np.isfinite(new(T["i,k"] * T["k,l"] * N["l,j"]).to_numpy()[:, 0]).any()


def test_an_update_keeps_the_small_tiles_of_its_target():
    C, c = blocky(np.array([[1e-9, 0], [0, 1]]), "cpu")
    A, a = blocky(np.array([[0, 1e-9], [1, 0]]), "cpu")
    with tw.options(threshold=1e-6):
        C["i,j"] += A["i,j"]
    assert_array_equal(C.to_numpy(), c + np.tril(a))
    assert C.screening_error == pytest.approx(np.linalg.norm(np.triu(a)))


def test_clearing_a_sparse_array_stores_nothing(device):
    S = tw.from_tiles(
        {(0, 0): np.ones((4, 4)), (1, 1): np.ones((4, 4))}, (10**6,) * 2, 4, device=device
    )
    S.blocks[0]["i,j"] = 0
    assert S.stored_tiles == 1
    S["i,j"] = 0.0
    assert (S.stored_tiles, S["i,j"].norm()) == (0, 0)
