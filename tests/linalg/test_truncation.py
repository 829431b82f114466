import numpy as np
import pytest
import scipy.linalg

import tilewise as tw
from support.linalg_cases import (
    SEEDS,
    as_matrix,
    block_diagonal,
    check_orthonormal,
    close,
    square,
    with_spectrum,
)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("limits", [{"max_rank": 3}, {"max_discarded": 0.1}])
def test_eigh_keeps_the_values_of_largest_magnitude(tuned_device, seed, limits):
    A, split, a, rows, _ = square(
        seed, tuned_device, lambda m: m + m.conj().T - 4 * len(m) ** 0.5 * np.eye(len(m))
    )
    W, V = found = tw.linalg.eigh(A, sort=True, **limits, **split)
    w, v, exact = W.to_numpy(), as_matrix(V, len(rows)), scipy.linalg.eigvalsh(a)
    exact = exact[np.argsort(-abs(exact))]
    shares = np.cumsum(exact[::-1] ** 2)[::-1] / np.sum(exact**2)
    close(w, np.sort(exact[: limits.get("max_rank", np.sum(shares > 0.1))]))
    close(a @ v, v * w)
    close(np.linalg.norm(v * w @ v.conj().T - a) ** 2, found.discarded * np.sum(exact**2))


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(
    "subset",
    [
        {"subset_by_index": (0, 6)},
        {"subset_by_index": (90, 200)},
        {"subset_by_value": (0.95, 2)},
        {"max_rank": 9},
    ],
)
def test_subsets_of_large_sectors(tuned_device, dtype, subset):
    rng, values = np.random.default_rng(0), np.repeat(np.linspace(-1, 1.01, 70), 3)
    bases = [with_spectrum(rng, (n, n), np.ones(n), dtype) for n in (110, 100)]
    spectra = np.split(rng.permutation(values), [110])
    a = block_diagonal(
        [q * w @ q.conj().T for q, w in zip(bases, spectra, strict=True)], tuned_device
    )
    w, v = (x.to_numpy() for x in tw.linalg.eigh(a, sort=True, **subset))
    largest = np.sort(values[np.argsort(-abs(values))[:9]])
    close(w, largest if "max_rank" in subset else scipy.linalg.eigvalsh(a.to_numpy(), **subset))
    close(a.to_numpy() @ v, v * w)
    check_orthonormal(v)


@pytest.mark.parametrize("scale", [1, 1e-9])
@pytest.mark.parametrize(("rank", "kept"), [(1, 1), (2, 1), (3, 1), (4, 4), (5, 4), (6, 6)])
def test_a_multiplet_is_dropped_whole(tuned_device, scale, rank, kept):
    rng, spectra = (
        np.random.default_rng(0),
        ([scale / 2, scale / 4], [1, scale / 2], [scale / 2, scale / 4]),
    )
    bases = [with_spectrum(rng, (2, 2), np.ones(2)) for _ in spectra]
    a = block_diagonal([q * w @ q.T for q, w in zip(bases, spectra, strict=True)], tuned_device)
    found = tw.linalg.svd(a, max_rank=rank, degeneracy=1e-10)
    assert found.s.shape == tw.linalg.eigh(a, max_rank=rank, degeneracy=1e-10)[0].shape == (kept,)
    assert tw.linalg.svd(a, max_rank=rank).s.shape == (rank,)
    exact = np.sort(np.ravel(spectra))[::-1]
    np.testing.assert_allclose(found.discarded, np.sum(exact[kept:] ** 2) / np.sum(exact**2), 1e-5)


def test_a_first_multiplet_stays_whole_if_the_rank_allows(tuned_device):
    a = tw.asarray(np.diag([1, 1, 1, 0.1]), device=tuned_device)
    assert tw.linalg.svd(a, max_discarded=0.9, degeneracy=1e-10).s.shape == (3,)
    assert tw.linalg.svd(a * 0, max_rank=2, degeneracy=1e-10).s.shape == (2,)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("last", [1e-60, 1e-3, 0])
def test_a_randomized_svd_reports_its_true_error(tuned_device, dtype, last):
    rng, shapes = np.random.default_rng(0), [(120, 90), (5, 3), (70, 100)]
    spectra = [np.geomspace(1, last or 1e-9, min(s)) * rng.random() for s in shapes]
    spectra = [values * (last or np.arange(len(values)) < 2) / (last or 1) for values in spectra]
    blocks = [with_spectrum(rng, *given, dtype) for given in zip(shapes, spectra, strict=True)]
    a, exact = block_diagonal(blocks, tuned_device), np.sort(np.concatenate(spectra))[::-1]
    found = tw.linalg.svd(a, max_rank=12, method="randomized", sort=True)
    u, s, vh = (x.to_numpy() for x in found)
    check_orthonormal(u)
    check_orthonormal(vh.T)
    np.testing.assert_allclose(s, exact[:12], rtol=1e-3 if last == 1e-3 else 0, atol=1e-14)
    error = np.linalg.norm(u * s @ vh - a.to_numpy()) / np.linalg.norm(exact)
    np.testing.assert_allclose(found.discarded**0.5, error, rtol=1e-9, atol=1e-14)
    again = tw.linalg.svd(a, max_rank=12, method="randomized", sort=True)
    assert np.array_equal(again.U.to_numpy(), u) and found.U.rule == tw.Rule((1, -1))
