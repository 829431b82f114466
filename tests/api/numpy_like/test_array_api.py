"""Where the standard's namespace is more than tilewise's own functions."""

import numpy as np
import pytest

import tilewise as tw
from tilewise import array_api as xp


def test_an_array_names_its_namespace():
    A = tw.ones(2)
    assert A.__array_namespace__() is A[1:].__array_namespace__(api_version="2024.12") is xp
    assert xp.sum is tw.sum and A.dtype == xp.float64
    with pytest.raises(tw.InvalidError, match=r"2024\.12"):
        A.__array_namespace__(api_version="2030.12")


def test_it_has_every_name_that_numpy_has_for_the_standard():
    names = "acos argsort astype bitwise_invert broadcast_arrays concat cumulative_sum finfo"
    names += " from_dlpack isdtype matrix_transpose permute_dims pow unique_all unstack vecdot"
    assert all(callable(getattr(xp, name)) for name in names.split())
    assert set(np.fft.__all__) <= set(xp.fft.__all__)
    assert set(np.linalg.__all__) <= set(xp.linalg.__all__)


def test_inspection(device):
    info = xp.__array_namespace_info__()
    with tw.options(device=device):
        assert info.default_device() == xp.zeros(1).device == device
        assert {"cpu", device} <= set(info.devices())
    assert info.dtypes(kind="real floating") == {"float32": xp.float32, "float64": xp.float64}
    assert info.default_dtypes()["indexing"] == xp.int64 and len(info.dtypes()) == 13
    assert xp.finfo(xp.complex64).eps == 2.0**-23 and xp.iinfo(xp.int8).min == -128


def test_asarray_shares_memory_where_it_can():
    x = np.zeros(2)
    xp.asarray(x, device="cpu")[0] = xp.from_dlpack(x)[1] = 1
    assert x.tolist() == [1, 1]


def test_conventions_are_numpys_and_not_scipys(device):
    a = np.array([[4.0, 2], [2, 3], [0, 1]])
    A = tw.asarray(a, device=device)
    assert xp.linalg.cholesky(A[:2])[0, 1] == 0 and tw.linalg.cholesky(A[:2])[1, 0] == 0
    assert xp.linalg.qr(A).Q.shape == (3, 2) and tw.linalg.qr(A)[0].shape == (3, 3)
    assert xp.linalg.solve(A[:2], xp.stack([A[:2]] * 3)).shape == (3, 2, 2)
