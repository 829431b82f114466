"""Fermionic signs against dense NumPy and symmray, and what has no graded meaning."""

import pickle
from functools import reduce
from operator import mul

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from support.fermion_oracle import Dense, random_array, random_axis
from support.lazy_device import lazy_device
from support.ranks import run_marked

GROUPS = ["Z2", "U1", "U1xZ2"]
LEG = tw.Axis((2, 2), charges=(0, 1), group="Z2", fermionic=True)


def same(array, expected):
    assert_allclose(array.to_numpy(), getattr(expected, "values", expected), atol=1e-11)


def network(rng, count, group, **options):
    """Arrays with their names, and the free names. Some legs are traces, and some plain."""
    legs, free = [[] for _ in range(count)], []
    for name in "abcdefgh"[: rng.integers(count + 1, min(count + 4, 7) + 1)]:
        is_plain = rng.random() < 0.15
        axis = tw.Axis([2]) if is_plain else random_axis(rng, group)
        ends = rng.permutation([1, -1])[: 1 if len(free) < 3 and rng.random() < 0.4 else 2]
        free += [name] * (len(ends) == 1)
        for arrow in ends:
            legs[rng.integers(count)].append((name, axis, int(arrow) * (not is_plain)))
    arrays = []
    for n, own in enumerate(legs):
        if not any(arrow for *_, arrow in own):
            own.append(("wxyz"[n], random_axis(rng, group), 1))
            free.append("wxyz"[n])
        names, axes, arrows = zip(*(own[n] for n in rng.permutation(len(own))), strict=True)
        arrays.append((random_array(rng, axes, arrows, complex, **options), list(names)))
    return arrays, rng.permutation(free).tolist()


def dense_product(factors, free):
    return reduce(mul, (factor.traced() for factor in factors)).ordered(free)


def check_network(seed, **options):
    rng = np.random.default_rng(seed)
    arrays, free = network(rng, 1 + seed % 4, GROUPS[seed % 3], **options)
    expected = dense_product([Dense.of(*pair) for pair in arrays], free)
    text = ",".join("".join(names) for _, names in arrays) + "->" + "".join(free)
    found = tw.einsum(text, *(array for array, _ in arrays))
    same(found, expected)
    assert not any(expected.arrows) or list(found.rule.signs) == expected.arrows
    product = reduce(mul, (array[names] for array, names in arrays))
    same((2 * product.conj()).evaluate(free), 2 * expected.conj().values)
    each = reduce(mul, (array[names].conj() for array, names in arrays))
    same(each.evaluate(free), dense_product([Dense.of(*x).conj() for x in arrays], free))
    return text, [array for array, _ in arrays], expected


@pytest.mark.on_ranks
@pytest.mark.parametrize("seed", range(36))
def test_random_networks(device, seed):
    check_network(seed)


@pytest.mark.on_ranks
@pytest.mark.parametrize("seed", range(40, 46))
def test_random_networks_under_jit(device, seed):
    text, arrays, expected = check_network(seed)
    same(tw.jit(lambda x, *xs: x * tw.einsum(text, *xs))(3.0, *arrays), 3 * expected.values)


@pytest.mark.slow
@pytest.mark.on_ranks
@pytest.mark.parametrize("seed", range(30))
def test_pairs_with_many_tiles_of_each_charge(tuned_device, seed):
    check_pair(seed, tuned_device)


@pytest.mark.parametrize("seed", range(30))
def test_pairs_on_a_device_that_takes_tables(seed, plain_options):
    check_pair(seed, lazy_device().device)


def check_pair(seed, device):
    """The native planner merges some of these into sectors, and leaves others where they lie."""
    rng = np.random.default_rng(seed)
    dtype = ("float64", "complex128", "float32")[seed % 3]
    group, longest = ("Z2", "U1")[seed % 2], rng.choice([2, 5])
    legs = {}
    for name in "abcde":
        sizes = rng.integers(0, longest + 1, rng.integers(1, 5))
        sizes[0] += 1
        charges = rng.integers(0, 2 + seed % 2, len(sizes))
        legs[name] = tw.Axis(sizes, charges=charges, group=group, fermionic=True)
    arrows = dict(zip(legs, rng.choice([1, -1], 5).tolist(), strict=True))
    start, stop = sorted(rng.integers(1, 5, 2))
    factors, dense = [], []
    for turn, own in ((1, "abcde"[:stop]), (-1, "abcde"[start:])):
        names, conj = rng.permutation(list(own)).tolist(), rng.choice([1, -1])
        signs = [turn * conj * arrows[name] for name in names]
        X = random_array(rng, [legs[name] for name in names], signs, dtype, device=device)
        factors.append(X[names].conj() if conj < 0 else X[names])
        dense.append(Dense.of(X, names).conj() if conj < 0 else Dense.of(X, names))
    free = rng.permutation([*"abcde"[:start], *"abcde"[stop:]]).tolist()
    expected, product = dense_product(dense, free), factors[0] * factors[1]
    C = product.evaluate(free)
    assert C.rule == (2 * product).evaluate(free).rule
    assert_allclose(C.to_numpy(), expected.values, atol=1e-4 if seed % 3 == 2 else 1e-11)
    C *= 0.5
    C[free] = product
    assert_allclose(C.to_numpy(), expected.values, atol=1e-4 if seed % 3 == 2 else 1e-11)


def test_the_signs_of_a_small_product_cost_nothing(plain_options):
    plain = tw.Axis(LEG.sizes, charges=LEG.charges, group="Z2")
    with tw.options(device="cpu", comm=None):
        A, B = (tw.ones(tiles=[x] * 4, rule=tw.Rule((1, 1, -1, -1))) for x in (LEG, plain))
        signed, unsigned = (tw.explain("aibj,bcad->djci", X, X) for X in (A, B))
    assert (signed.flops, signed.bytes) == (unsigned.flops, unsigned.bytes)


@pytest.mark.on_ranks
@pytest.mark.parametrize("seed", range(24))
def test_any_path_gives_the_same_values(device, seed):
    rng = np.random.default_rng(seed)
    arrays, free = network(rng, 3 + seed % 2, GROUPS[seed % 3])
    factors = [Dense.of(*pair) for pair in arrays]
    for host in rng.integers(len(arrays), size=rng.integers(3)):
        (array, names), own = arrays[host], factors[host]
        weights = rng.random(array.shape[-1])
        factors[host] = own._replace(values=own.values * weights)
        arrays.append((tw.asarray(weights), names[-1:]))
    text = ",".join("".join(names) for _, names in arrays) + "->" + "".join(free)
    path, left = [], len(arrays)
    while left > 1:
        path.append(tuple(rng.permutation(left)[: rng.integers(1, 4)].tolist()))
        left -= len(path[-1]) - 1
    found = tw.einsum(text, *(array for array, _ in arrays), optimize=path)
    same(found, dense_product(factors, free))


@pytest.mark.parametrize(
    ("subscripts", "path"),
    [
        ("ij,jk,kl->il", [(0,), (0, 1), (0, 1)]),
        ("ij,jk,kl,k->il", [(0, 3), (0, 1), (0, 1)]),
        ("ij,jk,kl,lm->im", [(1, 2, 3), (0, 1)]),
    ],
)
def test_a_path_is_followed_whatever_its_steps(subscripts, path):
    wide = tw.Axis((20, 20), charges=(0, 1), group="Z2", fermionic=True)
    terms = subscripts.split("->")[0].split(",")
    arrays = [
        tw.ones(tiles=[LEG if term == "ij" else wide, wide], rule=tw.Rule((1, -1)))
        if len(term) == 2
        else tw.ones(40)
        for term in terms
    ]
    # The path multiplies the large matrices first, which the library never would.
    given, own = (tw.explain(subscripts, *arrays, optimize=x).flops for x in (path, True))
    assert given >= 2 * 2 * 20**3 > own


@pytest.mark.parametrize("seed", range(8))
def test_against_symmray(seed):
    symmray, rng = pytest.importorskip("symmray"), np.random.default_rng(seed)
    axes, arrows = [random_axis(rng, "Z2") for _ in range(6)], rng.choice([1, -1], 6).tolist()
    A = tw.random(tiles=axes[:4], rule=tw.Rule(arrows[:4]), dtype=complex, seed=1)
    turned = [arrows[4], -arrows[3], arrows[5], -arrows[1]]
    B = tw.random(tiles=[axes[n] for n in (4, 3, 5, 1)], rule=tw.Rule(turned), seed=2)

    def theirs(array):
        maps = [np.repeat(axis.charges, axis.sizes).tolist() for axis in array.axes]
        duals = [sign < 0 for sign in array.rule.signs]
        return symmray.Z2FermionicArray.from_dense(array.to_numpy(), maps, duals)

    a, b, order = theirs(A), theirs(B), tuple(rng.permutation(4).tolist())
    pairs = ((3, 1), (1, 3))
    same(tw.tensordot(A, B, pairs), symmray.tensordot(a, b, pairs).to_dense())
    same(A.transpose(order), a.transpose(order).to_dense())
    same(A.conj(), a.conj().to_dense())


@pytest.mark.on_ranks
def test_sums_vectors_and_twists(device):
    rng = np.random.default_rng(0)
    A = tw.random(tiles=[LEG] * 3, rule=tw.Rule((1, 1, -1), 1), seed=1)
    B = tw.random(tiles=[LEG] * 2, rule=tw.Rule((1, -1), 1), seed=2)
    s = tw.asarray(rng.random(4), tiles=LEG)
    a, b = Dense.of(A, "ijk"), Dense.of(B, "kl")
    both = a._replace(values=a.values - Dense.of(A, "jik").ordered("ijk").values)
    scaled = both._replace(values=both.values * s.to_numpy())
    expected = (b._replace(names=["m", "j"]) * (scaled * b)).ordered("lim")
    product = B["m,j"] * (A["i,j,k"] - A["j,i,k"]) * s["k"] * B["k,l"]
    C = product.evaluate("l,i,m")
    same(C, expected)
    C["l,i,m"] += product
    same(C, 2 * expected.values)
    same(A["i,j,k"].twist("j").evaluate("i,j,k"), a.values * (-1) ** a.parity(1))
    assert A["i,j,k"].twist("j").norm() == pytest.approx(np.linalg.norm(a.values))
    assert product.explain("l,i,m").flops > 0


@pytest.mark.on_ranks
def test_norms_and_inner_products_have_no_signs(device):
    A, B = (
        tw.random(tiles=[LEG] * 4, rule=tw.Rule((1, -1, -1, 1)), dtype=complex, seed=n)
        for n in (1, 2)
    )
    a, b = A.to_numpy(), B.to_numpy()
    assert A["i,j,k,l"].inner(B["i,j,k,l"]) == pytest.approx(np.vdot(a, b))
    assert complex(tw.vdot(A, B)) == pytest.approx(np.vdot(a, b))
    turned = Dense.of(B, "ikjl").ordered("ijkl").values
    assert A["i,j,k,l"].inner(B["i,k,j,l"]) == pytest.approx(np.vdot(a, turned))
    assert (A["i,j,k,l"] - B["i,k,j,l"]).norm() == pytest.approx(np.linalg.norm(a - turned))
    assert float(tw.linalg.norm(A)) == pytest.approx(np.linalg.norm(a))
    assert float(abs(A).max()) == pytest.approx(abs(a).max())
    assert tw.allclose(A, A.copy()) and not tw.allclose(A, B)
    graded = (Dense.of(A, "ijkl").conj() * Dense.of(B, "ijkl")).values
    assert A["i,j,k,l"].conj().dot(B["i,j,k,l"]) == pytest.approx(graded)
    same((A + B) / 2, (a + b) / 2)
    assert (A + B).rule == A.rule


@pytest.mark.on_ranks
@pytest.mark.parametrize("seed", range(9))
def test_fused_legs_contract_as_their_parts_do(device, seed):
    rng = np.random.default_rng(seed)
    axes, arrows = [random_axis(rng, GROUPS[seed % 3]) for _ in range(4)], rng.choice([1, -1], 4)
    A, B = (random_array(rng, axes, (turn * arrows).tolist()) for turn in (1, -1))
    F, G = (tw.fuse_axes(X, (1, 3, 0)) for X in (A, B))
    same(tw.einsum("ak,al->kl", F, G), tw.einsum("abkc,ablc->kl", A, B).to_numpy())
    back = tw.split_axis(F, 0, [axes[n] for n in (1, 3, 0)])
    same(back, Dense.of(A, "abcd").ordered("bdac"))
    assert back.rule == A.transpose(1, 3, 0, 2).rule


@pytest.mark.on_ranks
@pytest.mark.parametrize("seed", range(6))
def test_factors_give_the_array_back(device, seed):
    rng = np.random.default_rng(seed)
    axes = [random_axis(rng, GROUPS[seed % 3]) for _ in range(4)]
    A = random_array(rng, axes, rng.choice([1, -1], 4).tolist(), complex)
    U, s, Vh = tw.linalg.svd(A, rows=(2, 0), columns=(3, 1))
    same((U["c,a,k"] * s["k"] * Vh["k,d,b"]).evaluate("a,b,c,d"), A.to_numpy())
    for split in (tw.linalg.qr, tw.linalg.lq):
        same(tw.einsum("dbk,kac->abcd", *split(A, rows=(3, 1))), A.to_numpy())
    H = (U["a,b,k"] * s["k"] * U["c,d,k"].conj()).evaluate("a,c,b,d")
    w, v = tw.linalg.eigh(H, rows=(0, 2))
    same((v["a,b,k"] * w["k"] * v["c,d,k"].conj()).evaluate("a,c,b,d"), H.to_numpy())


@pytest.mark.on_ranks
@pytest.mark.parametrize("arrows", [(1, 1), (1, -1), (-1, -1)])
def test_functions_of_operators_act_as_products_do(device, arrows):
    A = tw.random(tiles=[LEG] * 4, rule=tw.Rule((*arrows, *(-x for x in arrows))), seed=1)
    x = tw.random(tiles=[LEG] * 2, rule=tw.Rule(arrows, 1), seed=2)
    y = tw.tensordot(A, x)
    same(tw.linalg.solve(A, y, rows=(0, 1)), x.to_numpy())
    for invert in (tw.linalg.inv, tw.linalg.pinv):
        same(tw.tensordot(invert(A, rows=(0, 1)), y), x.to_numpy())
    root = tw.linalg.sqrtm(A, rows=(0, 1))
    same(tw.tensordot(root, root), A.to_numpy())
    evolved = tw.solvers.expm_multiply(A, x).to_numpy()
    assert_allclose(tw.tensordot(tw.linalg.expm(A, rows=(0, 1)), x).to_numpy(), evolved, atol=1e-7)
    w, v = tw.linalg.eig(A, rows=(0, 1))
    same(tw.tensordot(A, v), (v["a,b,k"] * w["k"]).evaluate("a,b,k").to_numpy())


@pytest.mark.one_process("it hands an array to NumPy or pickle, which never gather one")
def test_files_keep_the_grading(tmp_path):
    axis = tw.Axis((1, 2), charges=[(0, 1), (1, 1)], fermionic=(True, False))
    A = tw.random(tiles=[axis] * 2, rule=tw.Rule((1, -1)), seed=0)
    tw.save(tmp_path / "a.h5", A)
    for copy in (tw.load(tmp_path / "a.h5"), pickle.loads(pickle.dumps(A)), A[1:, 1:]):
        assert copy.axes[0].fermionic == (True, False) and copy.rule == A.rule
    assert pickle.loads(pickle.dumps(axis)) == axis != tw.Axis((1, 2), charges=axis.charges)


OTHER = tw.Axis((1, 3), charges=(0, 1), group="Z2", fermionic=True)
REFUSED = {
    "two kets": (lambda A: A["i,k"] * A["i,j"], "a ket and a ket"),
    "a lone sum": (lambda A: A["i,j"].sum("i") * tw.ones(4)["k"], "one bra and one ket"),
    "elementwise": (lambda A: A["k,j"] * A["k,j"], "repeated without a sum"),
    "turned term": (lambda A: A["k,j"] + A["j,k"], "a bra in one term"),
    "plain term": (lambda A: A["k,j"] + tw.ones((4, 4))["k,j"], "no such leg or no rule"),
    "number": (lambda A: A["k,j"] + 1, "no such leg or no rule"),
    "plain matrix": (lambda A: A["k,i"] * tw.ones((4, 4))["i,j"], "only a vector"),
    "function": (lambda A: np.exp(A["k,j"]), "exp has no meaning"),
    "divisor": (lambda A: 1 / A["k,j"], "a divisor has no meaning"),
    "symmetriser": (lambda A: A["k,j"].symmetrize("k,j"), "bra|no meaning"),
    "target": (lambda A: A["j,k"], "not in the target"),
    "axes": (lambda A: A["k,i"] * tw.ones(tiles=[OTHER] * 2, rule=A.rule)["i,j"], "unequal axes"),
    "totals": (
        lambda A: A["k,j"] + tw.ones(tiles=A.axes, rule=tw.Rule((1, -1), 1))["k,j"],
        "total charges",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_has_no_graded_meaning_is_refused(name):
    A, (right, message) = tw.random(tiles=[LEG] * 2, rule=tw.Rule((1, -1)), seed=0), REFUSED[name]
    C = A.copy()
    with pytest.raises(tw.InvalidError, match=message):
        C["k,j"] = right(A)
    assert_array_equal(C.to_numpy(), A.to_numpy())


@pytest.mark.parametrize(
    "use",
    [
        *(tw.linalg.cholesky, tw.sort, np.cumsum, np.fft.fft, lambda A: A.reshape(16)),
        *(lambda A: np.kron(A, A), lambda A: A.T.__setitem__("i,j", 0)),
        lambda A: tw.Axis((1, 1), charges=(0, 1), group="Z3", fermionic=True),
        lambda A: tw.Axis((1,), charges=[(0, 1)], fermionic=True),
        lambda A: tw.Axis((1,), fermionic=True),
    ],
)
def test_functions_that_would_lose_the_signs_refuse(use):
    with pytest.raises(tw.InvalidError, match=r"fermion|read-only|even nor odd"):
        use(tw.random(tiles=[LEG] * 2, rule=tw.Rule((1, -1)), seed=0))


def test_a_permutational_symmetry_is_refused_with_its_cause():
    pair = tw.ones(tiles=[LEG] * 2, rule=tw.Rule((1, 1)))
    with pytest.raises(tw.InvalidError, match="signs that differ from tile to tile"):
        tw.asarray(pair, rule=pair.rule, symmetric=(0, 1))
    declared = tw.zeros(tiles=[LEG] * 2, symmetric=(0, 1))
    with pytest.raises(tw.InvalidError, match="the target was declared"):
        declared["i,j"] = pair["i,j"]
    assert declared.rule is None and not declared.to_numpy().any()


@pytest.mark.slow
def test_on_two_ranks():
    run_marked(2, __file__, cases=6)
