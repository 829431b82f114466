"""Promises that are held against every function of the namespace with arguments found by name."""

import inspect
import warnings

import numpy as np
import pytest

import tilewise as tw
from support.namespace_calls import NAMES, OWN, called, found
from tilewise import array_api as xp

# Positive definite, in tiles of 2 of which one is far smaller than the other.
X = np.kron(np.diag([1, 1e-4]), [[2, 1], [1, 3]])


@pytest.fixture(autouse=True)
def quietly():
    with tw.options(device="reference"), warnings.catch_warnings(action="ignore"):
        yield


def check_bounds(results, exact):
    for result, expected in zip(results, exact, strict=True):
        ours, true = (np.nan_to_num(x.to_numpy().astype(complex)) for x in (result, expected))
        assert np.linalg.norm(ours - true) <= result.screening_error * (1 + 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_what_a_threshold_leaves_out_is_within_the_reported_bound(name):
    factor = 1j if name in ("real", "imag", "vecdot", "linalg.eig", "angle", "conj") else 1
    A = tw.asarray(X * factor, tiles=2, sparse=True)
    exact = called(xp, name, A)
    with tw.options(threshold=1e-2):
        check_bounds(called(xp, name, A), exact)
        if "out" in inspect.signature(found(xp, name)).parameters and name not in OWN:
            check_bounds(called(xp, name, A, out=tw.ones_like(exact[0])), exact)


def test_the_threshold_of_that_test_leaves_something_out():
    A = tw.asarray(X, tiles=2, sparse=True)
    with tw.options(threshold=1e-2):
        assert tw.kron(A, A).screening_error > 0 and (A @ A).stored_tiles == 1


KINDS = {
    "dense": lambda: tw.asarray(X, tiles=2),
    "sparse": lambda: tw.asarray(X, tiles=2, sparse=True),
    "complex": lambda: tw.asarray(X + 0j),
    "symmetric": lambda: 1 * tw.asarray(X, tiles=2, symmetric=(0, 1)),
    "csr": lambda: tw.sparse.asarray(X),
}


@pytest.mark.parametrize("name", NAMES)
def test_a_write_to_what_numpy_gives_as_a_view_arrives_or_is_refused(name):
    for kind, make in KINDS.items():
        x = make().to_numpy()
        try:
            views = [np.shares_memory(result, x) for result in called(np, name, x)]
        except TypeError:
            assert kind == "complex"
            continue
        for place in np.flatnonzero(views):
            A = make()
            result = called(tw if hasattr(tw, name) else xp, name, A)[place]
            if name == "asarray":  # which is documented to copy, unlike the standard's
                result = xp.asarray(A)
            try:
                result[...] = 7
            except tw.InvalidError:
                assert np.array_equal(A.to_numpy(), x), kind
            else:
                assert (A.to_numpy() == 7).any(), kind


def test_a_write_to_the_diagonal_that_einsum_gives_is_refused():
    with pytest.raises(tw.InvalidError, match="read-only"):
        np.einsum("ii->i", KINDS["dense"]())[...] = 7


@pytest.mark.parametrize("name", [n for n in NAMES if not isinstance(getattr(np, n, 0), np.ufunc)])
def test_under_jit_the_values_are_those_of_the_plain_call(name):
    traced = tw.jit(lambda a: called(xp, name, a))
    for x in (X, 2 * X[::-1, ::-1]):
        A = tw.asarray(x, tiles=2)
        for result, expected in zip(traced(A), called(xp, name, A), strict=True):
            np.testing.assert_allclose(result.to_numpy(), expected.to_numpy(), atol=1e-9)


HAVE_NO_DERIVATIVE = ("fft.", "unique", "sort", "partition", "median", "quantile", "percentile")
BLOCKS = np.kron(np.eye(2), np.ones((2, 2)))
STORED = {
    "dense": tw.asarray,
    "sparse": lambda x: tw.asarray(x * BLOCKS, tiles=2, sparse=True),
    "symmetric": lambda x: tw.asarray(x, tiles=2, symmetric=(0, 1)),
    "csr": lambda x: tw.sparse.asarray(x * BLOCKS),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in NAMES if n != "empty_like"])
def test_a_gradient_is_right_or_refused(name):
    def loss(a):
        results = [y for y in called(xp, name, a) if y.dtype.kind in "fc"]
        weights = (np.cos(np.arange(y.size)).reshape(y.shape) for y in results)
        return sum((y * w).sum().real for y, w in zip(results, weights, strict=True)) + 0.0

    x, direction = (y + y.T for y in np.random.default_rng(0).random((2, 4, 4)))
    x = 0.1 * x + 0.45 * np.eye(4) + name.endswith(("acosh", "arccosh"))
    needs_every_element = any(map(name.count, ("log", "recip", "cosh", "div", "mod", "remainder")))
    for kind in ["dense", "symmetric"] if needs_every_element else STORED:
        make = STORED[kind]
        try:
            gradient = tw.grad(loss)(make(x))
        except tw.InvalidError as error:
            assert "has no derivative" in str(error) and any(map(name.count, HAVE_NO_DERIVATIVE)), (
                kind
            )
            continue
        ahead, behind = (float(loss(make(x + h * direction))) for h in (1e-6, -1e-6))
        slope = np.vdot(gradient.to_numpy(), make(direction).to_numpy())
        assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-5, abs=1e-7), kind
