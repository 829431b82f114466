import numpy as np
import pytest
import scipy.linalg

import tilewise as tw
from tilewise.solvers import ConvergenceError, davidson

N = 40


def similar_to(core, hermitian, complex_=False, seed=0):
    """A matrix with the eigenvalues of ``core``, whose diagonal is a fair preconditioner."""
    noise = np.random.default_rng(seed).standard_normal((2, N, N)) * 0.02
    noise = noise[0] + 1j * noise[1] if complex_ else noise[0]
    change = scipy.linalg.expm(noise - noise.conj().T if hermitian else noise)
    return change @ core @ np.linalg.inv(change)


def units(count, **settings):
    return [tw.asarray(row, **settings) for row in np.eye(N)[:count]]


def check(found, matrix, expected, tolerance=1e-6):
    vectors = np.array([vector.to_numpy().ravel() for vector in found.vectors]).T
    rounding = 20 * np.finfo(vectors.dtype).eps * np.linalg.norm(matrix, 2)
    residuals = np.linalg.norm(matrix @ vectors - vectors * found.values, axis=0)
    assert found.converged and (residuals <= tolerance * abs(found.values) + rounding).all()
    np.testing.assert_allclose(found.residual_norms, residuals, atol=tolerance / 10)
    np.testing.assert_allclose(found.values, expected, atol=10 * tolerance)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=0), 1, atol=tolerance)
    assert np.linalg.svd(vectors).S.min() > 0.5


@pytest.mark.parametrize("complex_", [False, True])
@pytest.mark.parametrize("hermitian", [True, False])
def test_degenerate_roots_get_independent_vectors(device, hermitian, complex_):
    values = np.array([1, 2, 2, 2, *range(3, N - 1)], float)
    matrix = similar_to(np.diag(values), hermitian, complex_)
    found = davidson(
        tw.asarray(matrix, device=device),
        units(4, device=device),
        hermitian=hermitian,
        diagonal=tw.asarray(matrix.diagonal().real, device=device),
    )
    check(found, matrix, values[:4])
    assert found.values.dtype == np.float64 or (complex_ and not hermitian)


@pytest.mark.parametrize("seed", range(6))
def test_a_small_subspace_restarts(seed):
    values = np.array([1, 1, 2, 2, *range(3, N - 1)], float)
    matrix = similar_to(np.diag(values), False, seed=seed)
    settings = {"diagonal": tw.asarray(matrix.diagonal()), "tolerance": 1e-9, "max_subspace": 10}
    found = davidson(tw.asarray(matrix), units(5), 3, hermitian=False, **settings)
    check(found, matrix, values[:3], 1e-9)


@pytest.mark.parametrize("roots", [2, 3])
def test_a_real_operator_with_complex_roots_sees_only_real_vectors(roots):
    core = np.diag(np.arange(N, dtype=float))
    core[1:3, 1:3] = [[1.5, 0.7], [-0.7, 1.5]]
    matrix = similar_to(core, False)

    def apply(x):
        assert x.dtype == np.float64
        return tw.asarray(matrix @ x.to_numpy())

    found = davidson(apply, units(4), roots, hermitian=False, diagonal=tw.asarray(core.diagonal()))
    check(found, matrix, [0, 1.5 + 0.7j, 1.5 - 0.7j][:roots])


def test_tuples_with_the_users_preconditioner_and_a_reused_result():
    matrix, seen = similar_to(np.diag(np.arange(N, dtype=float)), True), []
    out = (tw.zeros(4), tw.zeros((6, 6), tiles=3, sparse=True))

    def split(x):
        return tw.asarray(x[:4]), tw.asarray(x[4:].reshape(6, 6), tiles=3, sparse=True)

    def flat(parts):
        return np.concatenate([part.to_numpy().ravel() for part in parts])

    def apply(x):
        head, tail = split(matrix @ flat(x))
        out[0]["i"], out[1]["i,j"] = head["i"], tail["i,j"]
        return out

    found = davidson(
        apply,
        split(np.eye(N)[0]),
        preconditioner=lambda r, value: split(flat(r) / (matrix.diagonal() - value + 1e-3)),
        callback=lambda *progress: seen.append(progress),
    )
    x = flat(found.vectors[0])
    assert abs(found.values[0]) < 1e-10 and np.linalg.norm(matrix @ x) < 1e-6
    assert [progress[0] for progress in seen] == list(range(1, found.iterations + 1))


def test_an_exact_preconditioner_or_none_still_converges():
    matrix = np.diag(np.arange(1.0, N + 1))
    for diagonal in (tw.asarray(matrix.diagonal()), None):
        check(davidson(tw.asarray(matrix), tw.ones(N), diagonal=diagonal), matrix, [1])


def test_single_precision_stays_single():
    matrix = similar_to(np.diag(np.arange(N) / 10), True).astype(np.float32)
    found = davidson(tw.asarray(matrix), units(2, dtype="float16"), tolerance=1e-4)
    check(found, matrix, [0, 0.1], 1.1e-4)
    assert found.vectors[0].dtype == np.float32


def test_falling_short_is_reported():
    matrix = tw.asarray(similar_to(np.diag(np.arange(N, dtype=float)), False))
    with pytest.raises(ConvergenceError, match="hermitian=False") as caught:
        davidson(matrix, units(1), max_iterations=60)
    assert caught.value.result.residual_norms[0] > 1e-6
    found = davidson(matrix, units(2), hermitian=False, max_iterations=2, strict=False)
    assert (found.converged, found.iterations) == (False, 2)
    brief = {"max_iterations": 20, "strict": False}
    assert not davidson(tw.random((3, 3)), tw.ones(3), tolerance=0, **brief).converged


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: davidson(tw.eye(3), [tw.ones(3), tw.full(3, 2.0)]), "independent guesses"),
        (lambda: davidson(tw.eye(3), tw.zeros(3)), "independent guesses"),
        (lambda: davidson(tw.eye(3), []), "at least one guess"),
        (lambda: davidson(np.eye(3), tw.ones(3)), "function or a tilewise array"),
        (lambda: davidson(lambda x: tw.ones(4), tw.ones(3)), "result of the operator has shapes"),
        (lambda: davidson(lambda x: tw.full(3, np.inf), tw.ones(3)), "NaN or infinity"),
        (lambda: davidson(tw.eye(3), tw.ones(3), tolerance=1e3), "relative"),
        (lambda: davidson(tw.eye(3), tw.ones(3), max_subspace=1), "max_subspace"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(tw.InvalidError, match=message):
        call()


def test_an_operator_may_return_its_argument_overwritten():
    matrix = similar_to(np.diag(np.arange(1.0, N + 1)), True)
    a = tw.asarray(matrix)

    def apply(x):
        x["i"] = a["i,j"] * x["j"]
        return x

    check(davidson(apply, units(2)), matrix, [1, 2])


def test_single_precision_guesses_do_not_limit_a_double_precision_operator():
    matrix = similar_to(np.diag(np.arange(1.0, N + 1)), True)
    found = davidson(
        tw.asarray(matrix),
        [tw.random(N, seed, "float32") for seed in range(2)],
        preconditioner=lambda residual, _: residual.astype("float32"),
        tolerance=1e-10,
    )
    check(found, matrix, [1, 2], 1e-10)


@pytest.mark.parametrize("complex_", [False, True])
@pytest.mark.parametrize("steps", [1, 2, 6, 24, 25, 30])
def test_one_plain_root_reports_its_true_residual_at_every_stop(steps, complex_):
    # The far value converges early, which is what spoils a Lanczos basis.
    matrix = similar_to(np.diag([*np.linspace(1, 30, N - 1), 1e4]), True, complex_)
    operator, calls, seen = tw.asarray(matrix), [], []

    def apply(x):
        calls.append(x)
        return operator @ x

    settings = {"max_iterations": steps, "callback": lambda n, *_: seen.append(n)}
    found = davidson(apply, tw.ones(N), tolerance=0, strict=False, **settings)
    x, (value,) = found.vectors[0].to_numpy(), found.values
    assert seen == [*range(1, steps + 1)] and len(calls) == found.iterations == steps
    assert not found.converged and np.linalg.norm(x) == pytest.approx(1, abs=1e-14)
    assert found.residual_norms[0] == pytest.approx(np.linalg.norm(matrix @ x - value * x), 1e-6)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
@pytest.mark.parametrize("room", [2, 5, None])
def test_one_plain_root_converges_at_any_scale(scale, room):
    matrix = similar_to(np.diag([-40.0, *range(1, N)]), True)
    settings = {"tolerance": 1e-11 / 40, "max_subspace": room}
    found = davidson(tw.asarray(scale * matrix), tw.ones(N), **settings)
    x = found.vectors[0].to_numpy()
    assert found.values[0] == pytest.approx(-40 * scale, 1e-13, 0)
    assert np.linalg.norm(matrix @ x + 40 * x) < 1.1e-11


def test_one_plain_root_from_an_exact_guess_or_past_rounding():
    matrix = np.diag(np.arange(3.0, 7))
    found = davidson(tw.asarray(matrix), tw.asarray(np.eye(4)[0]), tolerance=0)
    assert found.values.tolist() == [3] and found.residual_norms.tolist() == [0]
    found = davidson(tw.asarray(matrix), tw.ones(4), tolerance=0, strict=False)
    np.testing.assert_allclose(abs(found.vectors[0].to_numpy()), np.eye(4)[0], atol=1e-14)


@pytest.mark.parametrize("dtype", ["float16", "int32"])
def test_one_plain_root_from_a_guess_of_a_narrow_type(dtype):
    matrix = similar_to(np.diag([-40.0, *range(1, N)]), True)
    precise = np.float32 if dtype == "float16" else np.float64
    found = davidson(tw.asarray(matrix, precise), tw.ones(N, dtype), tolerance=1e-3 / 40)
    check(found, matrix, [-40], 1e-3)
    assert found.iterations < 12 and found.vectors[0].dtype == precise
