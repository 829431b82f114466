"""What the comparison with NumPy on random arrays cannot show: refusals, views, sizes, warnings."""

import warnings
from statistics import NormalDist

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from tilewise.arrays.functions import SUPPORTED
from tilewise.compute.reference import ReferenceBackend

x = np.arange(12.0).reshape(3, 4)


def test_every_function_of_the_table_is_exported():
    assert set(SUPPORTED) <= set(dir(tw))
    assert_allclose(tw.exp(x).to_numpy(), np.exp(x))
    assert isinstance(tw.exp(tw.asarray(x)["i,j"]), tw.Expression)
    assert isinstance(np.where(tw.asarray(x)["i,j"] > 1, 1, 0), tw.Expression)
    assert tw.hypot(3, 4) == 5


@pytest.mark.parametrize(
    "call",
    [
        np.histogram,
        np.emath.sqrt,
        np.frexp,
        lambda A: np.gcd(A, 2),
        lambda A: np.subtract.reduce(A),
        lambda A: np.add.at(A, 0, 1),
        lambda A: np.sum(A, initial=1),
        lambda A: np.add(A, 1, casting="unsafe"),
        lambda A: np.frompyfunc(abs, 1, 1)(A),
    ],
)
def test_what_is_missing_raises(call):
    with pytest.raises(TypeError, match="tilewise") as caught:
        call(tw.asarray(x))
    assert isinstance(caught.value, tw.Error)


@pytest.mark.one_process("it hands an array to NumPy or pickle, which never gather one")
def test_a_refused_update_leaves_its_target_alone():
    A, N = tw.asarray(x), tw.asarray([2, 3])
    for update, message in [
        (lambda: A.__iadd__(np.ones((2, 3, 4))), "broadcast to the target"),
        (lambda: A.__imul__(1j), "imaginary"),
        (lambda: A.__setitem__([0, 3], 1), "out of range"),
        (lambda: A.__setitem__(A[0] > 0, 1), "mask of shape"),
        (lambda: A.__setitem__(0, A["i,j"]), "index names"),
        (lambda: A + A["i,j"], "with their indices"),
        (lambda: (1j * A).imag.fill(1), "read-only"),
        (lambda: N.__ipow__(-N), "negative integer powers"),
        (lambda: tw.vstack([]), "one or more arrays"),
        (lambda: np.size(A["i,j"]), "not an index expression"),
        (lambda: N.__itruediv__(2), "same_kind"),
    ]:
        with pytest.raises(tw.InvalidError, match=message):
            update()
    assert_array_equal(A.to_numpy(), x)
    assert N.tolist() == [2, 3]


def test_slices_are_views_and_elements_are_copies(device):
    A = tw.asarray(x, tiles=2, device=device)
    A[0, 0], A[2, 3] = A[2, 3], A[0, 0]
    A.T[1] += 100
    A[1:, 2:]["i,j"] *= 2
    A[[0, 0], [3, 3]] = [5, 6]
    assert A.tolist() == [[11, 101, 2, 6], [4, 105, 12, 14], [8, 109, 20, 0]]


def test_a_reduction_can_stand_in_an_expression():
    A, C = tw.asarray(x), tw.Array()
    C["j,i"] = A.min() + A["i,j"] / A.max()
    assert_allclose(C.to_numpy(), x.T / 11)
    assert str(A.max()) == "11.0"


def test_numpys_arrays_can_be_targets():
    y, A = x.copy(), tw.asarray(x)
    before = y
    y += A
    assert y is before and np.sum(A, 0, out=y[0]) is not None
    assert_array_equal(y, [x.sum(0), *(2 * x[1:])])


def test_python_protocols():
    A = tw.asarray(x)
    assert {A: 1}[A] == 1 and (A == None) is False and A != "A"  # noqa: E711
    assert len(A) == 3 and 5 in A and 12 not in A
    assert f"{A.mean():.2f} {A.argmax()}" == "5.50 11" and "abc"[A[0, :3].argmax()] == "c"
    assert np.shape(A) == (3, 4) and np.result_type(A, 1j) == "c16" and np.isrealobj(A)
    with pytest.raises(ValueError, match="not one number"):
        bool(A > 1)
    with pytest.raises(IndexError):
        A[3]
    with pytest.raises(TypeError):
        iter(A.sum())


def test_work_on_a_vast_sparse_array_follows_its_tiles():
    n, block = 10**5, np.array([[1.0, -2], [3, 0]])
    S = tw.from_tiles({(0, 0): block, (5, 7): 2 * block}, (n, n), tiles=2, device="reference")
    for result in (abs(S) ** 3, np.tanh(S.T), np.where(S > 0, S, 0), np.triu(S), S.clip(-1, 1)):
        assert result.stored_tiles == 2
    assert np.tril(S).stored_tiles == 1
    assert S.argmax() == 11 * n + 14 and abs(S).argmin() == 2
    assert S.argmin(1)[:2].tolist() == [1, 1] and S.argmax(0)[:3].tolist() == [1, 1, 0]
    assert S.var().item() == pytest.approx(70 / n**2) and S.max() == 6 and not S.all()
    assert np.allclose(S, S * (1 + 1e-9)) and not np.array_equal(S, S.T)
    S[S < 0] = 0
    assert S.sum() == 12


@pytest.mark.parametrize("place", [0, 2**14, 70_000, 99_999])
def test_extremes_of_a_long_vector(place):
    v = np.zeros(100_000, "f4")
    v[[place, -1]] = np.nan
    assert tw.asarray(v, device="reference").argmin() == place
    assert tw.asarray(np.isnan(v), device="reference").argmax() == place


def test_accuracy_of_variances_and_of_half_floats(device):
    assert tw.asarray(1e9 + x, device=device).var().item() == pytest.approx(x.var())
    H = tw.full(5000, 100, "float16", device=device)
    assert H.mean().dtype == "float16" and H.mean() == 100 and np.linalg.norm(H) == np.float16(7071)


def test_closeness_and_cleaning_of_special_values(device):
    v = np.array([0, 1, 1 + 1e-7, np.inf, -np.inf, np.nan, complex(1, np.inf), complex(np.nan, 1)])
    for values in (v, v.real):
        V = tw.asarray(values, device=device)
        assert_array_equal(np.nan_to_num(V, neginf=-7).to_numpy(), np.nan_to_num(values, neginf=-7))
        for equal_nan in (False, True):
            expected = np.isclose(values[:, None], values, equal_nan=equal_nan)
            assert_array_equal(np.isclose(V[:, None], V, equal_nan=equal_nan).to_numpy(), expected)
            assert np.allclose(V, V, equal_nan=equal_nan) is np.array_equal(V, V, equal_nan)


def test_reductions_are_not_screened():
    A = tw.asarray(1e-9 * x, tiles=2, sparse=True)
    with tw.options(threshold=1e-3):
        assert_allclose(A.sum(0).to_numpy(), 1e-9 * x.sum(0))
        assert (A @ A.T).stored_tiles == 0


def test_special_storage_takes_part():
    s = x.T @ x
    A = tw.asarray(s, tiles=2, symmetric=[(0, 1)])
    for f in (
        np.sqrt,
        np.triu,
        np.cumsum,
        lambda a: a.var(0) + a.argmax(1) + a[1],
        lambda a: a @ a,
    ):
        assert_allclose(f(A).to_numpy(), f(s))


def test_reading_a_device_array_by_elements_warns_once():
    class Far(ReferenceBackend):
        device, on_host = "far", False

    tw.compute.register("far", lambda ordinal: Far())
    A = tw.asarray(x, device="far")
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert A[0, 1] == 1 and not caught
        assert sum(float(value) for row in A for value in row) == 66
        assert sum(float(A[i, j]) for i in range(3) for j in range(4)) == 66
        assert sum(float(value) for value in tw.asarray(x).ravel()) == 66
    assert [(w.filename, "element by element" in str(w.message)) for w in caught] == [
        (__file__, True)
    ]
    for leave in (np.asarray, np.from_dlpack):
        with pytest.raises(tw.InvalidError, match="to_numpy"):
            leave(A)


def test_uniform_numbers_are_numpys(device):
    U = tw.random.uniform(-2, 3, (5, 7), seed=4, tiles=3, device=device)
    assert_allclose(U.to_numpy(), np.random.default_rng(4).uniform(-2, 3, (5, 7)), atol=1e-15)


def test_normal_numbers_depend_on_seed_and_position_alone(device):
    z = tw.random.normal(2, 3, (100, 200), seed=1, device=device).to_numpy()
    quantiles = [NormalDist(2, 3).cdf(value) for value in np.sort(z, None)]
    # Kolmogorov's bound at the level of 1%.
    assert abs(quantiles - np.linspace(0, 1, z.size)).max() < 1.63 / np.sqrt(z.size)
    tiled = tw.random.normal(2, 3, (50, 200), seed=1, tiles=7, dtype="f4", device="reference")
    assert_allclose(tiled.to_numpy(), z[:50], atol=1e-6)
    w = tw.random.normal(size=20_000, seed=2, dtype=complex, device=device).to_numpy()
    assert_allclose(np.cov(w.real, w.imag), np.eye(2) / 2, atol=0.02)


def test_random_numbers_keep_a_symmetry():
    axis, rule = tw.Axis([2, 2], charges=[0, 1], group="U1"), tw.Rule((1, -1), 0)
    Z = tw.random.normal(5, size=(4, 4), tiles=[axis] * 2, rule=rule)
    assert Z.stored_tiles == 2 and Z.rule == rule and np.count_nonzero(Z) == 8
    z = tw.random.normal(size=(4, 4), tiles=2, antisymmetric=[(0, 1)]).to_numpy()
    assert z.any() and (z == -z.T).all()


def test_our_name_and_numpys_are_one_function():
    A = tw.asarray(x)
    tw.reshape(A, -1)[1] = 50
    assert A[0, 1] == 50
    assert tw.reshape(A, (2, 6), "F", tiles=(1, 3)).tiles == ((1, 1), (3, 3))
    assert tw.concatenate([A, x]).shape == (6, 4) and tw.stack([x, A]).shape == (2, 3, 4)
