"""Einstein's rule, in-place forms, aliasing, and what is refused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw

RNG = np.random.default_rng(7)
a, b, c = RNG.normal(size=(3, 6, 6))
v = RNG.normal(size=6)


@pytest.fixture(params=[False, True], ids=["dense", "sparse"])
def arrays(request, device):
    tilings = (2, (3, (1, 0, 5)), 4, 3)
    return [
        tw.asarray(x, tiles=tiles, sparse=request.param, device=device)
        for x, tiles in zip((a, b, c, v), tilings, strict=True)
    ]


def value(names, expression):
    result = tw.Array()
    result[names] = expression
    return result.to_numpy()


def test_where_names_are_summed(arrays):
    A, B, _, V = arrays
    assert_allclose(value("i,j", A["i,k"] * B["k,j"]), a @ b)
    assert_allclose(value("i,j", A["i,j"] * B["i,j"]), a * b)
    assert_allclose(value("i", A["i,j"] * B["i,j"]), (a * b).sum(1))
    assert_allclose(value("", A["i,i"]), np.trace(a))
    assert_allclose(value("i", A["i,i"]), np.diag(a))
    assert_allclose(value("", A["i,j"] / B["i,j"]), (a / b).sum())
    assert_allclose(value("i", A["i,j"].sum("j")), a.sum(1))
    assert_allclose(value(" row , col ", A["col,row"]), a.T)
    assert_allclose(value("i,j", A["i,k"] * V["k"] * B["k,j"]), a * v @ b)


def test_brackets(arrays):
    A, B, C, V = arrays
    assert_allclose(value("i,l", (A["i,k"] * B["k,j"] + C["i,j"]) * A["j,l"]), (a @ b + c) @ a)
    assert_allclose(value("i,j", (A["i,k"] * B["k,j"]).conj() * V["k"]), a * v @ b)
    assert_allclose(value("i", (A["i,k"] * B["i,k"] + C["i,k"]) * V["k"]), (a * b + c) @ v)
    assert_allclose(value("i,j", C["i,j"] / (A["i,k"] * B["k,j"])), c / (a @ b))
    assert_allclose(value("i", A["i,k"].sum("k") * V["k"].sum("k")), a.sum(1) * v.sum())


def test_terms_contract_separately_and_broadcast(arrays):
    A, B, _, V = arrays
    short = tw.asarray(v[:2], device=A.device)
    total = A["i,k"] * B["k,j"] + V["j"] - short["k"] * short["k"] + 2
    assert_allclose(value("i,j", total), a @ b + v - v[:2] @ v[:2] + 2)
    assert_allclose(value("i,j", A["i,j"] / (V["i"] + V["j"])), a / (v[:, None] + v))
    A["i,j"] = V["i"]
    assert_array_equal(A.to_numpy(), np.repeat(v[:, None], 6, 1))
    A["i,j"] = 1.5
    assert_array_equal(A.to_numpy(), np.full((6, 6), 1.5))


def test_in_place_forms(arrays):
    A, B, C, _ = arrays
    C["i,j"] += 0.5 * A["j,i"].conj() - B["i,j"]
    C["i,j"] -= A["i,k"] * B["k,j"] / 3
    C["i,j"] *= A["i,k"] * B["k,j"]
    C["i,j"] /= B["i,j"]
    assert_allclose(C.to_numpy(), (c + 0.5 * a.T - b - a @ b / 3) * (a @ b) / b)
    fresh = tw.Array()
    fresh["i,j"] -= A["i,k"] * B["k,j"]
    assert_allclose(fresh.to_numpy(), -a @ b)
    assert fresh.sparse == A.sparse


def test_the_right_side_is_read_before_the_left_is_written(arrays):
    A, B, C, V = arrays
    A["i,j"] = A["j,i"]
    B["i,j"] += B["i,k"] * B["k,j"]
    C["i,j"] = C["i,j"] / C["i,i"] + C["k,k"]
    V["i"] = V["i"] * V["k"].sum("k")
    assert_array_equal(A.to_numpy(), a.T)
    assert_allclose(B.to_numpy(), b + b @ b)
    assert_allclose(C.to_numpy(), c / np.diag(c)[:, None] + np.trace(c))
    assert_allclose(V.to_numpy(), v * v.sum())


def test_expressions_are_lazy_and_immutable(arrays):
    A, B, _, _ = arrays
    term = total = A["i,j"]
    total += B["i,j"]
    assert_array_equal(value("i,j", term), a)
    A["i,j"] *= 2
    assert_allclose(value("i,j", total), 2 * a + b)


def test_results_never_alias_operands(arrays):
    A, copy = arrays[0], tw.Array()
    copy["i,j"] = A["i,j"]
    copy["i,j"] += 1
    assert_array_equal(A.to_numpy(), a)


@pytest.mark.many_plans
def test_long_sums_and_products(arrays):
    A, _, _, V = arrays
    assert_allclose(value("i,j", sum(n * A["i,j"] for n in range(40))), 780 * a)
    chain = V["x0"]
    for n in range(30):
        chain = chain * A[f"x{n},x{n + 1}"]
    assert_allclose(value("x30", chain), v @ np.linalg.matrix_power(a, 30))


@pytest.mark.parametrize("scale", [0.0, np.inf, 1e-200, 1e200])
def test_extreme_scalars_act_as_written(device, scale):
    left = np.array([[np.nan, 1.0], [1.0, 2.0], [0.0, 0.0]]) / (scale if 0 < scale < np.inf else 1)
    L, R = tw.asarray(left, device=device), tw.ones((2, 2), device=device)
    with np.errstate(invalid="ignore"):
        expected = left @ np.ones((2, 2)) * scale * scale
    assert_allclose(value("i,j", L["i,k"] * R["k,j"] * scale * scale), expected)


REFUSED = {
    "mistyped index": (lambda A, V: A["i,k"] * A["q,j"], 'index "k" is neither summed nor'),
    "extents": (lambda A, V: A["i,k"] * tw.ones((5, 6))["k,j"], '"k" has extent 6 in operand 1.*5'),
    "target extents": (lambda A, V: tw.ones((5, 6))["i,j"], '"i" has extent 5.*the target'),
    "rank": (lambda A, V: V["i,j"], "needs 1 index names, not 2"),
    "name": (lambda A, V: A["i j"], "not an index name"),
    "not a string": (lambda A, V: A["i", 1.5], "not an index name"),
    "ambiguous": (lambda A, V: (A["i,k"] * A["k,j"] + A["i,j"]) * V["k"], '"k" is ambiguous'),
    "imaginary": (lambda A, V: 1j * A["i,j"], "imaginary part"),
    "empty operand": (lambda A, V: tw.Array()["i,j"] + A["i,j"], "empty"),
    "no indices": (lambda A, V: A["i,j"] * A, "with their indices"),
    "NumPy array": (lambda A, V: a * A["i,j"], "with their indices"),
    "sum of nothing": (lambda A, V: A["i,j"].sum("k"), 'names index "k"'),
    "mask": (lambda A, V: A["i,j"].mask(2 * A["i,j"]), "a mask is one array"),
    "devices": (lambda A, V: A.to_device("reference")["i,j"], "to_device"),
}


@pytest.mark.many_plans
@pytest.mark.parametrize("case", REFUSED)
def test_a_refused_statement_leaves_its_target_alone(case):
    build, message = REFUSED[case]
    A, V, target = tw.asarray(a), tw.asarray(v), tw.asarray(c, tiles=2, sparse=True)
    with pytest.raises(tw.InvalidError, match=message) as caught:
        target["i,j"] = build(A, V)
    assert isinstance(caught.value, ValueError) and caught.value.code == "INVALID"
    assert_array_equal(target.to_numpy(), c)


def test_pythons_sum_counts_booleans(device):
    A, flags = tw.asarray(c, tiles=2, device=device), tw.asarray(c > 0, device=device)
    for terms, expected in (
        ([A["i,j"] > -1, A["i,j"] > 0], [c > -1, c > 0]),
        ([flags["i,j"], ~flags["i,j"], flags["i,j"]], [c > 0, c <= 0, c > 0]),
        ([flags["i,k"] * flags["j,k"]] * 2, [(c > 0) @ (c > 0).T] * 2),
    ):
        (counts := tw.Array())["i,j"] = sum(terms)
        np.testing.assert_array_equal(counts.to_numpy(), sum(expected), strict=True)


@pytest.mark.parametrize("use", [np.asarray, float, lambda e: e["i"], lambda e: e @ e])
def test_an_expression_is_not_an_array(use):
    with pytest.raises(tw.InvalidError, match="expression"):
        use(tw.ones(2)["i"])


def test_names_without_commas_get_a_hint():
    A = tw.ones((2, 2))
    with pytest.raises(tw.InvalidError, match='between commas, as in "i,k"'):
        tw.Array()["ij"] = A["ik"] * A["kj"]


def test_the_left_side_is_checked():
    A = tw.asarray(a)
    with pytest.raises(tw.InvalidError, match="twice on the left"):
        A["i,i"] = A["i,i"]
    with pytest.raises(tw.InvalidError, match="extent is unknown"):
        tw.Array()["i,j,k"] = A["i,j"]


@pytest.mark.many_plans
def test_runaway_expressions_are_refused_quickly():
    expression = tw.asarray(v)["i"]
    with pytest.raises(tw.TooLargeError, match="nest"):
        for _ in range(100):
            expression = 0.5 * (expression + 1)
    big = tw.ones(2**20)
    with pytest.raises(tw.TooLargeError) as caught:
        tw.Array()["i,j,k"] = big["i"] * big["j"] * big["k"]
    assert isinstance(caught.value, MemoryError)


@pytest.mark.many_plans
def test_the_deepest_expression_allowed_runs():
    A = tw.asarray(a / 4, device="reference")
    expression, expected = A["x0,j"], a / 4
    for n in range(31):
        expression = A[f"x{n + 1},x{n}"] * expression + 1
        expected = a / 4 @ expected + 1
    assert_allclose(value("x31,j", expression), expected)
