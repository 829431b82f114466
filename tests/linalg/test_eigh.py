import numpy as np
import pytest
import scipy.linalg

import tilewise as tw
from support.linalg_cases import SEEDS, as_matrix, close, square


def hermitian(m):
    return m + m.conj().T - 4 * len(m) ** 0.5 * np.eye(len(m))


@pytest.mark.on_ranks
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [None, 1, 2, 3])
def test_eigh_agrees_with_scipy(tuned_device, seed, kind):
    A, split, a, rows, _ = square(seed, tuned_device, hermitian)
    B, _, b, *_ = square(seed, tuned_device, lambda m: m @ m.conj().T / len(m))
    B, b, kind = (B, b, kind) if kind else (None, np.eye(len(a)), 1)
    W, V = tw.linalg.eigh(A, B, type=kind, **split)
    w, v = W.to_numpy(), as_matrix(V, len(rows))
    close(np.sort(w) if A.rule else w, scipy.linalg.eigh(a, b, type=kind)[0])
    close(*{1: (a @ v, b @ v * w), 2: (a @ b @ v, v * w), 3: (b @ a @ v, v * w)}[kind])
    close(v.conj().T @ (np.linalg.inv(b) if kind == 3 else b) @ v, np.eye(len(a)))
    close(tw.linalg.eigh(A, B, type=kind, eigvals_only=True, **split).to_numpy(), w)
    assert (V.rule is None) == (A.rule is None) and W.dtype == np.float64


@pytest.mark.parametrize("seed", SEEDS)
def test_subsets_count_over_all_sectors(tuned_device, seed):
    A, split, a, rows, _ = square(seed, tuned_device, hermitian)
    for subset in ({"subset_by_index": (len(a) // 3, len(a) // 2)}, {"subset_by_value": (-1, 3)}):
        W, V = tw.linalg.eigh(A, sort=True, **subset, **split)
        w, v = W.to_numpy(), as_matrix(V, len(rows))
        close(w, scipy.linalg.eigh(a, **subset)[0])
        close(a @ v, v * w)


@pytest.mark.parametrize("seed", SEEDS[:6])
@pytest.mark.parametrize("lower", [True, False])
def test_one_triangle_counts_when_the_check_is_off(tuned_device, seed, lower):
    A, split, a, *_ = square(seed, tuned_device)
    w, _ = tw.linalg.eigh(A, lower=lower, check_hermitian=False, sort=True, **split)
    close(w.to_numpy(), scipy.linalg.eigh(a, lower=lower)[0])


def test_absent_tiles_and_a_metric_with_another_pattern(device):
    a, b = np.zeros((6, 6)), np.eye(6)
    a[:2, 4:], a[4:, :2], b[1, 2], b[2, 1] = 1.0, 1.0, 0.5, 0.5
    A, B = (tw.asarray(x, tiles=t, sparse=True, device=device) for x, t in ((a, 2), (b, 3)))
    close(tw.linalg.eigh(A)[0].to_numpy(), [-2, 0, 0, 0, 0, 2])
    close(tw.linalg.eigh(A, B)[0].to_numpy(), scipy.linalg.eigh(a, b)[0])


def test_a_rule_that_mixes_charges_is_not_passed_on():
    axis = tw.Axis([1, 1], charges=[1, -1])
    w, v = tw.linalg.eigh(tw.ones((2, 2), tiles=[axis] * 2, rule=tw.Rule((1, 1))))
    close(w.to_numpy(), [-1, 1])
    assert v.rule is None and v.axes[1].charges is None


def test_a_sector_of_rounding_noise_counts_as_hermitian():
    a = scipy.linalg.block_diag([[2.0]], [[0, 1e-17], [-3e-17, 0]])
    w, _ = tw.linalg.eigh(tw.asarray(a, tiles=((1, 2),) * 2, sparse=True))
    close(w.to_numpy(), [0, 0, 2])
