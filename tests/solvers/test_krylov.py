"""The exponential and GMRES, against SciPy's dense functions."""

from collections import namedtuple

import numpy as np
import pytest
import scipy.linalg

import tilewise as tw
from support.scale import SCALE
from support.solver_cases import KINDS, Counted, normal, operator
from tilewise.solvers import ConvergenceError, expm_multiply, gmres

N = 24


def distance(array, expected):
    return np.linalg.norm(array.to_numpy() - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("seed", range(16 * SCALE))
def test_the_exponential_is_as_good_as_its_estimate(seed):
    rng = np.random.default_rng(seed)
    hermitian, complex_ = rng.integers(2, size=2)
    matrix = operator(KINDS[seed % 6], rng, N, hermitian, complex_)
    t = rng.choice([1, -1, -1j, np.exp(1j)]) * 10 ** rng.uniform(-3, 0.5)
    v, tolerance, steps = normal(rng, N, rng.integers(2)), 10.0 ** rng.choice([-5, -12]), []
    settings = {"max_subspace": rng.choice([12, 30]), "callback": steps.append}
    found = expm_multiply(tw.asarray(matrix), tw.asarray(v), t, tolerance=tolerance, **settings)
    assert steps[-1].t == t and steps[-1].error <= 1.1 * tolerance
    assert distance(found, scipy.linalg.expm(t * matrix) @ v) <= 10 * steps[-1].error + 1e-13


@pytest.mark.parametrize("t", [2 * np.pi, 11 * np.pi, 22 * np.pi])
def test_an_oscillation_does_not_hide_the_error(t):
    chain = np.eye(N) + np.eye(N, k=1) + np.eye(N, k=-1)
    found = expm_multiply(tw.asarray(chain), tw.asarray(np.eye(N)[0]), -1j * t, max_subspace=16)
    assert distance(found, scipy.linalg.expm(-1j * t * chain)[0]) < 1e-11


def test_a_stiff_decay_keeps_its_slow_part():
    levels = np.append(np.linspace(1e3, 2e3, N - 1), 1)
    v = np.append(np.ones(N - 1), 1e-3)
    found = expm_multiply(tw.asarray(np.diag(levels)), tw.asarray(v), -50)
    assert distance(found, np.exp(-50 * levels) * v) < 1e-9


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_units_do_not_matter(scale):
    rng = np.random.default_rng(0)
    matrix, v = normal(rng, (6, 6), False), normal(rng, 6, False)
    A, x = tw.asarray(scale * matrix), tw.asarray(scale * v)
    assert distance(expm_multiply(A, x, 1 / scale) / scale, scipy.linalg.expm(matrix) @ v) < 1e-11
    assert distance(gmres(A, x).x, np.linalg.solve(matrix, v)) < 1e-7


def test_a_norm_may_pass_beyond_the_range_of_floats():
    A = tw.asarray(np.diag([1000.0, 999]))
    found = expm_multiply(A, tw.full(2, 1e-300)).to_numpy()
    np.testing.assert_allclose(np.log(found), np.array([1000, 999]) + np.log(1e-300), 1e-12)
    assert not expm_multiply(A, tw.ones(2), -10).to_numpy().any()
    with pytest.raises(tw.InvalidError, match=r"overflows.*1e434"):
        expm_multiply(A, tw.ones(2))


def test_small_spaces_take_few_products():
    shift = Counted(np.eye(4, k=1))  # nilpotent
    assert distance(expm_multiply(shift, tw.asarray([0, 0, 0, 6]), 3), [27, 27, 18, 6]) < 1e-13
    assert shift.calls == 4
    for t, v in ((0, tw.ones(4)), (1j, tw.zeros(4)), (1, tw.zeros(0))):
        found = expm_multiply(shift, v, t)
        assert found is not v and (found.to_numpy() == v.to_numpy()).all() and shift.calls == 4
        assert found.dtype == np.result_type(t, float)
    assert distance(expm_multiply(tw.zeros((4, 4)), tw.ones(4)), np.ones(4)) < 1e-15
    assert (
        gmres(shift, tw.zeros(4), tw.ones(4)).iterations
        == 0
        == gmres(shift, tw.zeros(0)).iterations
    )


def test_single_precision_stays_single(device):
    matrix = operator("full", np.random.default_rng(0), 8, True) + 9 * np.eye(8)
    A, v = tw.asarray(matrix, "float32", device=device), tw.ones(8, "float32", device=device)
    found, x = expm_multiply(A, v, -0.3j), gmres(A, v, tolerance=1e-5).x
    assert (found.dtype, x.dtype) == (np.complex64, np.float32)
    assert distance(found, scipy.linalg.expm(-0.3j * matrix).sum(1)) < 1e-5
    assert distance(x, np.linalg.solve(matrix, np.ones(8))) < 1e-4


def test_named_tuples_and_an_operator_that_overwrites_its_argument():
    Pair = namedtuple("Pair", "q p")

    def rotate(x):
        q = x.q.copy()
        x.q["i"], x.p["i"] = x.p["i"], -q["i"]
        return x

    start = Pair(tw.ones(3), tw.zeros(3))
    found = expm_multiply(rotate, start, tw.asarray(0.4))
    np.testing.assert_allclose(found.q.to_numpy(), np.cos(0.4))
    np.testing.assert_allclose(found.p.to_numpy(), -np.sin(0.4))
    np.testing.assert_allclose(gmres(rotate, start).x.p.to_numpy(), 1)
    assert start.q.to_numpy().tolist() == [1, 1, 1]


def test_running_out_of_products_tells_how_far_it_came():
    matrix = operator("full", np.random.default_rng(1), N, True)
    with pytest.raises(ConvergenceError, match="reached only") as caught:
        expm_multiply(tw.asarray(matrix), tw.ones(N), -30j, max_iterations=21, max_subspace=10)
    reached = caught.value.result
    assert reached.iterations == 21 and 0 < abs(reached.t) < 30
    assert distance(reached.x, scipy.linalg.expm(reached.t * matrix).sum(1)) < 1e-12


@pytest.mark.parametrize("seed", range(8 * SCALE))
def test_gmres_reports_its_true_residual(seed):
    rng = np.random.default_rng(seed)
    matrix = normal(rng, (N, N), seed & 1) + (seed > 1) * np.diag(rng.uniform(9, 90, N))
    A, b, seen = tw.asarray(matrix), normal(rng, N, seed & 2), []
    near = tw.asarray(np.linalg.inv(np.triu(matrix)))
    settings = [{}, {"restart": 4}, {"diagonal": A.diagonal()}, {"preconditioner": near}]
    x0 = tw.ones(N) if seed % 3 else None
    found = gmres(
        A, tw.asarray(b), x0, callback=lambda *x: seen.append(x), **settings[seed // 2 % 4]
    )
    residual = np.linalg.norm(matrix @ found.x.to_numpy() - b)
    assert found.converged and residual <= 1e-8 * np.linalg.norm(b)
    assert [found.residual_norm, seen[-1][1]] == pytest.approx([residual] * 2, 1e-3, 1e-12)
    assert [n for n, _ in seen] == [*range(1, found.iterations + 1)]


def test_gmres_on_singular_and_stagnant_systems():
    A = tw.asarray(np.diag([1.0, 2, 0]))
    assert distance(gmres(A, tw.asarray([1, 1, 0])).x, [1, 0.5, 0]) < 1e-14
    with pytest.raises(ConvergenceError, match="singular") as caught:
        gmres(A, tw.ones(3))
    assert caught.value.result.residual_norm == pytest.approx(1)
    cycle, b = tw.asarray(np.roll(np.eye(6), 1, 0)), tw.asarray(np.eye(6)[0])
    stuck = gmres(cycle, b, restart=3, strict=False)
    assert (stuck.converged, stuck.iterations, gmres(cycle, b).iterations) == (False, 3, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda A, v: expm_multiply(A, v, [1, 2]), "one finite number"),
        (lambda A, v: expm_multiply(A, v, np.nan), "one finite number"),
        (lambda A, v: expm_multiply(A, v * np.inf), "v holds NaN"),
        (lambda A, v: expm_multiply(A * np.nan, v), "operator holds NaN"),
        (lambda A, v: expm_multiply(A * 1e300, v, 1e300), "overflows"),
        (lambda A, v: expm_multiply(A, v, max_subspace=1), "max_subspace"),
        (lambda A, v: expm_multiply(A, tw.ones(3)), "no square matrix"),
        (lambda A, v: gmres(A * np.nan, v), "operator holds NaN"),
        (lambda A, v: gmres(A, v, restart=0), "restart"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(tw.InvalidError, match=message):
        call(tw.eye(2), tw.ones(2))
