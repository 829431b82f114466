import numpy as np
import pytest
import scipy.linalg

import tilewise as tw
from support.linalg_cases import SEEDS, as_matrix, block_diagonal, close, deficient, noise, square


def same_set(found, expected):
    distances = abs(found[:, None] - expected)
    assert len(found) == len(expected)
    close([distances.min(axis=0), distances.min(axis=1)], np.zeros((2, len(found))))


@pytest.mark.on_ranks
@pytest.mark.parametrize("seed", SEEDS)
def test_eig_agrees_with_scipy(tuned_device, seed):
    A, split, a, rows, _ = square(seed, tuned_device, deficient if seed % 5 == 0 else np.copy)
    B, _, b, *_ = square(seed, tuned_device, lambda m: m @ m.conj().T / len(m))
    for metric, dense in ((None, np.eye(len(a))), (B, b)):
        W, L, V = tw.linalg.eig(A, metric, left=True, **split)
        w, left, v = W.to_numpy(), as_matrix(L, len(rows)).conj().T, as_matrix(V, len(rows))
        same_set(w, scipy.linalg.eigvals(a, dense))
        close(a @ v, dense @ v * w)
        close(left @ a, w[:, None] * left @ dense)
        close(np.linalg.norm(v, axis=0), np.ones(len(a)))
        same_set(tw.linalg.eig(A, metric, right=False, **split).to_numpy(), w)
        assert (V.rule is None) == (A.rule is None) and W.axes[0] == V.axes[-1]
        assert (V.dtype.kind == "c") == (a.dtype.kind == "c" or w.imag.any())


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_eig_at_any_scale(tuned_device, scale):
    w = tw.linalg.eig(tw.asarray(np.array([[1, 2], [0, 3]]) * scale, device=tuned_device))[0]
    close(w.to_numpy() / scale, [1, 3])


def test_a_singular_metric_gives_an_infinite_value(tuned_device):
    a, b = (tw.asarray(np.diag(d), device=tuned_device) for d in ([1.0, 2.0], [1.0, 0.0]))
    assert sorted(abs(tw.linalg.eig(a, b)[0].to_numpy())) == [1, np.inf]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["expm", "sqrtm"])
@pytest.mark.parametrize(
    "made",
    [
        lambda m: m / 4,
        lambda m: (m.T - np.eye(len(m)) * m.trace() / len(m) * 1.1) / 4,
        lambda m: -(m + m.conj().T) / 8,
    ],
    ids=["plain", "indefinite", "hermitian"],
)
def test_functions_agree_with_scipy(tuned_device, seed, name, made):
    A, split, a, rows, _ = square(seed, tuned_device, made)
    F = getattr(tw.linalg, name)(A, **split)
    found, expected = as_matrix(F, len(rows)), getattr(scipy.linalg, name)(a)
    # On the negative axis, rounding decides which root SciPy takes for a complex matrix.
    if name == "sqrtm" and a.dtype.kind == "c" and np.allclose(a, a.conj().T):
        w, v = scipy.linalg.eigh(a)
        expected = v * np.sqrt(w + 0j) @ v.conj().T
    close(found, expected)
    assert (F.rule is None) == (A.rule is None) and F.dtype == expected.dtype


@pytest.mark.parametrize("seed", SEEDS)
def test_the_root_of_a_semidefinite_matrix_is_hermitian(tuned_device, seed):
    A, split, a, rows, _ = square(
        seed, tuned_device, lambda m: deficient(m) @ deficient(m).conj().T
    )
    root = as_matrix(tw.linalg.sqrtm(A, **split), len(rows))
    close(root @ root, a)
    close(root, root.conj().T)
    assert root.dtype == a.dtype


def test_the_exponential_of_a_raising_operator_has_no_rule(device):
    axis = tw.Axis([1, 1, 1], charges=[0, 1, 2])
    up = tw.ones((3, 3), tiles=axis, rule=tw.Rule((1, -1), 1), device=device)
    found = tw.linalg.expm(up)
    close(found.to_numpy(), scipy.linalg.expm(up.to_numpy()))
    close(
        tw.linalg.expm(tw.zeros((3, 3), tiles=1, sparse=True, device=device)).to_numpy(), np.eye(3)
    )
    assert found.rule is None


@pytest.mark.on_ranks
@pytest.mark.parametrize("seed", SEEDS)
def test_determinants_agree_with_numpy(tuned_device, seed):
    A, split, a, *_ = square(seed, tuned_device, lambda m: m / len(m) ** 0.5)
    close([x.item() for x in tw.linalg.slogdet(A, **split)], np.linalg.slogdet(a))
    np.testing.assert_allclose(tw.linalg.det(A, **split).item(), scipy.linalg.det(a), rtol=1e-11)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_sign_counts_the_places_of_the_sectors(tuned_device, seed):
    rng = np.random.default_rng(seed)
    a = scipy.linalg.block_diag(*(noise(rng, (n, n), False) for n in (1, 2, 3)))
    a = a[rng.permutation(6)][:, rng.permutation(6)]
    A = tw.asarray(a.reshape(2, 3, 6), tiles=1, sparse=True, device=tuned_device)
    close(tw.linalg.det(A, rows=(0, 1)).item(), scipy.linalg.det(a))


def test_determinants_at_the_edges(device):
    for blocks in ([np.ones((2, 1)), np.ones((1, 2))], [np.ones((2, 2)), np.eye(1)]):
        a = block_diagonal(blocks, device)
        assert [x.item() for x in (*tw.linalg.slogdet(a), tw.linalg.det(a))] == [0, -np.inf, 0]
    for sparse in (False, True):
        assert tw.linalg.det(tw.zeros((0, 0), sparse=sparse, device=device)).item() == 1
    huge = tw.asarray(np.array([[1, 1], [-1, 1]]) * 1e308, device=device)
    close(tw.linalg.slogdet(huge)[1].item(), np.log(2) + 616 * np.log(10))


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_large_matrices(tuned_device, dtype):
    """A card has other routines for these."""
    rng, tolerance = np.random.default_rng(0), 3000 * np.finfo(dtype).eps
    a = (noise(rng, (130, 130), dtype == np.complex128) / 2).astype(dtype)
    far_from_normal = np.kron(np.eye(65), [[1, 1e8], [0, -1]]).astype(dtype)
    for x in (a, a / 100, far_from_normal, np.diag(-np.arange(130) * 20).astype(dtype)):
        found = tw.linalg.expm(tw.asarray(x, device=tuned_device)).to_numpy()
        expected = scipy.linalg.expm(x.astype(complex))
        assert abs(found - expected).max() < tolerance * abs(expected).max()
    x = tw.linalg.solve(*(tw.asarray(m, device=tuned_device) for m in (a, a[:, :3])))
    assert abs(x.to_numpy() - np.eye(130, 3)).max() < tolerance


@pytest.mark.parametrize("complex_", [False, True])
def test_large_eig_on_a_card(cuda, complex_):
    a = noise(np.random.default_rng(0), (520, 520), complex_)
    w, v = (x.to_numpy() for x in tw.linalg.eig(tw.asarray(a * 1e100, device=cuda)))
    close(a @ v, v * w / 1e100)
    same_set(tw.linalg.eig(tw.asarray(a, device=cuda), right=False).to_numpy(), w / 1e100)
