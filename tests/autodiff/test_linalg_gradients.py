"""Factorisations and systems, against central differences."""

import numpy as np
import pytest

import tilewise as tw
from support.derivative_check import charged, check, dense, loss_of
from tilewise import linalg


@pytest.fixture(autouse=True)
def _on_each_device(tuned_device):
    with tw.options(device=tuned_device):
        yield


def adjoint(a):
    return a.conj().mT


def positive(a):
    return a @ adjoint(a) + tw.eye(a.shape[-1])


def by_svd(a, **wishes):
    u, s, vh = linalg.svd(a, **wishes)
    k = s.shape[-1]
    u, vh = u[..., :k], vh[..., :k, :]
    return s, (u * s[..., None, :] ** 2) @ vh, u @ adjoint(u)


def by_eigh(a, **wishes):
    w, v = linalg.eigh(a + adjoint(a), **wishes)
    return w, (v * tw.sin(w)[..., None, :]) @ adjoint(v)


def by_triangle(a):
    w, v = linalg.eigh(a, lower=False, check_hermitian=False)
    return (v * w**2) @ adjoint(v), linalg.cholesky(a + 9 * tw.eye(4), True, check_hermitian=False)


def by_pair(a, **wishes):
    w, v = linalg.eigh(a + adjoint(a), positive(a * a), **wishes)
    return w, (v * tw.sin(w)[..., None, :]) @ adjoint(v)


def by_eig(a):
    w, left, right = linalg.eig(a, left=True)
    return *((v * w[..., None, :]) @ adjoint(v) for v in (left, right)), (
        linalg.eigvals(a) ** 3
    ).sum()


def by_null_space(a):
    basis = linalg.null_space(a)
    return basis @ adjoint(basis)


def of_rank_two(a):
    return a[:, :2] @ a[:2]


CASES = {
    "svd": (by_svd, (5, 3)),
    "wide svd": (lambda a: by_svd(a, full_matrices=False), (3, 5)),
    "truncated svd": (lambda a: by_svd(a, max_rank=2), (5, 4)),
    "stack of svds": (lambda a: by_svd(a, max_rank=2), (2, 3, 4)),
    "singular values": (lambda a: (linalg.svdvals(a), linalg.norm(a, "nuc")), (4, 3)),
    "eigh": (by_eigh, (4, 4)),
    "truncated eigh": (lambda a: by_eigh(a, max_rank=2), (2, 5, 5)),
    "lowest of eigh": (lambda a: by_eigh(a, subset_by_index=(0, 0)), (4, 4)),
    "eigenvalues": (lambda a: linalg.eigvalsh(a + adjoint(a)), (4, 4)),
    "one triangle": (by_triangle, (4, 4)),
    "qr": (lambda a: linalg.qr(a, mode="economic"), (5, 3)),
    "wide qr": (lambda a: linalg.qr(a, positive=True), (2, 3, 5)),
    "full qr": (lambda a: (linalg.qr(a)[0][:, :3], linalg.qr(a, mode="r")[0]), (5, 3)),
    "lq": (lambda a: linalg.lq(a, rows=(2, 0)), (2, 3, 2)),
    "cholesky": (
        lambda a: (linalg.cholesky(positive(a)), linalg.cholesky(positive(a), True)),
        (4, 4),
    ),
    "inv": (lambda a: linalg.inv(a, rows=(2, 0)), (2, 4, 2)),
    "solve": (
        lambda a: (linalg.solve(a, a[0] ** 2), linalg.solve(a, a * a, transposed=True)),
        (4, 4),
    ),
    "stack of systems": (lambda a: linalg.solve(a, a[0, 0] ** 2), (2, 3, 3)),
    "triangular": (lambda a: linalg.solve_triangular(a, a * a, "C", unit_diagonal=True), (4, 4)),
    "determinants": (lambda a: (linalg.det(a), *linalg.slogdet(a)), (2, 3, 3)),
    "pair": (by_pair, (4, 4)),
    "part of a pair": (lambda a: by_pair(a, subset_by_index=(1, 2), check_hermitian=False), (4, 4)),
    "eig": (by_eig, (4, 4)),
    "expm": (lambda a: (linalg.expm(a / 2), 1e9 * linalg.expm(1e-9 * a)[0, 0, 1]), (2, 3, 3)),
    "sqrtm": (lambda a: (linalg.sqrtm(positive(a)), linalg.sqrtm(a + 6 * tw.eye(4))), (4, 4)),
    "pinv": (lambda a: (linalg.pinv(a), linalg.pinv(a.T, return_rank=True)[0]), (5, 3)),
    "pinv of low rank": (lambda a: linalg.pinv(of_rank_two(a)), (5, 3)),
    "pinv with a cutoff": (lambda a: linalg.pinv(a, rtol=0.6), (2, 5, 4)),
    "polar": (lambda a: (*linalg.polar(a), *linalg.polar(a, "left")), (5, 3)),
    "wide polar": (lambda a: linalg.polar(a, rows=1), (2, 3, 2)),
    "lstsq": (lambda a: linalg.lstsq(a[:, :3], a[:, 2:] ** 2), (5, 4)),
    "stack of fits": (lambda a: linalg.lstsq(a, a[0, :, 0] ** 2, 0.6)[:2], (2, 5, 3)),
    "null space": (by_null_space, (2, 5)),
}
TO_SECOND_ORDER = ("expm", "pinv", "truncated svd", "truncated eigh", "qr", "cholesky", "solve")


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_dense_matrices(name):
    function, shape = CASES[name]
    check(function, dense(*shape, dtype=complex), second=name in TO_SECOND_ORDER)
    check(function, dense(*shape), second=False, seed=1)


def sectors_by_svd(a):
    u, s, vh = linalg.svd(a, rows=(1, 0), max_rank=4)
    return (u["j,i,k"] * s["k"] ** 2 * vh["k,l"]).evaluate("i,j,l")


def gram(a):
    return (a["i,j,k"].conj() * a["i,j,l"]).evaluate("k,l")


def sectors_by_eigh(a):
    w, v = linalg.eigh(gram(a), max_rank=3)
    return (v["i,k"] * np.sqrt(w["k"]) * v["j,k"].conj()).evaluate("i,j")


BY_SECTOR = {
    "svd": sectors_by_svd,
    "eigh": sectors_by_eigh,
    "qr": lambda a: linalg.qr(a, rows=(0, 1), positive=True),
    "wide qr": lambda a: linalg.qr(a, rows=(1,), positive=True),
    "cholesky": lambda a: linalg.cholesky(gram(a)),
    "inv": lambda a: linalg.inv(gram(a)),
    "solve": lambda a: linalg.solve(gram(a), gram(a * a), rows=0),
    "expm": lambda a: linalg.expm(gram(a) / 9),
    "sqrtm": lambda a: linalg.sqrtm(gram(a)),
    "pinv": lambda a: linalg.pinv(a, rows=(1, 0)),
    "polar": lambda a: linalg.polar(a, rows=(1, 0)),
    "lstsq": lambda a: linalg.lstsq(a, a * a, rows=(0, 1))[0],
    "eig": lambda a: (linalg.eigvals(gram(a)) ** 2).sum(),
    "pair": lambda a: linalg.eigh(gram(a), linalg.expm(gram(a) / 9))[0],
}


@pytest.mark.on_ranks
@pytest.mark.parametrize(
    ("name", "fermionic"),
    [(x, False) for x in BY_SECTOR]
    + [(x, True) for x in ("svd", "eigh", "wide qr", "inv", "expm", "pinv", "pair")],
)
def test_sectors(name, fermionic):
    leg = tw.Axis([2, 1, 2], charges=[-1, 0, 1], fermionic=fermionic)
    make = charged((leg,) * 3, (1, 1, -1), dtype=complex)
    check(BY_SECTOR[name], make, second=name == "svd" and not fermionic, tolerance=2e-5)


def test_degenerate_values_where_the_gauge_does_not_matter():
    rng = np.random.default_rng(0)
    rotation, weights = (
        np.linalg.qr(rng.normal(size=(5, 5)))[0],
        tw.asarray(rng.normal(size=(5, 5))),
    )
    a = rotation @ np.diag([3.0, 3.0, 1.0, 0.0, 0.0]) @ rotation.T
    direction = (x := rng.normal(size=(5, 5))) + x.T

    def by_values(a):
        v = linalg.eigh(a, max_rank=2)[1]
        return (v @ v.T * weights).sum()

    def by_singular_values(a):
        u, _, vh = linalg.svd(a)
        return (u[:, :2] @ vh[:2] * weights).sum()

    for loss in (by_values, by_singular_values):
        ahead, behind = (float(loss(tw.asarray(a + h * direction))) for h in (1e-5, -1e-5))
        slope = np.vdot(tw.grad(loss)(a).to_numpy(), direction)
        assert slope == pytest.approx((ahead - behind) / 2e-5, abs=1e-7)


@pytest.mark.parametrize("function", [linalg.expm, linalg.sqrtm, linalg.pinv, linalg.polar])
def test_functions_of_a_matrix_are_exact_at_equal_values(function):
    rng = np.random.default_rng(0)
    a, direction, loss = np.diag([2.0, 2.0, 1.0]), rng.normal(size=(3, 3)), loss_of(function)
    ahead, behind = (float(loss(tw.asarray(a + h * direction))) for h in (1e-5, -1e-5))
    slope = np.vdot(tw.grad(loss)(a).to_numpy(), direction)
    assert slope == pytest.approx((ahead - behind) / 2e-5, abs=1e-7)
