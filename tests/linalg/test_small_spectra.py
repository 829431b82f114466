"""The native SVD and eigensolver of small matrices, against LAPACK."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from support.scale import SCALE
from tilewise.compute.cpu.machine import AVX2, AVX512, NEON
from tilewise.compute.cpu.spectral import kernels


def matrices(rng, dtype, height, width):
    """Random ones, and those on which reflections underflow or QR steps stall."""

    def random(*shape):
        return rng.normal(size=(*shape, 2)) @ ([1, 1j] if dtype == "c16" else [1, 0])

    rank = min(height, width)
    left, right = np.linalg.qr(random(height, rank)).Q, np.linalg.qr(random(width, rank)).Q.T
    for values in np.logspace(0, -20, rank), rng.integers(0, 3, rank), 1 + 1e-15 * np.arange(rank):
        yield left * values @ right
    yield random(height, width)
    yield random(height, width) * 10.0 ** rng.integers(-90, 90)
    yield random(height, width) * 10.0 ** rng.integers(-40, 40, (height, 1))
    yield random(height, width) * np.logspace(-60, 0, width)
    yield random(height, width) * (rng.random((height, width)) < 2 / width)
    yield np.triu(np.tril(rng.integers(0, 2, (height, width)), 1)).astype(dtype)
    for constant in 0, 1:
        yield np.full((height, width), constant, dtype)
    yield np.eye(height, width, 1, dtype)
    yield random(2 * height, width)[::-2]


def assert_orthonormal(rows):
    assert_allclose(rows @ rows.conj().T, np.eye(len(rows)), atol=3e-14)


@pytest.mark.parametrize("machine", [AVX512, AVX2, NEON], ids=lambda machine: machine.unit)
@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_the_kernels_are_backward_stable(dtype, machine, monkeypatch):
    monkeypatch.setattr(kernels, "host_machine", lambda: machine)
    rng, most = np.random.default_rng(0), machine.vector_bytes
    for shape in [(1, 1), (1, 9), (2, 2), (most, most), *rng.integers(1, most, (8 * SCALE, 2))]:
        for a in matrices(rng, dtype, *shape):
            u, s, vh = kernels.svd(a)
            assert_allclose(s, np.linalg.svdvals(a), 0, 3e-14 * s[0])
            assert_allclose(u * s @ vh, a, 0, 3e-14 * s[0])
            assert_orthonormal(u.T)
            assert_orthonormal(vh)
            assert not np.signbit(s).any()
        for half in matrices(rng, dtype, shape[0], shape[0]):
            w, v = kernels.eigh(a := half + half.conj().T)
            assert_allclose(w, np.linalg.eigvalsh(a), 0, 3e-14 * abs(w).max())
            assert_allclose(v * w @ v.conj().T, a, 0, 3e-14 * abs(w).max())
            assert_orthonormal(v)


@pytest.mark.parametrize("least", [1e-30, 1e-99, 1e-200, 1e-320])
def test_a_diagonal_keeps_all_its_digits(least):
    values = [3.0, 0.1, least]
    a = tw.asarray(np.diag(values), device="cpu")
    assert_array_equal(tw.linalg.svd(a).s.to_numpy(), values)
    assert_array_equal(tw.linalg.eigh(a)[0].to_numpy(), values[::-1])


CALLS = [
    ("svd", {}),
    ("svd", {"full_matrices": False}),
    ("svd", {"rows": (2, 0), "max_rank": 4}),
    ("svd", {"columns": 1, "max_discarded": 0.3, "degeneracy": 0.05}),
    ("eigh", {"rows": (0, 1)}),
    ("eigh", {"rows": (3, 2), "columns": (1, 0), "max_rank": 3}),
    *((name, {"mode": mode}) for name in ("qr", "lq") for mode in (None, "economic", "full")),
    ("qr", {"rows": (1, 2), "positive": True}),
    ("lq", {"rows": 1, "positive": True}),
    ("qr", {"mode": "r"}),
    ("lq", {"mode": "l"}),
]


@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize(("name", "keywords"), CALLS)
def test_a_lone_matrix_gets_what_any_sector_does(name, keywords, dtype, plain_options):
    rng, is_split = np.random.default_rng(0), {"rows", "columns"} & keywords.keys()
    for extents in rng.integers(1, 6, (12, 3)).tolist():
        shape = 2 * extents[:2] if name == "eigh" else extents if is_split else extents[:2]
        x = rng.normal(size=(*shape, 2)) @ ([1, 1j] if dtype == "c16" else [1, 0])
        if name == "eigh":
            x = x + x.transpose(2, 3, 0, 1).conj() * (1 + 1e-12)
        a, results = tw.asarray(x.T, tiles=2, device="cpu").T, []
        for limit in None, 1 << 30:  # which takes the general way
            with tw.options(memory_limit=limit):
                results.append(getattr(tw.linalg, name)(a, **keywords))
        assert getattr(results[0], "discarded", 0) == getattr(results[1], "discarded", 0)
        for ours, general in zip(*results, strict=True):
            assert ours._contents().layout is general._contents().layout
            assert_array_equal(ours.to_numpy(), general.to_numpy(), strict=True)
