"""Elementwise functions in index expressions, against NumPy's own."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import tilewise as tw
from support.scale import SCALE
from tilewise.dtypes import supported
from tilewise.ir import functions

UFUNCS = [getattr(np, name) for name in functions.UFUNCS]
TYPES = supported()[:-1]  # NumPy has no rules for bfloat16


def evaluated(expression, names="i"):
    result = tw.Array()
    result[names] = expression
    return result


def awkward(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 8, 31, 63, 64, 100, -1, -2, -7, info.max // 2 + 2, info.max]
        return np.array([v for v in (*values, info.min) if v >= info.min], dtype)
    info = np.finfo(dtype)
    if dtype.kind == "f":
        sizes = [0, info.smallest_subnormal, 1e-3, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 25, 1e3, info.max]
    else:
        sizes = [0, info.tiny, 1e-5, 0.6, 1, 3, 25, np.log(info.max) + 0.1, 1e20, info.max]
    reals = np.array([*sizes, np.inf], info.dtype)
    reals = np.concatenate([reals, -reals, [np.nan]]).astype(info.dtype)
    if dtype.kind == "f":
        return reals
    return np.array(list(itertools.product(reals, reals))).view(dtype).ravel()


def arguments(ufunc, dtype):
    values = awkward(dtype)
    if ufunc.nin == 1:
        return [values]
    if dtype.kind == "c":
        values = np.array([0, 1, -1, 2, -3, 0.5, 1j, 1 + 2j, 1 - 2j, -0.3 + 0.4j, np.nan], dtype)
    x, y = (side.ravel() for side in np.meshgrid(values, values))
    return [x[y >= 0], y[y >= 0]] if ufunc is np.power and dtype.kind == "i" else [x, y]


def expected_of(ufunc, args):
    with np.errstate(all="ignore"):
        if args[0].dtype.kind != "c" or ufunc not in (np.log1p, np.expm1):
            return ufunc(*args)
        # NumPy's own formulas for these two lose small numbers, and overflow early.
        z = args[0].astype(complex)
        far = np.log((z.view(float) + np.tile([1, -0.0], len(z))).view(complex))
        far, sign = (far, -1) if ufunc is np.log1p else (np.exp(z) - 1, 1)
        series = z + sign * z**2 / 2 + z**3 / (3 if sign < 0 else 6)
        return np.where(abs(z) < 1e-4, series, far).astype(args[0].dtype)


def mismatches(actual, expected, ulps):
    if expected.dtype.kind not in "fc":
        return actual != expected
    info = np.finfo(expected.dtype)
    with np.errstate(all="ignore"):
        size = np.fmax(*(np.nan_to_num(abs(p), posinf=0) for p in (expected.real, expected.imag)))
        slack = ulps * (size * info.eps + info.smallest_subnormal)
        parts = [(actual.real, expected.real), (actual.imag, expected.imag)]
        right = [(a == e) | (np.isnan(a) & np.isnan(e)) | (abs(a - e) <= slack) for a, e in parts]
    return ~(right[0] & right[1])


def check_function(ufunc, dtype, device):
    args = arguments(ufunc, dtype)
    if dtype.kind == "c" and ufunc in (np.sign, np.reciprocal, np.square, np.exp2):
        # Plain arithmetic, whose overflows and infinities depend on the formula.
        args = [args[0][(abs(args[0]) > 1e-10) & (abs(args[0]) < 5)]]
    if ufunc is np.reciprocal and dtype.kind in "biu":
        args = [args[0][args[0] != 0]]  # NumPy leaves 1 / 0 to the processor
    operands = [tw.asarray(x, device=device)["i"] for x in args]
    try:
        expected = expected_of(ufunc, args)
        if ufunc is np.nextafter and expected.dtype == np.float16:
            raise TypeError("refused on purpose")
    except TypeError:
        with pytest.raises(tw.InvalidError, match="is not defined for"):
            evaluated(ufunc(*operands))
        return
    actual = evaluated(ufunc(*operands)).to_numpy()
    assert actual.dtype == expected.dtype
    wrong = mismatches(actual, expected, 16 if dtype.kind == "c" else 6)
    shown = [(*(x[n] for x in args), actual[n], expected[n]) for n in np.flatnonzero(wrong)[:6]]
    assert not wrong.any(), f"{ufunc.__name__} of {dtype}: {shown}"


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_types_and_special_values(ufunc):
    for dtype in TYPES:
        check_function(ufunc, dtype, "reference")


@pytest.mark.parametrize("seed", range(24 * SCALE))
def test_compiled_functions(tuned_device, seed):
    """The seeds go through all pairs of a function and a type, in a scattered order."""
    ufunc, dtype = divmod(seed * 331 % (len(UFUNCS) * len(TYPES)), len(TYPES))
    check_function(UFUNCS[ufunc], TYPES[dtype], tuned_device)


@pytest.mark.parametrize("name", ["sqrt", "log", "arcsin", "arccos", "arctan", "arccosh", "sinh"])
def test_signed_zeros_choose_the_side_of_a_cut(name):
    parts = [0.0, -0.0, 0.5, -0.5, 2.0, -2.0]
    z = np.array([complex(x, y) for x in parts for y in parts])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(z)
    actual = evaluated(getattr(np, name)(tw.asarray(z, device="reference")["i"])).to_numpy()
    np.testing.assert_array_equal(np.signbit(actual.view(float)), np.signbit(expected.view(float)))


@pytest.mark.parametrize(
    "ufunc", [np.less, np.equal, np.maximum, np.power, np.bitwise_and, np.hypot]
)
def test_mixed_types_and_numbers_promote_as_in_numpy(ufunc):
    arrays = [
        np.array([0, 1, 3]).astype(t) for t in ("?", "i1", "u1", "i8", "u8", "f2", "f4", "c8")
    ]
    numbers = [True, 2, 0, 0.5, 2j, np.float32(3), np.int16(2)]
    for x, y in [*itertools.product(arrays, arrays + numbers), *itertools.product(numbers, arrays)]:
        args = [tw.asarray(v, device="reference")["i"] if np.ndim(v) else v for v in (x, y)]
        try:
            with np.errstate(all="ignore"):
                expected = ufunc(x, y)
        except TypeError:
            with pytest.raises(tw.InvalidError):
                evaluated(ufunc(*args))
            continue
        actual = evaluated(ufunc(*args)).to_numpy()
        assert actual.dtype == expected.dtype, (x, y)
        assert not mismatches(actual, expected, 16).any(), (x, y)


def test_integers_compare_by_value():
    for x in map(awkward, map(np.dtype, ["u1", "i8", "u8"])):
        X = tw.asarray(x, device="reference")["i"]
        for n in (-(10**400), -(2**63) - 1, -1, 300, 2**63 - 1, 2**63, 2**64 - 1, 2**64):
            for test in (np.less, np.equal, np.greater_equal):
                assert (
                    evaluated(test(X, n)).to_numpy().tolist() == test(x.astype(object), n).tolist()
                )


def test_half_floats_meet_numbers_in_their_own_type(device):
    for dtype in (np.float16, ml_dtypes.bfloat16):
        X = tw.asarray(np.array([0.1, 0.2], dtype), device=device)["i"]
        assert evaluated(X == 0.1).to_numpy().tolist() == [True, False]
        assert evaluated(np.exp(X)).dtype == dtype


def test_negative_powers_of_integers(device):
    N = tw.asarray([1, -1, -1, 5, 2], device=device)["i"]
    with pytest.raises(tw.InvalidError, match="negative integer powers"):
        evaluated(N**-2)
    exponents = tw.asarray([-3, -3, -2, -1, 10], device=device)["i"]
    assert evaluated(N**exponents).to_numpy().tolist() == [1, -1, 1, 0, 1024]
    assert evaluated(N**-2.0).to_numpy()[3] == pytest.approx(0.04)


def test_a_function_bounds_einsteins_rule_like_a_bracket(device):
    a, b, e = np.random.default_rng(0).random((3, 4, 4))
    A, B, E = (tw.asarray(x, tiles=3, device=device) for x in (a, b, e))
    cases = [
        (np.exp(A["i,k"] * B["k,j"]), np.exp(a @ b)),
        (np.exp(A["i,k"]) * B["k,j"], np.exp(a) @ b),
        ((A["i,k"] * B["k,j"]) ** 2 * E["k,k"], np.einsum("ik,kj,kk->ij", a**2, b**2, e)),
        (np.maximum(A["i,k"], B["k,j"]).min("k"), np.maximum(a[:, :, None], b).min(1)),
        (np.sqrt(A["i,j"] * -1 + 0j).conj().imag, np.sqrt(-a + 0j).conj().imag),
        ((A["i,j"] * 4).astype("i1") % 3, (a * 4).astype("i1") % 3),
    ]
    for expression, expected in cases:
        np.testing.assert_allclose(evaluated(expression, "i,j").to_numpy(), expected)
    with pytest.raises(tw.InvalidError, match="neither summed"):
        evaluated(np.maximum(A["i,k"], B["k,j"]), "i,j")
    with pytest.raises(tw.InvalidError, match="ambiguous"):
        evaluated(np.maximum(A["i,k"] * B["k,j"], A["i,j"]) * E["k,k"], "i,j")


@pytest.mark.one_process("it counts kernels or bytes, or reads a description")
def test_a_function_fuses_into_one_pass():
    A = tw.ones((4, 4))
    plan = (np.exp(A["i,j"]) * abs(A["j,i"]) ** 2).explain("i,j")
    assert len(plan.kernels) == 1 and not plan.scratch and "exp(x1[i,j])" in plan
    assert "operations on x1" in np.arcsin(tw.ones(3, complex)["i"]).explain("i")


@pytest.mark.parametrize(
    "function, tiles",
    [
        (lambda s, t, d: np.sin(s), 2),
        (lambda s, t, d: np.cos(s), None),
        (lambda s, t, d: s**2, 2),
        (lambda s, t, d: abs(s) ** 1.7, 2),
        (lambda s, t, d: s**0, None),
        (lambda s, t, d: 2**s, None),
        (lambda s, t, d: s % 0.3, 2),
        (lambda s, t, d: s > 0.1, 2),
        (lambda s, t, d: s > -0.1, None),
        (lambda s, t, d: s >= 1e-60, 2),
        (lambda s, t, d: s.astype("f4") >= 1e-60, None),
        (lambda s, t, d: s == t, None),
        (lambda s, t, d: s != t, 3),
        (lambda s, t, d: np.maximum(s, 0), 2),
        (lambda s, t, d: np.maximum(s, d), None),
        (lambda s, t, d: np.arctan2(s, 0.0), 2),
        (lambda s, t, d: np.arctan2(s, -0.0), None),
        (lambda s, t, d: np.logical_and(s, t), 1),
        (lambda s, t, d: np.where(s > 0, d, 0), 2),
        (lambda s, t, d: np.where(d > 0, s, t), 3),
        (lambda s, t, d: np.where(s > 0, 1, t), 3),
        (lambda s, t, d: np.where(s > 0, 0, 1.5), None),
        (lambda s, t, d: np.exp(s) * t, 2),
    ],
)
def test_sparsity_is_kept_where_zeros_stay_zero(function, tiles):
    s, t, d = np.random.default_rng(1).standard_normal((3, 6, 6))
    s *= np.kron([[1, 0, 0], [0, 0, 1], [0, 0, 0]], np.ones((2, 2))) != 0
    t *= np.kron([[1, 0, 0], [0, 0, 0], [0, 1, 0]], np.ones((2, 2))) != 0
    s, t = s + 0.0, t + 0.0
    arrays = [tw.asarray(x, tiles=2, sparse=x is not d, device="reference") for x in (s, t, d)]
    result = evaluated(function(*(A["i,j"] for A in arrays)), "i,j")
    np.testing.assert_allclose(result.to_numpy(), function(s, t, d))
    assert (result.stored_tiles if result.sparse else None) == tiles


@pytest.mark.parametrize("seed", range(12 * SCALE))
def test_reductions_over_names_count_absent_tiles(seed):
    rng = np.random.default_rng(seed)
    x = (rng.standard_normal((6, 4, 6)) + rng.choice([-9, 0, 9])).astype(rng.choice(["f8", "i2"]))
    x *= np.kron(rng.random((3, 2, 3)) < rng.choice([0.3, 0.8]), np.ones((2, 2, 2), bool))
    if x.dtype.kind == "f":
        x.flat[rng.integers(x.size)] = np.nan
    X = tw.asarray(x, tiles=2, sparse=True, device="reference")["i,j,k"]
    for op in ("min", "max", "prod"):
        for summed, axes, left in [("j", 1, "i,k"), ("k,i", (0, 2), "j"), ("i,j,k", None, "")]:
            with tw.options(memory_limit=4096):
                actual = evaluated(getattr(X, op)(summed), left).to_numpy()
            np.testing.assert_allclose(actual, getattr(x, op)(axes))


def test_functions_of_more_operands_than_one_kernel_takes():
    xs = np.random.default_rng(2).random((40, 5))
    terms = [tw.asarray(x, device="reference")["i"] for x in xs]
    actual = evaluated(np.where(sum(terms[:14]) > 7, sum(terms[14:28]), sum(terms[28:])))
    expected = np.where(xs[:14].sum(0) > 7, xs[14:28].sum(0), xs[28:].sum(0))
    np.testing.assert_allclose(actual.to_numpy(), expected)


def test_screening_does_not_see_through_functions():
    p = np.kron(np.array([[1, 1e-12], [1e-12, 1]]), np.ones((2, 2)))
    P = tw.asarray(p, tiles=2, sparse=True, device="reference")
    with tw.options(threshold=1e-4):
        for expression, expected in [
            (np.cbrt(P["i,k"] * P["k,j"]), np.cbrt(p @ p)),
            (np.log(P["i,k"]) * P["k,j"], np.log(p) @ p),
            (np.sign(P["i,j"]), np.sign(p)),
        ]:
            np.testing.assert_allclose(evaluated(expression, "i,j").to_numpy(), expected)
        np.testing.assert_allclose(evaluated(P["i,j"].min("j")).to_numpy(), p.min(1))


def random_term(rng, depth, names):
    """An expression with two free names, and its value."""
    if not depth:
        x = rng.standard_normal((6, 6)) * np.kron(rng.choice([0, 1e-5, 1], (3, 2)), np.ones((2, 3)))
        tiles, sparse = int(rng.integers(1, 4)), bool(rng.random() < 0.8)
        return tw.asarray(x + 0.0, tiles=tiles, sparse=sparse, device="reference")[names], x + 0.0
    choice, (i, j), k = rng.integers(9), names.split(","), f"k{depth}"
    own = (f"{i},{k}", f"{k},{j}") if choice < 3 else (names, names)
    (X, x), (Y, y) = (random_term(rng, rng.integers(depth // 2, depth), n) for n in own)
    if choice == 0:
        return (X * Y).sum(k), x @ y
    if choice < 3:
        op = "max" if choice == 1 else "prod"
        return getattr(np.tanh(X * Y), op)(k), getattr(np.tanh(x[:, :, None] * y), op)(1)
    function = [
        lambda a, b: a - 2 * b,
        lambda a, b: np.cos(a) * b,
        lambda a, b: np.maximum(a, b),
        lambda a, b: np.where(a > 0.25, b, 0),
        lambda a, b: np.sin(a) + abs(b) ** 1.5,
        lambda a, b: np.minimum(a, 0.5) * b,
    ][choice - 3]
    return function(X, Y), function(x, y)


@pytest.mark.parametrize("seed", range(16 * SCALE))
def test_random_trees_of_functions_products_and_reductions(seed):
    rng = np.random.default_rng(seed)
    expression, expected = random_term(rng, 4, "i,j")
    with tw.options(threshold=rng.choice([0, 1e-3])):
        result = evaluated(expression, "i,j")
    assert np.linalg.norm(result.to_numpy() - expected) <= result.screening_error + 1e-11


@pytest.mark.one_process("it counts kernels or bytes, or reads a description")
def test_functions_of_products_are_sliced_to_fit():
    a = np.random.default_rng(3).standard_normal((64, 64)) / 8
    A = tw.asarray(a, tiles=16, device="reference")
    expression = np.exp(A["i,k"] * A["k,j"]).max("j")
    with tw.options(memory_limit=8192):
        assert 0 < expression.explain("i").scratch <= 8192
        np.testing.assert_allclose(evaluated(expression).to_numpy(), np.exp(a @ a).max(1))
        assert expression.min() == pytest.approx(np.exp(a @ a).max(1).min())
        total = evaluated(np.exp(A["i,k"] * A["k,j"]).max("i,j") + 1, "")
        assert total.item() == pytest.approx(np.exp(a @ a).max() + 1)
    b = np.kron([[1, 1, 1], [1, 0, 1]], np.ones((2, 100))) * np.random.default_rng(4).normal(
        1, 0.1, 300
    )
    B = tw.asarray(b, tiles=(2, 100), sparse=True, device="reference")
    for op in ("min", "max", "prod"):
        with tw.options(memory_limit=4096):
            actual = evaluated(
                getattr(tw.eye(4, tiles=2, sparse=True, device="reference")["i,k"] * B["k,j"], op)(
                    "j"
                )
            )
        np.testing.assert_allclose(actual.to_numpy(), getattr(b, op)(1))
