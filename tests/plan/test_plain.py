"""Statements that need no analysis: those on sparse arrays of one layout, and dense products."""

from dataclasses import astuple

import numpy as np
import pytest

import tilewise as tw
from tilewise.plan import plain
from tilewise.plan.flat import flat_plan
from tilewise.plan.lower import lower
from tilewise.plan.statement import analyse
from tilewise.runtime import one_rank

AXIS = tw.Axis([2, 3, 1], charges=[-1, 0, 1])
RULE = tw.Rule((1, 1))


@pytest.fixture
def flattened(monkeypatch):
    """For each statement that is planned, whether it was taken for one on vectors."""

    taken = []
    monkeypatch.setattr(plain, "flat_plan", lambda r: taken.append(flat_plan(r)) or taken[-1])
    with tw.options(kernels={"cpu": ["small map"]}):  # else these would be planned natively
        yield taken


def operands(device):
    settings = {"tiles": (AXIS, AXIS), "rule": RULE, "device": device}
    arrays = [tw.random((6, 6), seed, "complex128", **settings) for seed in (1, 2)]
    return *arrays, *(array.to_numpy() for array in arrays)


def test_sums_copies_and_inner_products_keep_the_layout(device, flattened):
    X, Y, x, y = operands(device)
    flattened.clear()
    Z = tw.Array()
    Z["flat,b"] = 2 * X["flat,b"] - Y["flat,b"] / 4j
    Z["flat,b"] += -X["flat,b"]
    inner, norm = X["flat,b"].inner(Y["flat,b"]), (X["flat,b"] - Y["flat,b"]).norm()
    narrow = Z.astype("complex64")
    assert len(flattened) == 5 and all(flattened)
    assert (narrow.rule, narrow.axes, narrow.stored_tiles) == (RULE, X.axes, 3)
    np.testing.assert_allclose(narrow.to_numpy(), x - y / 4j, rtol=1e-6)
    np.testing.assert_allclose([inner, norm], [np.vdot(x, y), np.linalg.norm(x - y)])


def test_statements_that_depend_on_the_blocks_are_planned_on_them(device):
    X, Y, x, y = operands(device)
    for expression, expected in [
        (X["i,j"] + Y["j,i"], x + y.T),
        (X["i,j"] + 1, x + 1),
        (X["i,k"] * Y["k,j"], x @ y),
        (X["j,i"], x.T),
    ]:
        Z = tw.Array()
        Z["i,j"] = expression
        np.testing.assert_allclose(Z.to_numpy(), expected)
    assert X["i,j"].abs_min() == 0
    assert X["i,i"].sum() == pytest.approx(np.trace(x))
    assert X["i,j"].dot(Y["j,i"]) == pytest.approx(np.trace(x @ y))
    view = X.blocks[[2, 1, 0], [2, 1, 0]]
    assert view["i,j"].norm() == pytest.approx(np.linalg.norm(x))
    np.testing.assert_array_equal(view.copy().to_numpy(), view.to_numpy())


@pytest.mark.parametrize(
    "view", [lambda s: s.blocks[::-1], lambda s: s.blocks[:, ::-1], np.transpose]
)
@pytest.mark.parametrize("edge", [1, 2])
def test_a_copy_of_a_reordered_view_is_laid_out_like_any_new_array(view, edge):
    values = np.kron([[0, 1.0, 0], [0, 0, 2], [3, 0, 0]], np.ones((edge, edge)))
    seen = view(tw.asarray(values, tiles=edge, sparse=True))
    fresh, double = tw.asarray(seen.to_numpy(), tiles=edge, sparse=True), tw.Array()
    double["i,j"] = 2.0 * seen["i,j"]
    assert seen.copy()._contents().layout is double._contents().layout is fresh._contents().layout
    np.testing.assert_array_equal(double.to_numpy(), 2 * fresh.to_numpy())


@pytest.mark.parametrize("seed", range(20))
def test_a_dense_product_gets_the_table_that_analysis_gives(seed, monkeypatch):
    rng, requests = np.random.default_rng(seed), []
    monkeypatch.setattr(one_rank, "plain_plan", requests.append)
    extents = dict(zip("abijpq", rng.integers(2, 5, 6).tolist(), strict=True))
    names = [rng.permutation(list(x)).tolist() for x in ("abpq", "ijpq", "abij")]
    a, b, c = (tw.ones([extents[i] + 1 for i in x], complex, device="reference") for x in names)
    a, b, c = (x[(slice(1, None),) * 4] for x in (a, b, c))
    c = c if seed % 2 else tw.Array()
    c[names[2]] = a[names[0]] * (b[names[1]].conj() if seed % 3 else b[names[1]])
    found, expected = plain.plain_plan(requests[-1]), lower(analyse(requests[-1]), {})
    assert (found.layout, found.in_place) == (expected.layout, expected.in_place)
    assert astuple(found.steps[0].table) == astuple(expected.steps[0].table)
