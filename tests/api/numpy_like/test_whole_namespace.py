"""Promises that are held against every function of the namespace with arguments found by name."""

import inspect
import warnings

import numpy as np
import pytest

import tilewise as tw
from tilewise import array_api as xp

# Positive definite, in tiles of 2 of which one is far smaller than the other.
X = np.kron(np.diag([1, 1e-4]), [[2, 1], [1, 3]])
ARRAY = object()
BY_PARAMETER = {
    **dict.fromkeys(("A", "a", "a1", "a2", "ar", "arr", "array", "ary", "b", "m", "v"), ARRAY),
    **dict.fromkeys(("x", "x1", "x2", "y", "z", "obj", "condition", "element", "values"), ARRAY),
    **dict.fromkeys(("arrays", "tup", "args", "xi"), (ARRAY, ARRAY)),
    **dict.fromkeys(("kth", "pad_width", "q", "repeats", "reps", "shift", "fill_value"), 1),
    **{"axis": 0, "axis1": 0, "axis2": 1, "source": 0, "destination": 1, "indices": [0, 3], "n": 3},
    **{"shape": (2, 4, 4), "dtype": "c16", "indices_or_sections": 2, "window_shape": (2, 2)},
    **{"test_elements": [2], "keys": ARRAY},
}
OWN = {
    "block": lambda f, a: f([[a, a]]),
    "compress": lambda f, a: f([True, True], a, 0),
    "cross": lambda f, a: f(a[:, 1:], a[:, :3]),
    "cumulative_prod": lambda f, a: f(a, axis=0),
    "cumulative_sum": lambda f, a: f(a, axis=0),
    "delete": lambda f, a: f(a, 0, 0),
    "einsum": lambda f, a: f("ij,jk", a, a),
    "expand_dims": lambda f, a: f(a, 1),
    "reshape": lambda f, a: f(a, (2, 8)),
    "searchsorted": lambda f, a: f(a[0, ::-1][2:], a),
    "squeeze": lambda f, a: f(a[None]),
    "take_along_axis": lambda f, a: f(a, np.array([[3], [2], [1], [2]]), 1),
    "where": lambda f, a: f(True, a, a),
    "linalg.outer": lambda f, a: f(a[3], a[2]),
    "linalg.tensorinv": lambda f, a: f(a, 1),
    "linalg.tensorsolve": lambda f, a: f(a, a[3]),
}
OWN["linalg.cross"] = OWN["cross"]
# These take no array of floats, or give no array.
LEFT_OUT = """arange linspace empty eye full identity indices ones tri zeros fft.fftfreq
can_cast finfo iinfo isdtype result_type bincount linalg.LinAlgError invert left_shift right_shift
bitwise_and bitwise_or bitwise_xor bitwise_invert bitwise_left_shift bitwise_right_shift
fft.rfftfreq"""
NAMES = [name for name in dir(xp) if not name.startswith("_") and callable(getattr(xp, name))]
NAMES += [f"{part}.{name}" for part in ("linalg", "fft") for name in getattr(xp, part).__all__]
NAMES = [name for name in NAMES if name not in LEFT_OUT.split()]


@pytest.fixture(autouse=True)
def quietly():
    with tw.options(device="reference"), warnings.catch_warnings(action="ignore"):
        yield


def found(module, name):
    part, _, last = name.rpartition(".")
    if module is np and name == "sliding_window_view":
        module = np.lib.stride_tricks
    return getattr(getattr(module, part) if part else module, last, None)


def called(module, name, a, **keywords):
    """The arrays that a function gives."""
    function, arguments = found(module, name), []
    for p in inspect.signature(found(xp, name)).parameters.values():
        if p.default is p.empty and p.kind is not p.VAR_KEYWORD and name not in OWN:
            value = BY_PARAMETER[p.name]
            value = a if value is ARRAY else [a, a] if value == (ARRAY, ARRAY) else value
            arguments += value if p.kind is p.VAR_POSITIONAL else [value]
    result = OWN[name](function, a) if name in OWN else function(*arguments, **keywords)
    results = result if isinstance(result, tuple | list) else [result]
    return [x for x in results if isinstance(x, tw.Array | np.ndarray)]


def check_bounds(results, exact):
    for result, expected in zip(results, exact, strict=True):
        ours, true = (np.nan_to_num(x.to_numpy().astype(complex)) for x in (result, expected))
        assert np.linalg.norm(ours - true) <= result.screening_error * (1 + 1e-9)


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
