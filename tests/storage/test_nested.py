import itertools
import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import tilewise as tw
from support.structure_cases import assert_same, random_pair, seeds
from tilewise.api.shaping import assign, sliced

N = 3
EXAMPLES = Path(__file__).parents[2] / "examples"


def random_nested(rng, outer, extents, device, present=0.8):
    """``extents`` gives an element's shape from its position."""
    positions = [p for p in np.ndindex(*[N] * outer) if rng.random() < present or not any(p)]
    elements = {p: rng.integers(1, 9, extents(*p)).astype(float) for p in positions}
    return tw.nested(elements, [N] * outer, device=device), elements


def assert_elements(array, expected):
    assert tw.inner_shapes(array) == {p: np.shape(x) for p, x in expected.items()}
    found = array.to_numpy()
    for position, values in expected.items():
        np.testing.assert_allclose(found[position], values, 1e-13)
    assert array.nbytes == sum(np.size(x) for x in expected.values()) * array.dtype.itemsize


def einsum_by_element(terms, left, operands):
    """Each of the names is an (outer, inner) pair of strings; a plain operand is a dict too."""
    letters, result = sorted({n for outer, _ in terms for n in outer}), {}
    subscripts = f"{','.join(inner for _, inner in terms)}->{left[1]}"
    for values in itertools.product(range(N), repeat=len(letters)):
        at = dict(zip(letters, values, strict=True))
        keys = [tuple(at[n] for n in outer) for outer, _ in terms]
        if all(key in operand for key, operand in zip(keys, operands, strict=True)):
            position = tuple(at[n] for n in left[0])
            term = np.einsum(subscripts, *(o[k] for k, o in zip(keys, operands, strict=True)))
            result[position] = result.get(position, 0) + term
    return result


def written(outer, inner):
    return f"{','.join(outer)};{','.join(inner)}"


@pytest.mark.on_ranks
def test_random_products(device):
    """Hadamard, contracted and outer products, traces and permutations, at both levels."""
    for seed in seeds(200, device):
        rng = np.random.default_rng(seed)
        terms = [
            tuple("".join(rng.choice(list(pool), rng.integers(3))) for pool in ("ijk", "abc"))
            for _ in range(rng.integers(1, 4))
        ]
        used = [
            rng.permutation(sorted({n for term in terms for n in term[level]})) for level in (0, 1)
        ]
        left = ["".join(names[: rng.integers(len(names) + 1)]) for names in used]
        tables = {}
        for name in used[1]:
            # An extent may vary with the indices that all its carriers have, the result included.
            carriers = [outer for outer, inner in [*terms, left] if name in inner]
            varies = sorted(set.intersection(*map(set, carriers)))
            tables[name] = varies, rng.choice(5, [N] * len(varies), p=[0.04, *[0.24] * 4])
        product, operands = 1, []
        for outer, inner in terms:

            def extents(*position, outer=outer, inner=inner, tables=tables):
                at = dict(zip(outer, position, strict=True))
                return [np.asarray(tables[n][1])[tuple(at[i] for i in tables[n][0])] for n in inner]

            array, elements = random_nested(rng, len(outer), extents, device)
            operand = array[written(outer, inner)]
            if (
                operands
                and all(not tables[n][0] and tables[n][1] for n in inner)
                and rng.random() < 0.5
            ):
                array, values = random_pair(
                    rng, (*[N] * len(outer), *extents(*[0] * len(outer))), device, False
                )
                operand = array[",".join(outer + inner)]
                elements = {p: values[p] for p in np.ndindex(*[N] * len(outer))}
            product, operands = operand * product, [*operands, elements]
        summed = [n for names, kept in zip(used, left, strict=True) for n in names if n not in kept]
        result = tw.Array()
        result[written(*left)] = product.sum(",".join(summed)) if summed else product
        assert_elements(result, einsum_by_element(terms, left, operands))


@pytest.fixture
def pairs(device):
    rng = np.random.default_rng(3)
    sizes = np.array([[2, 3, 0], [3, 1, 4], [0, 4, 2]])
    a, x = random_nested(rng, 2, lambda *p: (sizes[p], sizes[p]), device)
    b, y = random_nested(rng, 2, lambda *p: (sizes[p], sizes[p]), device)
    e, z = random_nested(rng, 2, lambda *p: (sizes[p],), device, 1)
    return a, x, b, y, e, z


@pytest.mark.on_ranks
def test_sums_and_updates(pairs):
    a, x, b, y, e, z = pairs
    result, flipped = tw.Array(), {p[::-1]: v.T for p, v in y.items()}
    result["i,j;a,b"] += 2 * a["i,j;a,b"] - b["j,i;b,a"]
    expected = {p: 2 * x.get(p, 0) - flipped.get(p, 0) for p in x | flipped}
    assert_elements(result, expected)
    result["i,j;a,b"] += a["i,j;a,c"] * a["i,j;c,b"]
    expected |= {p: expected[p] + v @ v for p, v in x.items()}
    assert_elements(result, expected)
    result["i,j;a,b"] = result["j,i;b,a"]
    assert_elements(result, {p[::-1]: v.T for p, v in expected.items()})
    result["i,j;a,b"] = 0
    assert_elements(result, {p[::-1]: 0 * v for p, v in expected.items()})
    result["i,j;a,b"] = e["i,j;b"]
    assert_elements(result, {p[::-1]: 0 * v + z[p[::-1]] for p, v in expected.items()})


def test_broadcasts_and_functions_stay_inside_each_element(pairs, device):
    a, x, _, _, e, z = pairs
    f, result, plain = tw.asarray(np.arange(N) / 8, device=device), tw.Array(), tw.Array()
    result["i,j;a,b"] = a["i,j;a,b"] / (e["i,j;a"] + e["i,j;b"] - f["i"] - f["j"])
    assert_elements(result, {p: v / (z[p][:, None] + z[p] - sum(p) / 8) for p, v in x.items()})
    result["i,j;a,b"] = np.exp(a["i,j;a,b"]) + 1 / a["i,j;b,a"]
    assert_elements(result, {p: np.exp(v) + 1 / v.T for p, v in x.items()})
    plain["i,j"] = (e["i,j;a"] + 1).sum("a") + f["i"] / e["i,j;a"] / e["i,j;a"]
    expected = [(z[p] + 1 + p[0] / 8 / z[p] ** 2).sum() for p in np.ndindex(N, N)]
    np.testing.assert_allclose(plain.to_numpy().ravel(), expected)


def test_complex_elements_under_a_threshold_and_a_memory_limit(device):
    rng, result = np.random.default_rng(0), tw.Array()
    x = {(i, k): rng.random((8 + i, 9 + k)) * 1j + 1 for i in range(N) for k in range(N)}
    x[2, 2] = x[2, 2] * 1e-9
    a = tw.nested(x, device=device)
    product = a["i,k;a,c"] * a["j,k;b,c"].conj() * a["j,k;b,d"] * a["l,k;e,d"]
    expected = einsum_by_element(
        [("ik", "ac"), ("jk", "bc"), ("jk", "bd"), ("lk", "ed")],
        ("il", "ae"),
        [x, {p: v.conj() for p, v in x.items()}, x, x],
    )
    with tw.options(memory_limit=product.explain("i,l;a,e").scratch // 2):
        result["i,l;a,e"] = product
    assert_elements(result, expected)
    with tw.options(threshold=1e-6):
        result["i,k;a,b"] = a["i,k;a,c"] * a["i,k;b,c"]
    assert_elements(result, {p: v @ v.T * (p != (2, 2)) for p, v in x.items()})
    assert 0 < result.screening_error < 1e-6


def test_reductions(pairs):
    a, x, b, y, _, _ = pairs
    flat, both = np.concatenate([v.ravel() for v in x.values()]), x.keys() & y.keys()
    whole = a["i,j;a,b"]
    assert (whole.sum(), whole.min(), (-whole).max()) == (flat.sum(), flat.min(), -flat.min())
    assert (whole + 1).norm() == pytest.approx(np.linalg.norm(flat + 1))
    assert whole.prod() == pytest.approx(flat.prod())
    assert whole.dot(b["i,j;b,a"]) == sum((x[p] * y[p].T).sum() for p in both)
    traces = tw.Array()
    traces["i"] = a["i,j;a,a"].sum("j")
    assert_same(traces, [sum(v.trace() for p, v in x.items() if p[0] == i) for i in range(N)])
    assert (whole * b["i,j;b,c"]).explain("i,j;a,c").flops == sum(2 * len(x[p]) ** 3 for p in both)


def test_plain_arrays_nest_and_unnest(device):
    rng, result, back = np.random.default_rng(0), tw.Array(), tw.Array()
    plain, values = random_pair(rng, (N, 4, 5), device, False)
    result["i;b,a"] = plain["i,a,b"]
    assert_elements(result, {(i,): values[i].T for i in range(N)})
    back["a,i,b"] = result["i;b,a"]
    assert_same(back, values.transpose(1, 0, 2))
    assert not back.sparse
    deeper = tw.Array()
    deeper["i,b;a"] = result["i;b,a"]
    result["i;b,a"] = 2 * deeper["i,b;a"]
    assert_elements(result, {(i,): 2 * values[i].T for i in range(N)})


def test_other_storages_as_factors(device):
    rng, result = np.random.default_rng(0), tw.Array()
    a, x = random_nested(rng, 2, lambda i, j: (4, j + 1), device, 1)
    matrix, scale = rng.random((4, 4)), rng.random(N)
    g = tw.generated(lambda *box: matrix[box], (4, 4), tiles=2, slab_bytes=0, device=device)
    d = tw.diagonal_array(scale, device=device)
    result["i,j;m,a"] = d["i,k"] * g["m,n"] * a["k,j;n,a"]
    assert_elements(result, {p: scale[p[0]] * matrix @ v for p, v in x.items()})


def test_a_sparse_factor_decides_which_elements_meet(device):
    a, x = random_nested(np.random.default_rng(0), 1, lambda i: (i + 1,), device, 1)
    shift, result = tw.eye(N, k=1, tiles=1, sparse=True, device=device), tw.Array()
    result["i;a"] = shift["i,k"] * a["k;a"]
    assert_elements(result, {(0,): x[1,], (1,): x[2,]})
    result["i;a"] = a["i;a"].mask(tw.asarray([0, 1, 0], tiles=1, sparse=True, device=device)["i"])
    assert_elements(result, {(1,): x[1,]})


def test_elements_are_views_and_copies_are_not(pairs):
    a, x, *_ = pairs
    copy, element = a.copy(), sliced(a, (0, 0))
    a["i,j;a,b"] *= 2
    assert_same(element, 2 * x[0, 0])
    assign(a, (0, 0), 0)
    assert_elements(a, {p: v * 2 * any(p) for p, v in x.items()})
    assert_elements(copy.astype("float32"), x)
    assert_elements(tw.nested(copy.to_numpy()), x)
    np.testing.assert_array_equal(copy.tile((0, 0)), x[0, 0])


@pytest.mark.on_ranks
def test_foreach_takes_elements_and_may_change_their_shapes(pairs):
    a, x, b, y, _, _ = pairs
    rows = tw.foreach(lambda p, q: (p + q).sum(0), a, b, pattern="intersection")
    assert_elements(rows, {p: (x[p] + y[p]).sum(0) for p in x.keys() & y.keys()})
    either = tw.foreach(lambda index, p, q: (q if p is None else p) * index[0], a, b, index=True)
    assert_elements(either, {p: v * p[0] for p, v in (y | x).items()})
    tw.foreach_inplace(lambda p: p[:1], a)
    assert_elements(a, {p: v[:1] for p, v in x.items()})


@pytest.mark.on_ranks
def test_each_rank_can_give_its_own_elements(device):
    (rank, size), elements = tw.world(), {(i,): np.full(i, 1.0 * i) for i in range(5)}
    own = dict(list(elements.items())[rank::size])
    assert_elements(tw.nested(own, local=True, device=device), elements)


def test_files(pairs, tmp_path):
    a, x, _, _, e, z = pairs
    product = tw.Array()
    product["i,j;a,b"] = 0 * a["i,j;a,b"] * e["i,j;b"]
    tw.save(tmp_path / "t.h5", {"e": e, "product": product})
    loaded = tw.load(tmp_path / "t.h5")
    assert_elements(loaded["e"], z)
    assert_elements(loaded["product"], {p: 0 * v for p, v in x.items()})


def test_pno_mp2_tends_to_canonical_mp2(tuned_device):
    example = runpy.run_path(EXAMPLES / "pno_mp2.py")
    cases = json.loads((EXAMPLES / "molecules" / "reference.json").read_text())["cases"]
    exact = cases["h2o_ccpvdz"]["e_mp2_corr"]
    with tw.options(device=tuned_device):
        problem = example["localised_problem"](*example["integrals"](example["WATER"]))
        (full, all_kept), (cut, few) = (example["pno_mp2"](*problem, t) for t in (0, 1e-5))
    assert full == pytest.approx(exact, abs=1e-8)
    assert 0.95 < cut / exact < 1
    assert few.nbytes < all_kept.nbytes / 2
    assert len(set(tw.inner_shapes(few).values())) > 2


def test_solvers(device):
    matrices = {i: np.eye(i + 2) + 1 for i in range(N)}
    a = tw.nested(matrices, device=device)
    b = tw.nested({i: np.arange(i + 2.0) for i in matrices}, device=device)

    def product(x):
        result = tw.Array()
        result["i;a"] = a["i;a,b"] * x["i;b"]
        return result

    found = tw.solvers.cg(product, b, tolerance=1e-12).x.to_numpy()
    for i, matrix in matrices.items():
        np.testing.assert_allclose(matrix @ found[i], np.arange(i + 2), atol=1e-10)


def test_a_vast_outer_shape_costs_only_its_elements():
    n, result = 10**6, tw.Array()
    elements = {(i, n - 1 - i): np.ones((i + 1, 2)) for i in range(4)}
    a = tw.nested(elements, (n, n))
    result["i,j;a,b"] = a["i,k;a,c"] * a["j,k;b,c"]
    assert tw.inner_shapes(result) == {(i, i): (i + 1, i + 1) for i in range(4)}
    assert result["i,j;a,b"].sum() == 60


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [
        ("i;a", lambda a, b: a["i;a"] + b["i;a"], 'index "a" has extent [23] .* at i=1'),
        ("i;a", lambda a, b: a["i;a"] * b["i;a"], 'index "a" has extent 2 .* 3 .* at i=1'),
        ("i;a", lambda a, b: a["k;a"] * tw.ones((3, 3))["i,k"], 'index "a" has extent 1 .* 2'),
        ("i;a", lambda a, b: a["i;a"] * tw.ones(2)["a"], "needs one extent"),
        ("i;a", lambda a, b: a["i;a"] * tw.ones(4)["i"], 'index "i" has extent 3'),
        ("i;a", lambda a, b: a["i;a"] / tw.nested({0: [1.0]}, 3)["i;a"], "no element at i=1"),
        ("i;a", lambda a, b: a["i,a"], 'needs 1 index names, a ";" and 1 more'),
        ("i;a", lambda a, b: tw.ones((3, 2))["i;a"], "not nested"),
        ("i;a", lambda a, b: a["i;c"], 'index "c" is neither summed'),
        ("i;a", lambda a, b: a["i;a"] * a["i;c"].min("c"), "extent varies"),
        ("i;a", lambda a, b: 1j * a["i;a"], "imaginary"),
        ("i", lambda a, b: a["i;a"].sum("a"), "the target .* is nested"),
    ],
)
def test_misfits_are_refused_and_change_nothing(left, right, message):
    elements = {(0,): np.ones(1), (1,): np.ones(2)}
    a, b = tw.nested(elements, 3), tw.nested({0: np.ones(1), 1: np.ones(3)}, 3)
    with pytest.raises(tw.InvalidError, match=message):
        a[left] = right(a, b)
    assert_elements(a, elements)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.nested({}), "needs an element"),
        (lambda: tw.nested([np.ones(2)]), "takes a mapping"),
        (lambda: tw.nested({0: [1], 1: [[1]]}), "one rank"),
        (lambda: tw.nested({0: [1], (0,): [1]}), "twice"),
        (lambda: tw.nested({-1: [1]}), "negative"),
        (lambda: tw.nested({3: [1]}, 3), "need the shape"),
        (lambda: sliced(tw.nested({1: [1]}), 0), "no element"),
        (lambda: tw.reshape(tw.nested({1: [1]}), -1), "needs a plain array"),
        (lambda: tw.nested({0: np.ones((2, 3))})["i;a,a"].sum(), "extent 2 .* 3"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(tw.InvalidError, match=message):
        call()


def test_operators_and_elementwise_functions(device):
    rng = np.random.default_rng(5)
    T, t = random_nested(rng, 2, lambda i, j: (i + 1, j + 2), device)
    f = rng.random((N, N))
    F = tw.asarray(f, device=device)
    assert_elements(T + T, {p: 2 * x for p, x in t.items()})
    assert_elements(np.exp(-T) * F, {p: np.exp(-x) * f[p] for p, x in t.items()})
    assert_elements(T / F[:1] - 1, {p: x / f[0, p[1]] - 1 for p, x in t.items()})
    assert_elements(np.ones_like(T), {p: np.ones_like(x) for p, x in t.items()})
    T *= 3
    assert_elements(T, {p: 3 * x for p, x in t.items()})
    with pytest.raises(tw.InvalidError, match="elements of 1 and of 2 axes"):
        T + random_nested(rng, 2, lambda i, j: (2,), device)[0]
    with pytest.raises(tw.InvalidError, match="not nested"):
        F += T


def test_symmetrisers_around_nested_products(device):
    rng = np.random.default_rng(6)
    T, t = random_nested(rng, 2, lambda i, j: (i + j + 1,) * 2, device, present=1)
    f = rng.random((N, N))
    F, U, E = tw.asarray(f, device=device), tw.Array(), tw.Array()
    U["i,j;a,b"] = (T["i,j;a,c"] * T["i,j;c,b"]).antisymmetrize("a,b")
    assert_elements(U, {p: x @ x - (x @ x).T for p, x in t.items()})
    U["i,j;a,b"] = (F["j,i"] * T["i,j;a,c"] * T["i,j;c,b"]).symmetrize("i,j")
    squares = {(i, j): f[j, i] * x @ x for (i, j), x in t.items()}
    assert_elements(U, {(i, j): squares[i, j] + squares[j, i] for i, j in t})
    E["i,j"] = (T["i,j;a,b"] * T["i,j;a,b"]).antisymmetrize("i,j")
    norms = np.array([[(t[i, j] ** 2).sum() for j in range(N)] for i in range(N)])
    np.testing.assert_allclose(E.to_numpy(), norms - norms.T)
