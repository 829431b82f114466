from typing import NamedTuple

import numpy as np
import pytest

import tilewise as tw
from tilewise.solvers import DIIS, ConvergenceError, cg


class Pair(NamedTuple):
    head: tw.Array
    tail: tw.Array


def pair(x, device="cpu"):
    return Pair(tw.asarray(x[:4], device=device), tw.asarray(x[4:].reshape(2, -1), device=device))


def flat(parts):
    return np.concatenate([part.to_numpy().ravel() for part in parts])


def positive(n, dtype=np.float64):
    rng = np.random.default_rng(n)
    a = rng.standard_normal((n, n)) + 1j * rng.standard_normal((n, n))
    a = a if np.dtype(dtype).kind == "c" else a.real
    return (a @ a.conj().T / n + np.diag(np.geomspace(1, 300, n))).astype(dtype)


def test_diis_gives_pulays_combination_of_the_last_iterates(device):
    xs, errors = np.random.default_rng(0).standard_normal((2, 7, 10))
    diis = DIIS(size=5)
    for x, error in zip(xs, errors, strict=True):
        found = diis.update(pair(x, device), tw.asarray(error, device=device))
    weights = np.linalg.solve(errors[2:] @ errors[2:].T, np.ones(5))
    assert isinstance(found, Pair) and len(diis) == 5
    np.testing.assert_allclose(flat(found), weights @ xs[2:] / weights.sum(), atol=1e-10)
    assert diis.error_norm == pytest.approx(np.linalg.norm(errors[-1]))


@pytest.mark.parametrize("damping", [0.0, 0.4])
def test_diis_finds_a_fixed_point_from_which_plain_iteration_flees(damping):
    rng = np.random.default_rng(1)
    m, b, x = rng.standard_normal((6, 6)), rng.standard_normal(6), np.zeros(6)
    assert abs(np.linalg.eigvals(m)).max() > 1
    diis = DIIS(damping=damping)
    for _ in range(30):
        x = diis.update(tw.asarray(m @ x + b), tw.asarray(m @ x + b - x)).to_numpy()
    np.testing.assert_allclose(x, np.linalg.solve(np.eye(6) - m, b), atol=1e-9)


def test_damping_mixes_in_the_result_before():
    diis = DIIS(size=1, damping=0.25)
    diis.update(tw.asarray([4.0]), tw.asarray([1.0]))
    assert diis.update(tw.asarray([8.0]), tw.asarray([1.0])).item() == 7.0


def test_a_restored_diis_goes_on_with_the_same_bits():
    steps = np.random.default_rng(2).standard_normal((6, 2, 10))
    first, second = DIIS(3, 0.1), DIIS(3, 0.1)
    second.restore(first.state())
    for x, error in steps[:4]:
        first.update(pair(x), pair(error))
    second.restore({key: array.copy() for key, array in first.state().items()})
    for x, error in steps[4:]:
        ours, theirs = (diis.update(pair(x), pair(error)) for diis in (second, first))
        assert isinstance(ours, Pair)
        np.testing.assert_array_equal(flat(ours), flat(theirs))
    with pytest.raises(tw.InvalidError, match="error 1"):
        second.restore({k: v for k, v in first.state().items() if k != "error_1_1"})


def test_diis_keeps_copies_and_survives_what_it_refuses():
    diis, x, error = DIIS(), tw.asarray([1.0, 2.0]), tw.asarray([0.0, 0.0])
    diis.update(x, error)
    x["i"], error["i"] = 5.0, 1.0
    with pytest.raises(tw.InvalidError, match="NaN"):
        diis.update(x, tw.asarray([np.nan, 0]))
    with pytest.raises(tw.InvalidError, match="shapes"):
        diis.update(tw.zeros(3), error)
    with pytest.raises(tw.InvalidError, match="ndarray"):
        diis.update(np.zeros(2), error)
    assert diis.update(x, error).to_numpy().tolist() == [1.0, 2.0]


@pytest.mark.parametrize("settings", [{"size": 0}, {"damping": 1}, {"damping": -0.1}])
def test_diis_refuses_bad_settings(settings):
    with pytest.raises(tw.InvalidError, match=next(iter(settings))):
        DIIS(**settings)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
def test_cg_agrees_with_a_direct_solution(device, dtype):
    a, b = positive(20, dtype), np.arange(20, dtype=np.finfo(dtype).dtype)
    tolerance = 1e3 * np.finfo(dtype).eps
    found = cg(tw.asarray(a, device=device), tw.asarray(b, device=device), tolerance=tolerance)
    assert found.converged and found.x.dtype == dtype
    np.testing.assert_allclose(found.x.to_numpy(), np.linalg.solve(a, b), atol=100 * tolerance)


def test_preconditioners_and_a_start_shorten_cg_on_a_tuple():
    a, b = positive(40), np.ones(40)
    exact = np.linalg.solve(a, b)

    def run(**settings):
        found = cg(lambda x: pair(a @ flat(x)), pair(b), **settings)
        np.testing.assert_allclose(flat(found.x), exact, atol=1e-7)
        return found.iterations

    assert run(diagonal=pair(a.diagonal())) < run() / 2
    assert run(preconditioner=lambda r: pair(np.linalg.solve(a, flat(r)))) == 1
    assert run(x0=pair(exact)) == 0


@pytest.mark.parametrize("scale", [0.0, 1e-200, 1e200])
def test_cg_takes_a_right_side_of_any_size(scale):
    a = positive(8)
    found = cg(tw.asarray(a), tw.full(8, scale), tw.full(8, scale))
    np.testing.assert_allclose(found.x.to_numpy(), np.linalg.solve(a, [scale] * 8), rtol=1e-6)


def test_cg_reports_the_true_residual_when_it_falls_short():
    a, b = positive(30), np.ones(30)
    with pytest.raises(ConvergenceError, match="3 iterations") as caught:
        cg(tw.asarray(a), tw.asarray(b), max_iterations=3)
    found = caught.value.result
    assert found.residual_norm == pytest.approx(np.linalg.norm(b - a @ found.x.to_numpy()))
    assert not cg(tw.asarray(a), tw.asarray(b), tolerance=1e-30, strict=False).converged


def test_cg_refuses_what_is_not_positive_definite_or_finite():
    with pytest.raises(tw.InvalidError, match="operator is not positive definite"):
        cg(tw.asarray(np.diag([1.0, -3.0])), tw.ones(2))
    with pytest.raises(tw.InvalidError, match="preconditioner is not positive definite"):
        cg(tw.eye(2), tw.ones(2), diagonal=tw.full(2, -1.0))
    with pytest.raises(tw.InvalidError, match="NaN"):
        cg(tw.full((2, 2), np.nan), tw.ones(2))
    with pytest.raises(tw.InvalidError, match="no square matrix"):
        cg(tw.eye(3), tw.ones(2))
