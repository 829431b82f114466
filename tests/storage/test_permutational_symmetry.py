"""Symmetric and antisymmetric groups of axes, and symmetrisers, against dense NumPy."""

import itertools
from math import comb, factorial

import numpy as np
import pytest

import tilewise as tw
from support.ranks import run_marked
from support.scale import SCALE
from support.signed_groups import (
    check,
    check_one_group,
    check_products,
    check_symmetrisers,
    shuffled,
    summed_over,
)

EDGES = (2, 0, 1, 3)


def permuted_sum(x, axes, sign):
    total = 0
    for order in itertools.permutations(range(len(axes))):
        where = np.arange(x.ndim)
        where[list(axes)] = np.array(axes)[list(order)]
        odd = np.linalg.det(np.eye(len(axes))[list(order)]) < 0
        total = total + (sign if odd else 1) * x.transpose(where)
    return total


def make(rng, rank, symmetric=(), antisymmetric=(), edges=EDGES, **options):
    x = rng.integers(-3, 4, (sum(edges),) * rank).astype(float)
    for groups, sign in ((symmetric, 1), (antisymmetric, -1)):
        for axes in groups:
            x = permuted_sum(x, axes, sign)
    array = tw.asarray(
        x, tiles=(edges,) * rank, symmetric=symmetric, antisymmetric=antisymmetric, **options
    )
    return array, x


@pytest.mark.slow
@pytest.mark.on_ranks
@pytest.mark.parametrize("check_seed", [check_products, check_one_group, check_symmetrisers])
def test_random_groups(check_seed, device):
    with tw.options(device=device):
        for seed in range((40 if device == "reference" else 6) * SCALE):
            check_seed(seed)


def test_a_proof_does_not_rename_indices_that_are_fused():
    with tw.options(device="reference"):
        A, a = make(np.random.default_rng(0), 4, (), [(0, 2), (1, 3)])
        assert (A["a,b,c,d"] + 1).dot(A["a,b,c,d"] + 2) == ((a + 1) * (a + 2)).sum()


@pytest.mark.on_ranks
def test_the_ladder_uses_unique_tiles_alone(device):
    rng, pairs = np.random.default_rng(0), [(0, 1), (2, 3)]
    (T, t), (V, v) = (make(rng, 4, (), pairs, (2,) * 8, device=device) for _ in range(2))
    assert V.stored_tiles == 36**2
    assert V.nbytes < 0.32 * v.nbytes
    ladder = T["i,j,c,d"] * V["a,b,c,d"]
    assert ladder.explain("i,j,a,b").flops < 0.19 * 2 * 16**6
    R = tw.Array()
    R["i,j,a,b"] = ladder
    R["i,j,a,b"] -= 0.5 * T["i,j,b,a"]
    assert (R.antisymmetric, R.symmetric) == (tuple(pairs), ())
    expected = np.einsum("ijcd,abcd->ijab", t, v, optimize=True) + 0.5 * t
    np.testing.assert_array_equal(R.to_numpy(), expected)
    np.testing.assert_array_equal(R.tile((3, 1, 0, 2)), expected[6:8, 2:4, 0:2, 4:6])
    assert R["i,j,a,b"].dot(T["j,i,a,b"]) == -(expected * t).sum()
    assert R["i,j,a,b"].norm() == pytest.approx(np.linalg.norm(expected))
    assert R["i,j,a,b"].max() == expected.max()


def test_symmetry_is_proved_through_sums_and_quotients():
    rng = np.random.default_rng(1)
    (V, v), (T, t) = make(rng, 4, (), [(0, 1), (2, 3)]), make(rng, 2)
    e = np.arange(1.0, 7)
    E = tw.asarray(e)
    R = tw.Array()
    R["i,j,a,b"] = (V["a,b,c,d"] * T["i,c"] * T["j,d"] + V["i,j,a,b"]) / (E["i"] + E["j"])
    assert R.antisymmetric == ((0, 1), (2, 3))
    expected = (np.einsum("abcd,ic,jd->ijab", v, t, t) + v) / (e[:, None] + e)[..., None, None]
    np.testing.assert_allclose(R.to_numpy(), expected)
    R["i,j,a,b"] += V["i,j,a,c"] * T["c,b"]  # inherited symmetry gives way
    assert R.antisymmetric == ((0, 1),)
    np.testing.assert_allclose(R.to_numpy(), expected + v @ t)


def test_a_declared_target_refuses_values_without_its_symmetry():
    rng = np.random.default_rng(2)
    (S, s), (X, x) = make(rng, 2, [(0, 1)]), make(rng, 2)
    with pytest.raises(tw.InvalidError, match="not symmetric in axes 0 and 1"):
        S["i,j"] += X["i,j"]
    with pytest.raises(tw.InvalidError, match="not symmetric in axes 0 and 1"):
        S.blocks[0, 2]["i,j"] = 1.0
    np.testing.assert_array_equal(S.to_numpy(), s)
    S["i,j"] += tw.asarray(x + x.T)["i,j"]
    np.testing.assert_array_equal(S.to_numpy(), s + x + x.T)
    # Rounding in terms that cancel is no lack of symmetry.
    big = tw.asarray((x + x.T) * (1 + 1e-16 * rng.integers(0, 4, x.shape)))
    S["i,j"] = big["i,j"] - tw.asarray(x + x.T)["i,j"]
    assert S.symmetric == ((0, 1),)
    assert S["i,j"].norm() < 1e-13
    S["i,j"] = 2.0
    np.testing.assert_array_equal(S.to_numpy(), np.full((6, 6), 2.0))
    S["i,j"] = 0
    assert S.stored_tiles == 0


@pytest.mark.one_process("it counts kernels or bytes, or reads a description")
@pytest.mark.on_ranks
def test_symmetrisers(device):
    rng = np.random.default_rng(3)
    (X, x), (F, f) = make(rng, 4, device=device), make(rng, 2, device=device)
    both = X["i,j,a,b"].antisymmetrize("i,j", "a,b")
    assert both.explain("i,j,a,b").flops < x.size
    R = tw.zeros(x.shape, tiles=X.axes, antisymmetric=[(0, 1), (2, 3)], device=device)
    R["i,j,a,b"] += both
    R["i,j,a,b"] -= 2 * (X["i,j,a,c"] * F["c,b"]).antisymmetrize("i,j").antisymmetrize("a,b")
    expected = permuted_sum(permuted_sum(x - 2 * x @ f, (0, 1), -1), (2, 3), -1)
    np.testing.assert_array_equal(R.to_numpy(), expected)
    result = tw.Array()
    result["k,i,j,l"] = (X["k,i,j,m"] * X["k,m,m,l"]).symmetrize("i,j,l")
    expected = permuted_sum(np.einsum("kijm,kmml->kijl", x, x), (1, 2, 3), 1)
    np.testing.assert_array_equal(result.to_numpy(), expected)
    assert (F["i,k"] * F["k,j"]).symmetrize("i,j").dot(F["i,j"]) == (f @ f * (f + f.T)).sum()


def test_constructors_and_copies_keep_the_groups():
    spin = tw.Axis((2, 1, 2, 1), charges=(1, 1, -1, -1))
    options = {"tiles": spin, "rule": tw.Rule((1, 1, -1, -1)), "antisymmetric": [(0, 1), (2, 3)]}
    A = tw.random((6,) * 4, 0, **options)
    a = A.to_numpy()
    whole = tw.random((6,) * 4, 0, tiles=spin, rule=options["rule"]).to_numpy()
    np.testing.assert_allclose(
        a, permuted_sum(permuted_sum(whole, (0, 1), -1), (2, 3), -1) / 4, atol=1e-15
    )
    sampled = tw.from_function(lambda *at: a[at], a.shape, **options)
    for other in (sampled, A.copy(), A.astype(complex), tw.asarray(A), A.to_device("reference")):
        assert (other.antisymmetric, other.rule) == (A.antisymmetric, A.rule)
        np.testing.assert_allclose(other.to_numpy(), a, atol=1e-15)
    assert tw.einsum("ijcd,cdab->ijab", A, A).rule is not None
    assert tw.asarray(A, sparse=False).antisymmetric == ()
    S = tw.from_tiles({(0, 1): np.ones((2, 2))}, (4, 4), 2, symmetric=(0, 1))
    np.testing.assert_array_equal(S.to_numpy(), np.kron([[0, 1], [1, 0]], np.ones((2, 2))))
    masked = tw.Array()
    masked["i,j"] = tw.ones((4, 4))["i,j"].mask(S["i,j"])
    np.testing.assert_array_equal(masked.to_numpy(), S.to_numpy())


def test_the_screening_error_covers_all_images():
    rng = np.random.default_rng(4)
    x = permuted_sum(rng.normal(size=(8, 8)) * 10.0 ** -np.add.outer(range(8), range(8)), (0, 1), 1)
    S, result = tw.asarray(x, tiles=2, symmetric=(0, 1)), tw.Array()
    with tw.options(threshold=1e-3):
        result["i,j"] = S["i,k"] * S["k,j"]
    assert result.symmetric == ((0, 1),)
    assert 0 < np.linalg.norm(result.to_numpy() - x @ x) <= result.screening_error


@pytest.mark.parametrize("tiles", [(6, 2, 1), (3, 3, 3), (2, 7)])
def test_a_screened_sum_over_a_symmetric_pair_counts_each_term_once(tiles):
    rng, small = np.random.default_rng(5), np.repeat([1, 1e-6], [tiles[0], 9 - tiles[0]])
    x, y = permuted_sum(rng.normal(size=(9, 9, 9)), (0, 1), 1) * small, rng.normal(size=(9, 9))
    S, Y = tw.asarray(x, tiles=[tiles] * 3, symmetric=(0, 1)), tw.asarray(y, tiles=[tiles] * 2)
    with tw.options(threshold=1e-2):
        result = tw.einsum("kli,kl->i", S, Y)
    error = np.linalg.norm(result.to_numpy() - np.einsum("kli,kl->i", x, y))
    assert 0 < error <= result.screening_error < 1e-2


@pytest.mark.parametrize(
    ("make_bad", "message"),
    [
        (lambda: tw.asarray([[1.0, 2], [3, 4]], symmetric=(0, 1)), "not symmetric"),
        (lambda: tw.ones((4, 4), tiles=2, antisymmetric=(0, 1)), "not antisymmetric"),
        (lambda: tw.zeros((4, 4), "uint8", antisymmetric=(0, 1)), "no negative values"),
        (lambda: tw.zeros((4, 4), tiles=(1, 2), symmetric=(0, 1)), "equal tiles"),
        (lambda: tw.zeros((2, 2, 2), symmetric=[(0, 1), (1, 2)]), "axis 1 stands twice"),
        (lambda: tw.zeros((2, 2), symmetric=(0, 2)), "of the 2 axes"),
        (lambda: tw.from_tiles({(1, 0): [[1.0]]}, (2, 2), 1, symmetric=(0, 1)), "only unique"),
        (lambda: tw.ones((2, 2))["i,j"].symmetrize("i"), "two or more"),
        (lambda: tw.ones((2, 2))["i,j"].antisymmetrize("i,k"), 'index "k"'),
        (lambda: tw.ones((2, 2), symmetric=(0, 1))["i,j,k"].norm(), "needs 2 index names"),
    ],
)
def test_misuse_is_refused(make_bad, message):
    with pytest.raises(tw.InvalidError, match=message):
        make_bad()


def test_a_quotient_by_an_antisymmetric_array_claims_no_symmetry():
    x = np.array([[0.0, 0, 2], [0, 0, 1], [-2, -1, 0]])
    result = 1 / tw.asarray(x, tiles=1, sparse=True, antisymmetric=(0, 1), device="reference")
    with np.errstate(divide="ignore"):
        np.testing.assert_array_equal(result.to_numpy(), 1 / x)


def test_an_antisymmetric_array_becomes_a_symmetric_one_of_booleans():
    x = np.array([[0.0, 0, 2], [0, 0, 1], [-2, -1, 0]])
    result = tw.asarray(x, tiles=1, antisymmetric=(0, 1), device="reference").astype(bool)
    assert result.symmetric == ((0, 1),)
    np.testing.assert_array_equal(result.to_numpy(), x != 0)


def test_what_screening_leaves_in_a_declared_target_is_symmetric():
    big, small = np.ones((4, 4)), np.triu(np.full((4, 4), 1e-3))
    with tw.options(device="reference", threshold=0.01):
        S = tw.zeros((4, 4), tiles=2, symmetric=(0, 1))
        X, Y = tw.asarray(big + small, tiles=2), tw.asarray(small.T, tiles=2, sparse=True)
        S["i,j"] = X["i,j"] + Y["i,j"]
    s = S.to_numpy()
    np.testing.assert_array_equal(s, s.T)
    assert 0 < np.linalg.norm(s - big - small - small.T) <= S.screening_error


def test_truncation_keeps_the_symmetry():
    x = np.array([[0.0, 1, 2], [-1, 0, 3], [-2, -3, 0]])
    A = tw.asarray(x, tiles=1, antisymmetric=(0, 1), device="reference").truncate(1.5)
    assert (A.antisymmetric, A.stored_tiles) == (((0, 1),), 2)
    np.testing.assert_array_equal(A.to_numpy(), x * (abs(x) > 1.5))


def test_a_banded_matrix_lists_only_its_own_tiles():
    n = 50_000  # its unique tiles would be past the limit of a pattern
    with tw.options(device="reference"):
        band = tw.eye(n, k=-1, tiles=1, sparse=True)
        few = tw.from_tiles({(0, 1): [[2.0]], (1, 2): [[3.0]]}, (n, n), 1, antisymmetric=(0, 1))
        square, declared = tw.Array(), tw.zeros((n, n), tiles=1, sparse=True, symmetric=(0, 1))
        square["i,j"] = few["i,k"] * few["k,j"]
        declared["i,j"] += 2 * square["i,j"]
        x = few[:4, :4].to_numpy()
        assert (square.symmetric, square.stored_tiles) == (((0, 1),), 4)
        np.testing.assert_array_equal(declared[:4, :4].to_numpy(), 2 * x @ x)
        assert few["i,j"].dot(band["i,j"]) == -5


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_integers_that_wrap_round_inherit_no_antisymmetry(dtype):
    x = np.array([[0, 125], [-3, 0]]).astype(dtype)
    with tw.options(device="reference"):
        X, S = tw.asarray(x, tiles=1), tw.ones((2, 2), dtype, tiles=1, symmetric=(0, 1))
        for factor in (S, S.astype(float)):
            C = tw.Array()
            C["i,j"] = factor["i,j"] * (X["i,j"] - X["j,i"])
            np.testing.assert_array_equal(C.copy().astype(float).to_numpy(), x - x.T)
        with pytest.raises(tw.InvalidError):
            tw.asarray(C, dtype, antisymmetric=(0, 1))


@pytest.mark.parametrize(("dtype", "kept"), [("u1", False), ("i1", False), ("i2", True)])
def test_a_cast_keeps_antisymmetry_only_if_the_type_has_the_negatives(dtype, kept):
    x = np.array([[0, 128], [-128, 0]])
    cast = tw.asarray(x, tiles=1, antisymmetric=(0, 1), device="reference").astype(dtype)
    assert bool(cast.antisymmetric) == kept
    np.testing.assert_array_equal(cast.astype(float).to_numpy(), x.astype(dtype))


EIGHTFOLD, PAIRS = [((1, 0, 2, 3), 1), ((2, 3, 0, 1), 1)], [(0, 1), (2, 3)]
TRIPLES, T3 = [(0, 1, 2), (3, 4, 5)], "i,j,k,a,b,c"


@pytest.mark.parametrize(
    ("shape", "symmetry", "independent"),
    [
        ((24,) * 4, {"symmetries": EIGHTFOLD}, comb(comb(25, 2) + 1, 2)),
        ((5, 5, 19, 19), {"symmetries": [((1, 0, 3, 2), 1)]}, comb(96, 2)),
        ((8, 8, 8, 20, 20, 20), {"antisymmetric": TRIPLES}, comb(8, 3) * comb(20, 3)),
        ((500, 500), {"symmetric": (0, 1)}, comb(501, 2)),
        ((31,) * 5, {"antisymmetric": range(5)}, comb(31, 5)),
        ((14,) * 10, {"antisymmetric": range(10)}, comb(14, 10)),
    ],
)
def test_an_array_takes_about_its_independent_elements(shape, symmetry, independent):
    A = tw.zeros(shape, device="reference", **symmetry)
    assert independent <= A.nbytes / 8 <= 1.1 * independent
    assert A[list("abcdefghij"[: len(shape)])].norm() == 0


@pytest.mark.on_ranks
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("tiles", [None, 4])
def test_a_large_group_is_opened_one_axis_at_a_time(tuned_device, sign, tiles):
    swaps = [((1, 0, 2, 3, 4), sign), ((1, 2, 3, 4, 0), 1)]
    x = np.random.default_rng(0).integers(-9, 9, (9,) * 5).astype(float)
    x = summed_over(x, swaps)
    with tw.options(device=tuned_device):
        X = tw.asarray(x, tiles=tiles, symmetries=swaps)
    check(X, x)
    check(X[1:, :8, 2:, 1:, :], x[1:, :8, 2:, 1:, :])


@pytest.mark.on_ranks
@pytest.mark.parametrize(
    "kind",
    [
        {"antisymmetric": (0, 1)},
        {"rule": tw.Rule((1, -1), 1)},
        {"rule": tw.Rule((1, -1), 1), "fermionic": True},
    ],
)
def test_adding_any_zero_keeps_rules_and_symmetry(device, kind):
    kind = dict(kind)
    axis = tw.Axis((2, 1), charges=(0, 1), fermionic=kind.pop("fermionic", False))
    A = tw.random(tiles=[axis] * 2, dtype="float32", device=device, **kind)
    a, own = A.to_numpy(), A["i,j"]
    pairs = [
        (sum([A, A]), 2 * a),
        (0 - A, -a),
        (0j + A, 0j + a),
        (A - np.float64(0), a - np.zeros(1)),
    ]
    terms = [(sum([own, own]), 2 * a), (0.0 + own, a), (own + 0, a), (own - 0.0, a)]
    for found, expected in pairs + [(x.evaluate("i,j"), y) for x, y in terms]:
        check(found, expected)
        assert (found.dtype, found.rule, found.symmetries) == (expected.dtype, A.rule, A.symmetries)


@pytest.mark.on_ranks
def test_a_total_charge_is_inferred_on_request(device):
    axis = tw.Axis((1, 0, 2, 1), charges=[(0, 0), (5, 0), (1, 1), (2, 0)], group="U1xZ2")
    rule, unknown = tw.Rule((1, -1), (-1, 1)), tw.Rule((1, -1), total=None)
    x = tw.random(tiles=[axis] * 2, rule=rule).to_numpy()
    A = tw.asarray(x + 1e-10, tiles=axis, rule=unknown, device=device)
    assert A.rule == rule
    check(A, x)
    assert tw.asarray(0 * x, tiles=axis, rule=unknown, device=device).rule == tw.Rule((1, -1))
    with pytest.raises(tw.InvalidError, match="the rule forbids tile"):
        tw.asarray(x + x.T, tiles=axis, rule=unknown, device=device)
    with pytest.raises(tw.InvalidError, match="needs a total"):
        tw.zeros(tiles=[axis] * 2, rule=unknown)


def test_rank_10_lists_no_group():
    vectors, names = np.random.default_rng(0).normal(size=(10, 11)), list("abcdefghij")
    with tw.options(device="reference"):
        wedge = tw.asarray(vectors[0])
        for n, vector in enumerate(vectors[1:], 1):
            product, wedge = wedge[names[:n]] * tw.asarray(vector)[names[n]], tw.Array()
            wedge[names[: n + 1]] = product.antisymmetrize(f"{','.join(names[:n])}/{names[n]}")
    assert (wedge.antisymmetric, wedge.nbytes) == ((tuple(range(10)),), 8 * 11)
    volume = np.linalg.det(vectors @ vectors.T)
    assert wedge[names].norm() ** 2 == pytest.approx(factorial(10) * volume)
    assert wedge[1, 0, 2, 3, 4, 5, 6, 7, 8, 9].item() == pytest.approx(
        -np.linalg.det(vectors[:, :10])
    )


@pytest.mark.one_process("it counts one process's kernels, tiles or bytes")
def test_sums_and_norms_read_the_packed_values_where_they_lie():
    with tw.options(device="reference"):
        A = tw.random((12,) * 4, antisymmetric=PAIRS)
        with tw.profile() as profile:
            A["i,j,a,b"].norm()
    assert "map" not in str(profile)
    assert (A["i,j,a,b"] - A["j,i,a,b"]).explain("i,j,a,b").flops <= 2 * 66**2


@pytest.mark.on_ranks
def test_a_large_symmetric_matrix_is_read_where_it_lies(device):
    rng = np.random.default_rng(0)
    (S, s), v = make(rng, 2, [(0, 1)], edges=(500, 330), device=device), rng.normal(size=830)
    V = tw.asarray(v, device=device)
    assert "unpack" not in (S["i,j"] * V["j"]).explain("i")
    check(S @ V, s @ v)
    check(scaled := S * V, s * v)
    assert scaled.tiles == S.tiles


@pytest.mark.on_ranks
@pytest.mark.parametrize("limit", [None, 600_000])
def test_triples_under_a_memory_limit(limit, device):
    with tw.options(device=device):
        t = tw.random((5, 5, 5, 12, 12, 12), 0, tiles=6, antisymmetric=TRIPLES)
        W, u, R = tw.random((5, 12, 12, 5), 1, tiles=4), tw.random((5, 12), 2), tw.zeros_like(t)
    whole, doubles = t.to_numpy(), tw.Array()
    with tw.options(memory_limit=limit):
        R[T3] = (W["m,a,e,i"] * t["m,j,k,e,b,c"]).antisymmetrize("i/j,k", "a/b,c")
        doubles["i,j,a,b"] = u["k,c"] * t[T3]
        largest = t[T3].max()
    x = np.einsum("maei,mjkebc->ijkabc", W.to_numpy(), whole, optimize=True)
    check(R, shuffled(shuffled(x, [[(0,)], [(1,), (2,)]], -1), [[(3,)], [(4,), (5,)]], -1))
    check(doubles, np.einsum("kc,ijkabc->ijab", u.to_numpy(), whole))
    assert (R.antisymmetric, R.tiles, largest) == (tuple(TRIPLES), t.tiles, whole.max())
    assert (doubles.antisymmetric, doubles.tiles[2]) == (tuple(PAIRS), (6, 6))


@pytest.mark.on_ranks
def test_symmetry_survives_where_it_holds(device):
    spaces = {"o": range(2), "v": range(2, 4)}
    axis = tw.Axis((1, 1, 2, 2), spaces=spaces, charges=(0, 1, 0, 1), group="Z2")
    G = tw.random(tiles=[axis] * 4, rule=tw.Rule((1,) * 4), symmetries=EIGHTFOLD, device=device)
    g = G.to_numpy()
    for same, x in (
        (sum([G, G]), 2 * g),
        (G - 0, g),
        (G.T, g.T),
        (-G / 2, -g / 2),
        (G.retile(1), g),
    ):
        check(same, x)
        assert (same.symmetries, same.rule) == (G.symmetries, G.rule)
    check(ovov := G.blocks["o", "v", "o", "v"], g[:2, 2:, :2, 2:])
    assert (ovov.symmetries, ovov.rule) == ((((2, 3, 0, 1), 1),), G.rule)
    assert G.blocks["o", "o", "v", "v"].symmetric == G[:2, :2, 2:, 2:].symmetric == tuple(PAIRS)
    assert G.retile((2, 2, 3, 3)).symmetric == tuple(PAIRS)
    assert G.retile(3).rule is None
    matrix, half = tw.fuse_axes(G, (0, 1), (2, 3)), tw.fuse_axes(G, (0, 1))
    assert (matrix.symmetric, half.symmetric) == (((0, 1),), ((1, 2),))
    check(back := tw.split_axis(half, 0, G.axes[:2]), g)
    assert (back.symmetric, back.rule) == (((2, 3),), G.rule)
    G.transpose(1, 0, 3, 2)["p,q,r,s"] *= 2
    check(G, 2 * g)


@pytest.mark.parametrize("charge", [1, 3])
def test_summing_a_leg_of_extent_1_moves_its_charge_into_the_total(charge):
    end, spin = tw.Axis((1,), charges=(charge,)), tw.Axis((1, 1), charges=(1, -1))
    A = tw.ones(tiles=(end, spin, tw.Axis((1, 1), charges=(0, 2))), rule=tw.Rule((1, 1, -1)))
    assert tw.einsum("asb->sb", A).rule == tw.Rule((1, -1), -charge)


@pytest.mark.on_ranks
def test_traced_functions_keep_and_make_symmetry(device):
    def step(t, W):
        R = tw.Array()
        R["i,j,a,b"] = (W["i,k,a,c"] * W["k,j,c,b"]).antisymmetrize("i,j", "a,b")
        R["i,j,a,b"] += t["i,j,c,d"] * t["c,d,a,b"]
        return R.transpose(2, 3, 0, 1), t.blocks[2:, 2:]["i,j,a,b"].norm()

    rng, traced = np.random.default_rng(0), tw.jit(step)
    for _ in range(3):
        given = make(rng, 4, (), PAIRS, device=device)[0], make(rng, 4, device=device)[0]
        (found, norm), (expected, expected_norm) = traced(*given), step(*given)
        check(found, expected.to_numpy())
        assert (found.antisymmetric, norm) == (tuple(PAIRS), pytest.approx(expected_norm))


def test_a_constructor_projects_away_what_its_tolerance_allows():
    x = np.array([[1, 1 + 1e-9], [1, 1.0]])
    np.testing.assert_array_equal(tw.asarray(x, symmetric=(0, 1)).to_numpy(), (x + x.T) / 2)
    with pytest.raises(tw.InvalidError, match="not symmetric"):
        tw.asarray(x, symmetric=(0, 1), tolerance=1e-12)


@pytest.mark.parametrize(
    ("symmetries", "message"),
    [
        ([((1, 2, 0), -1)], "contradict"),
        ([((1, 1, 0), 1)], "not a permutation"),
        ([((1, 0, 2), 2)], r"\+1 or -1"),
        ((1, 0, 2), "pairs of a permutation and a sign"),
        ([((1, 2, 0), 1)], r"not symmetric under \(1, 2, 0\)"),
    ],
)
def test_bad_generators_are_refused(symmetries, message):
    with pytest.raises(tw.InvalidError, match=message):
        tw.from_function(lambda i, j, k: i + 2.0 * j, (3, 3, 3), symmetries=symmetries)


@pytest.mark.parametrize("text", ["i/", "(i,j),k", "(i,j", "i,,j", "i/i", "(),()"])
def test_bad_symmetrisers_are_refused(text):
    with pytest.raises(tw.InvalidError):
        tw.ones((2, 2, 2))["i,j,k"].symmetrize(text)


@pytest.mark.on_ranks
def test_a_distribution_speaks_of_the_arrays_own_tiles():
    def owner(index):
        seen.append(index)
        return index[1] % tw.world().size

    if tw.get_options()["comm"] is None:
        pytest.skip("runs on the ranks that test_on_two_ranks starts")
    x, seen = np.add.outer(range(6), range(6)), []
    S = tw.asarray(x, tiles=2, symmetric=(0, 1), distribution=("cyclic", (2, 1)))
    check(S.redistribute(owner), x)
    assert set(seen) == set(itertools.combinations_with_replacement(range(3), 2))


@pytest.mark.slow
def test_on_two_ranks():
    run_marked(2, __file__)


def test_truncating_a_view_keeps_the_symmetry_that_a_copy_keeps(device):
    x = np.add.outer(np.arange(6.0), np.arange(6.0))
    view = tw.asarray(x, tiles=2, symmetric=(0, 1), device=device)[2:, 2:]
    for threshold in (0, 1e-3):
        result = view.truncate(threshold)
        assert result.symmetric == ((0, 1),)
        assert np.array_equal(result.to_numpy(), x[2:, 2:])


def test_a_broadcast_operand_is_not_written_out_whole():
    pairs = [((1, 0, 2, 4, 3, 5), 1), ((0, 2, 1, 3, 5, 4), 1)]
    x = tw.random((4,) * 3 + (12,) * 3, 0, tiles=[1] * 3 + [12] * 3, symmetries=pairs)
    d = 1 + tw.random((4, 12), 1)
    quotient = x["i,j,k,a,b,c"] / (d["i,a"] + d["j,b"] + d["k,c"])
    assert f"{x.size:,} elements" not in str(quotient.explain("i,j,k,a,b,c"))
    one, orders = np.ones((4, 4, 12, 12)), ("ijkabc", "jikbac", "kjicba")
    gaps = sum(np.einsum(f"ia,jkbc->{order}", d.to_numpy(), one) for order in orders)
    found = quotient.evaluate("i,j,k,a,b,c").to_numpy()
    np.testing.assert_allclose(found, x.to_numpy() / gaps)
