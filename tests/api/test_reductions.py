import math

import numpy as np
import pytest

import tilewise as tw

x = np.arange(1.0, 17).reshape(4, 4)


def test_every_reduction_gives_a_python_number(device):
    z = x + 1j * x.T
    X, Z = tw.asarray(x - 3.5, device=device)["i,j"], tw.asarray(z, device=device)
    results = [X.sum(), X.prod(), X.min(), X.max(), X.abs_min(), X.abs_max(), X.squared_norm()]
    y = x - 3.5
    assert results == pytest.approx([y.sum(), y.prod(), -2.5, 12.5, 0.5, 12.5, (y * y).sum()])
    assert {type(result) for result in results} == {float}
    assert Z["i,j"].dot(Z["j,i"]) == pytest.approx((z * z.T).sum())
    assert Z["i,j"].inner(Z["j,i"]) == pytest.approx((z.conj() * z.T).sum())
    assert (Z["i,k"] * Z["k,j"] - Z["i,j"]).norm() == pytest.approx(np.linalg.norm(z @ z - z))


def test_absent_tiles_count_as_zeros(device):
    S = tw.from_tiles({(0, 1): x}, (8, 8), 4, device=device)["i,j"]
    assert (S.min(), S.max(), S.abs_min(), S.prod(), (-S).max()) == (0, 16, 0, 0, 0)
    assert (1e300 * S).prod() == 0
    assert math.isnan((math.nan * S).min()) and math.isnan((math.inf * S).prod())
    assert (S + 1).min() == 1
    nothing = tw.zeros((8, 8), tiles=4, sparse=True, device=device)["i,j"]
    assert (nothing.max(), nothing.norm(), nothing.prod(), nothing.dot(S)) == (0, 0, 0, 0)


@pytest.mark.parametrize("scale", [1e-200, 1e200, 1e-320])
def test_norms_neither_overflow_nor_underflow(device, scale):
    norm = tw.asarray([3 * scale, 4 * scale], device=device)["i"].norm()
    assert norm == pytest.approx(5 * scale, rel=1e-3 if scale < 1e-308 else 1e-14, abs=0)


def test_integers_are_summed_exactly(device):
    small = tw.asarray(np.array([-128, 127, 127, 127], np.int8), device=device)["i"]
    assert (small.sum(), small.abs_max(), small.prod()) == (253, 128, -128 * 127**3)
    assert small.dot(small) == (small * small).sum() == 128**2 + 3 * 127**2
    assert tw.asarray([2**60, 1], device=device)["i"].sum() == 2**60 + 1
    assert tw.asarray([True, True, False], device=device)["i"].sum() == 2


def test_no_elements(device):
    empty = tw.zeros((0, 3), device=device)["i,j"]
    assert (empty.sum(), empty.prod(), empty.norm()) == (0, 1, 0)
    with pytest.raises(tw.InvalidError, match="no elements"):
        empty.max()


def test_free_names():
    X = tw.asarray(x)
    product = X["i,j"] * X["i,j"]
    assert product.sum() == (x * x).sum()
    assert product.keep("i,j").max() == 256
    assert product.keep("i").max() == (x * x).sum(1).max()
    with pytest.raises(tw.InvalidError, match="keep"):
        product.max()
    with pytest.raises(tw.InvalidError, match="same free names"):
        X["i,j"].dot(X["i,k"])
    with pytest.raises(tw.InvalidError, match="complex"):
        (1j * X["i,j"]).max()
