"""The solvers keep to the charges and the symmetry of what they are given."""

import numpy as np
import pytest
import scipy.linalg

import tilewise as tw
from support.scale import SCALE
from support.signed_groups import AXES, random_array
from tilewise.solvers import DIIS, cg, cp_als, davidson, eigs, expm_multiply, gmres
from tilewise.solvers._vector import Vector

AXIS = tw.Axis([2, 3, 2], charges=[-1, 0, 1])


def one_body(device):
    """A positive matrix that conserves charge, and its action on both indices of a pair."""
    h = tw.random((7, 7), tiles=(AXIS, AXIS), rule=tw.Rule((1, -1)), device=device)
    h["i,j"] = h["i,k"] * h["j,k"] + tw.eye(7, tiles=h.axes, rule=h.rule, device=device)["i,j"]

    def apply(x):
        y = x.copy()
        y["i,j"] = h["i,k"] * x["k,j"] + h["j,k"] * x["i,k"]
        return y

    return h.to_numpy(), apply


@pytest.mark.on_ranks
def test_davidson_stays_in_the_sector_of_its_guess(tuned_device):
    h, apply = one_body(tuned_device)
    rule = tw.Rule((1, 1), 1)
    guess = tw.random((7, 7), tiles=(AXIS, AXIS), rule=rule, device=tuned_device)
    diagonal = tw.asarray(h.diagonal() + h.diagonal()[:, None], device=tuned_device)
    lowest = np.linalg.eigvalsh(h[2:5, 2:5])[0] + np.linalg.eigvalsh(h[5:, 5:])[0]
    for settings in ({}, {"diagonal": diagonal}):
        found = davidson(apply, guess, **settings)
        np.testing.assert_allclose(found.values, [lowest])
        assert (found.vectors[0].rule, found.vectors[0].nbytes) == (rule, guess.nbytes)


@pytest.mark.on_ranks
def test_cg_and_diis_keep_antisymmetry(tuned_device):
    h, apply = one_body(tuned_device)
    b = tw.random((7, 7), tiles=(AXIS, AXIS), antisymmetric=[(0, 1)], device=tuned_device)
    x = cg(apply, b, tolerance=1e-12).x
    np.testing.assert_allclose(
        x.to_numpy(), scipy.linalg.solve_sylvester(h, h, b.to_numpy()), atol=1e-10
    )
    diis = DIIS()
    diis.update(b, b)
    assert x.antisymmetric == diis.update(x, x).antisymmetric == b.antisymmetric


@pytest.mark.on_ranks
@pytest.mark.parametrize("kind", [{"rule": tw.Rule((1, 1), 1)}, {"antisymmetric": [(0, 1)]}])
def test_krylov_solvers_keep_rule_and_symmetry(tuned_device, kind):
    h, apply = one_body(tuned_device)
    v = tw.random((7, 7), tiles=(AXIS, AXIS), dtype=complex, device=tuned_device, **kind)
    u, levels = scipy.linalg.expm(-0.5j * h), np.linalg.eigvalsh(h)
    evolved, x, top = expm_multiply(apply, v, -0.5j), gmres(apply, v).x, eigs(apply, v)
    np.testing.assert_allclose(evolved.to_numpy(), u @ v.to_numpy() @ u.T, atol=1e-11)
    np.testing.assert_allclose(apply(x).to_numpy(), v.to_numpy(), atol=1e-7)
    if "rule" in kind:
        levels = [np.linalg.eigvalsh(h[part, part])[-1] for part in (slice(2, 5), slice(5, 7))]
    assert top.values == pytest.approx([sum(levels[-2:])])
    for found in (evolved, x, top.vectors[0]):
        assert (found.rule, found.antisymmetric, found.nbytes) == (
            v.rule,
            v.antisymmetric,
            v.nbytes,
        )


@pytest.mark.on_ranks
def test_cp_takes_symmetric_storage(tuned_device):
    v = np.arange(1.0, 5.0)
    cube = np.einsum("i,j,k", v, v, v)
    found = cp_als(tw.asarray(cube, tiles=2, symmetric=[(0, 1, 2)], device=tuned_device), 1)
    np.testing.assert_allclose(found.to_array().to_numpy(), cube)


@pytest.mark.on_ranks
def test_a_threshold_does_not_hide_a_residual():
    a = np.diag([1.0, 2.0, 3.0, 4.0])
    b = tw.asarray([1, 1, 1e-4, 1e-4], tiles=2, sparse=True)
    with tw.options(threshold=1e-2):
        x = cg(lambda x: tw.asarray(a @ x.to_numpy(), tiles=2, sparse=True), b).x
    np.testing.assert_allclose(a @ x.to_numpy(), b.to_numpy(), atol=1e-7)


@pytest.mark.parametrize(
    ("dtype", "scale"), [("f8", 1e-200), ("f8", 1e200), ("c8", 1e-25), ("f4", 1e25)]
)
def test_a_diagonal_of_any_size_preconditions(dtype, scale):
    h = np.diag(np.arange(1.0, 7)) + 0.1
    with tw.options(device="reference"):
        A, b = tw.asarray(h * scale, dtype), tw.ones(6, dtype)
        x = tw.solvers.cg(A, b, diagonal=A.diagonal(), tolerance=1e-5).x
        found = tw.solvers.davidson(A, b, diagonal=A.diagonal(), tolerance=1e-5)
    np.testing.assert_allclose(x.to_numpy() * scale, np.linalg.solve(h, np.ones(6)), 1e-4)
    assert found.values[0] / scale == pytest.approx(np.linalg.eigvalsh(h)[0], 1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda A, b: tw.solvers.cg(A, b, callback=1), "callback"),
        (lambda A, b: tw.solvers.cg(A, b, rtol=1e-3), "rtol"),
        (lambda A, b: tw.solvers.davidson(A, b, hermitian="no"), "True or False"),
        (lambda A, b: tw.solvers.cp_als(A, 10**30), "at most 16,384"),
        (lambda A, b: tw.solvers.DIIS(space=4), "space"),
        (lambda A, b: tw.solvers.DIIS().restore({"overlaps": -A}), "inner products"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(tw.Error, match=message):
        call(tw.eye(2), tw.ones(2))


@pytest.mark.on_ranks
@pytest.mark.parametrize("size", [9_000, 140_000])
@pytest.mark.parametrize("stride", [1, 2])
def test_long_vectors_and_views_of_them(size, stride):
    levels = 1.0 + np.arange(size) % 3
    start = np.random.default_rng(0).standard_normal(stride * size)
    d, v = tw.asarray(levels), tw.asarray(start).copy()[::stride]
    found = expm_multiply(lambda x: d * x, v, 0.7j).to_numpy()
    np.testing.assert_allclose(found, np.exp(0.7j * levels) * start[::stride], 1e-11)


@pytest.mark.on_ranks
def test_fermionic_vectors():
    mode = tw.Axis((2, 2), charges=(0, 1), fermionic=True)
    H = tw.random(seed=0, tiles=(mode,) * 4, rule=tw.Rule((1, 1, -1, -1)))
    v = tw.random.normal(seed=1, tiles=(mode, mode), rule=tw.Rule((1, 1), 1))
    stored = v.to_numpy() != 0

    def apply(x):
        return tw.tensordot(H, x, 2)

    units = np.eye(16).reshape(16, 4, 4)[stored.ravel()]
    columns = [apply(tw.asarray(unit, tiles=v.axes, rule=v.rule)) for unit in units]
    matrix, start = np.array([x.to_numpy()[stored] for x in columns]).T, v.to_numpy()[stored]
    evolved, x = expm_multiply(apply, v, 0.3), gmres(apply, v, tolerance=1e-12).x
    np.testing.assert_allclose(evolved.to_numpy()[stored], scipy.linalg.expm(0.3 * matrix) @ start)
    np.testing.assert_allclose(matrix @ x.to_numpy()[stored], start)
    assert abs(eigs(apply, v).values) == pytest.approx(abs(np.linalg.eigvals(matrix)).max())


@pytest.mark.parametrize("seed", range(24 * SCALE))
def test_a_packed_value_counts_for_all_its_images_in_an_inner_product(seed):
    rng = np.random.default_rng(seed)
    array, values = random_array(rng, int(rng.integers(2, 5)), AXES[seed % 4])
    order = rng.permutation(array.ndim).tolist()
    x, y = (Vector.of((array * factor).transpose(order), "x") for factor in (2.0, 1 + 3j))
    assert x.inner(y) == (2 + 6j) * (values**2).sum()
    assert y.norm == pytest.approx(np.linalg.norm((1 + 3j) * values))
