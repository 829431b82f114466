"""Every element type, and promotion as in NumPy 2."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import tilewise as tw
from tilewise.dtypes import supported

NUMPYS = [dtype for dtype in supported() if dtype != bfloat16]
x = np.array([[1, 2, 0, 0], [3, 1, 0, 0], [0, 0, 2, 1], [1, 0, 0, 3]])


def result_of(expression, names="i,j"):
    result = tw.Array()
    result[names] = expression
    return result.to_numpy()


@pytest.mark.many_plans
@pytest.mark.parametrize("dtype", supported(), ids=str)
def test_each_type_is_kept(device, dtype):
    given = x.astype(dtype)
    expected = (x @ x + x.T).astype(dtype)
    for sparse in (False, True):
        A = tw.asarray(given, tiles=2, sparse=sparse, device=device)
        assert A.nbytes == (12 if sparse else 16) * dtype.itemsize
        assert_array_equal(result_of(A["i,k"] * A["k,j"] + A["j,i"]), expected, strict=True)


@pytest.mark.many_plans
def test_arrays_promote_as_in_numpy():
    with tw.options(device="reference"):
        for first, second in itertools.product(NUMPYS, repeat=2):
            p, q = np.array([3, 1]).astype(first), np.array([2, 1]).astype(second)
            P, Q = tw.asarray(p)["i"], tw.asarray(q)["i"]
            assert_array_equal(result_of(P + Q, "i"), p + q, strict=True)
            assert_array_equal(result_of(P / Q, "i"), p / q, strict=True)


@pytest.mark.many_plans
@pytest.mark.parametrize("scalar", [True, 2, 2.5, 2j, np.float64(2.5), np.int8(2), np.array(2.5)])
def test_scalars_promote_as_in_numpy(scalar):
    for dtype in NUMPYS:
        p = np.array([3, 1]).astype(dtype)
        P = tw.asarray(p, device="reference")["i"]
        assert_array_equal(result_of(scalar * P, "i"), scalar * p, strict=True)
        assert_array_equal(result_of(scalar + P, "i"), scalar + p, strict=True)


def test_half_types_sum_in_float32(device):
    for dtype in (np.float16, bfloat16):
        ones = tw.ones((2, 4096), dtype, device=device)
        product = ones["i,k"] * ones["j,k"]
        assert_array_equal(result_of(product), np.full((2, 2), 4096, dtype), strict=True)
        total = tw.ones((2, 2), "float32", device=device)
        total["i,j"] += product
        assert_array_equal(total.to_numpy(), np.full((2, 2), 4097))
    mixed = ones["i,j"] + ones.astype("float16")["i,j"]
    assert result_of(mixed).dtype == np.float32
    assert result_of(2.5 * ones["i,j"]).dtype == bfloat16


def test_integers_stay_exact(device):
    big = np.array([[2**31 + 1, 1], [1, 2**30 + 3]])
    A = tw.asarray(big, device=device)
    assert_array_equal(result_of(A["i,k"] * A["k,j"] - 3 * A["i,j"]), big @ big - 3 * big)


def test_casts_that_lose_a_kind_are_refused():
    counts, flags = tw.asarray(x, "int8"), tw.asarray(x, bool)
    with pytest.raises(tw.InvalidError, match="same_kind"):
        counts["i,j"] *= 0.5
    with pytest.raises(tw.InvalidError, match="1000 does not fit in int8"):
        counts["i,j"] += 1000
    with pytest.raises(tw.InvalidError, match="booleans"):
        result_of(flags["i,j"] - flags["i,j"])
    assert_array_equal(counts.to_numpy(), x)
    with pytest.warns(np.exceptions.ComplexWarning):
        assert_array_equal(tw.asarray(x + 1j).astype(float).to_numpy(), x)
    single = tw.zeros((4, 4), "float32")
    single["i,j"] = tw.asarray(x / 3)["i,j"]
    assert_array_equal(single.to_numpy(), (x / 3).astype("float32"), strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "complex64"])
@pytest.mark.parametrize(
    "formula", [lambda x: 2 * (3 * x), lambda x: 0.5 * (True * (2 / x)), lambda x: 1j * (2 * x)]
)
def test_leading_python_numbers_stay_weak(dtype, formula):
    values, result = np.array([1, 2, 4]).astype(dtype), tw.Array()
    result["i"] = formula(tw.asarray(values, device="reference")["i"])
    np.testing.assert_array_equal(result.to_numpy(), formula(values), strict=True)
