"""`explain` counts no more work for the benchmarks' statements than their formulas need."""

from itertools import product
from math import prod

import numpy as np
import pytest

import tilewise as tw

# Springer and Bientinesi's set, as C-A-B.
TCCG = """
abcde-efbad-cf abcde-efcad-bf abcd-dbea-ec abcde-ecbfa-fd abcd-deca-be abc-bda-dc abcd-ebad-ce
abcdef-dega-gfbc abcdef-dfgb-geac abcdef-degb-gfac abcdef-degc-gfab abc-dca-bd abcd-ea-ebcd
abcd-eb-aecd abcd-ec-abed abc-adec-ebd ab-cad-dcb ab-acd-dbc abc-acd-db abc-adc-bd ab-ac-cb
abcd-aebf-fdec abcd-eafd-fbec abcd-aebf-dfce
"""
OTHERS = "ij-ik-kj ijab-ijcd-abcd mn-bmk-bnk bhqk-bqhd-bkhd bhse-bsd-dhe i-ik-k"
PAIRS = [(0, 1), (2, 3)]


@pytest.fixture(autouse=True)
def on_one_reference_device():
    with tw.options(device="reference", comm=None):
        yield


@pytest.mark.parametrize(("dtype", "per_term"), [("float64", 2), ("complex64", 8)])
def test_dense_contractions(dtype, per_term):
    for case in (TCCG + OTHERS).split():
        result, left, right = case.split("-")
        extents = {name: 2 + n for n, name in enumerate(sorted({*left, *right}))}
        factors = [tw.ones([extents[name] for name in term], dtype) for term in (left, right)]
        flops = tw.explain(f"{left},{right}->{result}", *factors).flops
        assert flops == per_term * prod(extents.values()), case


def test_streaming_statements():
    A, (X, Y, Z) = tw.ones((2, 3, 4, 5)), (tw.ones(100) for _ in range(3))
    assert A["a,b,c,d"].explain("d,c,b,a").flops == 0
    assert (2 * X["i"] + 3 * Y["i"] - Z["i"]).explain("i").flops == 4 * 100
    assert (X["i"] * Y["i"]).explain("").flops == 2 * 100


def block_sparse(stored, edges):
    values = stored.astype(float)
    for axis, sizes in enumerate(edges):
        values = values.repeat(sizes, axis)
    return tw.asarray(values, tiles=[tuple(sizes) for sizes in edges], sparse=True)


@pytest.mark.parametrize("pattern", ["random", "banded", "full"])
@pytest.mark.parametrize(
    "edges", [[4] * 12, [2, 5, 3, 9, 4, 2, 5, 3, 9, 4, 3, 2]], ids=["even", "uneven"]
)
def test_block_sparse_products(pattern, edges):
    rng, (i, j) = np.random.default_rng(0), np.ogrid[:12, :12]
    width = {"banded": 1, "full": 12}.get(pattern)
    a, b = (abs(i - j) <= width if width else rng.random((12, 12)) < 0.2 for _ in range(2))
    terms = np.einsum("i,ik,k,kj,j->", edges, a, edges, b, edges)
    A, B = (block_sparse(stored, [edges] * 2) for stored in (a, b))
    assert tw.explain("ik,kj->ij", A, B).flops == 2 * terms


def test_the_ladder_with_symmetry_blocks():
    occupied, virtual = [1, 2, 2, 3], [2, 3, 4, 5]
    i, j, a, b = np.ogrid[:4, :4, :4, :4]
    allowed = i ^ j == a ^ b
    t = block_sparse(allowed, [occupied, occupied, virtual, virtual])
    V = block_sparse(allowed, [virtual] * 4)
    o, v = np.zeros(4, int), np.zeros(4, int)
    for p, q in product(range(4), repeat=2):
        o[p ^ q] += occupied[p] * occupied[q]
        v[p ^ q] += virtual[p] * virtual[q]
    assert tw.explain("ijcd,cdab->ijab", t, V).flops == 2 * (o * v * v).sum()


def test_the_ladder_with_antisymmetric_pairs():
    """Of 4 tiles an axis, 10 pairs of tiles in 16 are independent."""
    t = tw.random((8, 8, 12, 12), seed=0, tiles=(2, 2, 3, 3), antisymmetric=PAIRS)
    V = tw.random((12,) * 4, seed=1, tiles=3, antisymmetric=PAIRS)
    flops = (t["i,j,c,d"] * V["a,b,c,d"]).explain("i,j,a,b").flops
    assert 2 * 28 * 66**2 <= flops <= 1.01 * 2 * (10 * 2**2) * (10 * 3**2) ** 2


def test_the_ladder_with_generated_integrals():
    t, V = tw.ones((3, 3, 8, 8)), np.ones((8,) * 4)
    G = tw.generated(lambda *box: V[box], V.shape, tiles=4, whole=(2, 3))
    assert (G["a,b,c,d"] * t["i,j,c,d"]).explain("i,j,a,b").flops == 2 * 3**2 * 8**4


def test_the_ladder_with_fitted_integrals_is_ordered_by_its_cost():
    o, v, fit = 4, 6, 20
    L, t = tw.ones((v, v, fit)), tw.ones((o, o, v, v))
    flops = (L["a,c,P"] * L["b,d,P"] * t["i,j,c,d"]).explain("i,j,a,b").flops
    assert 2 * v**4 * o**2 < flops <= 2 * v**4 * (fit + o**2)


def test_a_diagonal_factor_scales():
    D, B = tw.diagonal_array(np.arange(1.0, 21)), tw.ones((20, 30))
    assert (D["i,k"] * B["k,j"]).explain("i,j").flops == 20 * 30


def test_compressed_products():
    x = np.random.default_rng(0).random((40, 50)) < 0.1
    S = tw.sparse.asarray(x.astype(float), "csr")
    assert (S["i,k"] * tw.ones(50)["k"]).explain("i").flops == 2 * x.sum()
    assert (S["i,k"] * tw.ones((50, 7))["k,j"]).explain("i,j").flops == 2 * 7 * x.sum()


def test_the_coupling_of_nested_pairs():
    size = np.random.default_rng(0).integers(2, 7, (3, 3))
    pairs, triples = list(np.ndindex(3, 3)), list(np.ndindex(3, 3, 3))
    T = tw.nested({(i, j): np.ones((size[i, j],) * 2) for i, j in pairs})
    S = tw.nested({(i, j, k): np.ones((size[i, j], size[k, j])) for i, j, k in triples})
    term = tw.ones((3, 3))["i,k"] * S["i,j,k;a,c"] * T["k,j;c,d"] * S["i,j,k;b,d"]
    sides = [(size[i, j], size[k, j]) for i, j, k in triples]
    products, scaling = sum(2 * m * n * (m + n) for m, n in sides), sum(m * n for m, n in sides)
    assert products <= term.explain("i,j;a,b").flops <= products + scaling
