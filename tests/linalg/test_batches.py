import numpy as np
import pytest
import scipy.linalg

import tilewise as tw
from support.linalg_cases import close, noise


def product(*factors):
    return factors[0] * factors[1][..., None, :] @ factors[2]


def spectral(w, v):
    return product(v, w, np.linalg.inv(v))


def projector(basis):
    return basis @ basis.conj().T


# What is called on a wide matrix and a positive one, and what is compared of the results.
CALLS = {
    "svd": (lambda f, a, p: f.svd(a, full_matrices=False), product),
    "full svd": (lambda f, a, p: f.svd(a), lambda u, s, vh: projector(vh) * s[0]),
    "qr": (lambda f, a, p: f.qr(a), np.matmul),
    "eigh": (lambda f, a, p: f.eigh(p), spectral),
    "pair": (lambda f, a, p: f.eigh(p, p, type=2), spectral),
    "lowest": (lambda f, a, p: f.eigh(p, subset_by_index=(0, 1)), lambda w, v: projector(v * w)),
    "eig": (lambda f, a, p: f.eig(p), spectral),
    "cholesky": (lambda f, a, p: [f.cholesky(p)], np.asarray),
    "inv": (lambda f, a, p: [f.inv(p)], np.asarray),
    "solve": (lambda f, a, p: [f.solve(p, a)], np.asarray),
    "positive": (lambda f, a, p: [f.solve(p, a, assume_a="pos")], np.asarray),
    "triangular": (lambda f, a, p: [f.solve_triangular(p, a, "C")], np.asarray),
    "lstsq": (lambda f, a, p: f.lstsq(a, p)[::3], lambda x, s: x * s[0]),
    "pinv": (lambda f, a, p: [f.pinv(a)], np.asarray),
    "polar": (lambda f, a, p: f.polar(a), lambda u, p: np.vstack([u, p])),
    "null_space": (lambda f, a, p: [f.null_space(a)], projector),
    "expm": (lambda f, a, p: [f.expm(p)], np.asarray),
    "sqrtm": (lambda f, a, p: [f.sqrtm(p)], np.asarray),
    "det": (lambda f, a, p: [f.det(p)], np.asarray),
}


@pytest.mark.on_ranks
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("kind", ["stack", "large stack", "nest"])
def test_each_element_gets_its_own_result(tuned_device, kind, name):
    rng, (call, summary) = np.random.default_rng(0), CALLS[name]
    places = [(0, 1), (2, 0), (1, 1)] if kind == "nest" else list(np.ndindex(2, 2))
    sizes = {"stack": [3] * 4, "large stack": [33] * 4, "nest": [2, 5, 2]}[kind]
    wide = [noise(rng, (n, n + 2), n != 33) / n for n in sizes]
    positive = [projector(a) + np.eye(len(a)) for a in wide]

    def batch(matrices):
        if kind == "nest":
            return tw.nested(dict(zip(places, matrices, strict=True)), device=tuned_device)
        return tw.asarray(
            np.reshape(matrices, (2, 2, *matrices[0].shape)),
            tiles=1 if kind == "stack" else None,
            device=tuned_device,
        )

    found = [x.to_numpy() for x in call(tw.linalg, batch(wide), batch(positive))]
    for place, a, p in zip(places, wide, positive, strict=True):
        own, expected = [x[place] for x in found], call(scipy.linalg, a, p)
        assert list(map(np.shape, own)) == list(map(np.shape, expected))
        close(summary(*own), summary(*expected))


def test_a_stack_keeps_the_rank_that_its_neediest_matrix_needs(tuned_device):
    spectra = np.array([[4, 1e-3, 1e-4], [-3, 2, 1e-5]])
    a = tw.asarray(spectra[:, None] * np.eye(3), device=tuned_device)
    found, (w, v) = tw.linalg.svd(a, max_discarded=1e-3), tw.linalg.eigh(a, max_rank=2)
    close(found.s.to_numpy(), [[4, 1e-3], [3, 2]])
    np.testing.assert_allclose(found.discarded, spectra[:, 2] ** 2 / (spectra**2).sum(axis=1))
    close(w.to_numpy(), [[1e-3, 4], [-3, 2]])
    close(a.to_numpy() @ v.to_numpy(), v.to_numpy() * w.to_numpy()[:, None])
    assert tw.linalg.pinv(a, rtol=1e-2, return_rank=True)[1].tolist() == [1, 2]
    with pytest.raises(tw.InvalidError, match="from 1 to 2 null vectors"):
        tw.linalg.null_space(a, 1e-2)


def test_the_elements_of_a_nest_are_truncated_each_by_itself(tuned_device):
    elements = {0: np.diag([4, 1e-3]), 2: np.diag([-3, 2, 1e-5]), 3: np.zeros((0, 0))}
    nest = tw.nested(elements, device=tuned_device)
    w, v = found = tw.linalg.eigh(nest, max_discarded=1e-3)
    assert tw.inner_shapes(v) == {(0,): (2, 1), (2,): (3, 2), (3,): (0, 0)}
    close(w[2].to_numpy(), [-3, 2])
    np.testing.assert_allclose(found.discarded, [1e-6 / 16, 0, 1e-10 / 13, 0], 1e-6)
    assert tw.inner_shapes(tw.linalg.null_space(nest, 1e-2))[2,] == (3, 1)


def test_axes_that_are_neither_rows_nor_columns_are_the_batch(device):
    x = noise(np.random.default_rng(0), (2, 4, 3, 5), False)
    u, s, vh = tw.linalg.svd(tw.asarray(x, device=device), rows=(2, 0), columns=3)
    assert (u.shape, s.shape, vh.shape) == ((4, 3, 2, 5), (4, 5), (4, 5, 5))
    close(tw.einsum("ncak,nk,nkd->ancd", u, s, vh).to_numpy(), x)
    q, r = tw.linalg.qr(tw.nested({1: x}, device=device), rows=(3, 1))
    close(np.einsum("dbk,kac->abcd", q[1].to_numpy(), r[1].to_numpy()), x)


@pytest.mark.parametrize("shape", [(4,), (4, 2), (3, 4, 1), (1, 4, 4)])
def test_the_right_side_of_a_stack_is_broadcast_as_in_numpy(tuned_device, shape):
    rng = np.random.default_rng(0)
    a, b = noise(rng, (2, 3, 4, 4), False), noise(rng, shape, True)
    found = tw.linalg.solve(*(tw.asarray(x, device=tuned_device) for x in (a, b)))
    close(found.to_numpy(), np.linalg.solve(a, b))


def test_a_stack_of_large_matrices(tuned_device):
    x = noise(np.random.default_rng(0), (3, 120, 130), False)
    found = tw.linalg.svd(a := tw.asarray(x, device=tuned_device), full_matrices=False)
    close(product(*(factor.to_numpy() for factor in found)), x)
    close(tw.linalg.svd(a, compute_uv=False).to_numpy(), np.linalg.svdvals(x))


def test_a_long_stack_and_an_empty_one(tuned_device):
    x = noise(np.random.default_rng(0), (5000, 3, 3), False)
    close(product(*(f.to_numpy() for f in tw.linalg.svd(tw.asarray(x, device=tuned_device)))), x)
    x[4321] = [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    with pytest.raises(tw.linalg.LinAlgError, match="singular"):
        tw.linalg.inv(tw.asarray(x, device=tuned_device))
    empty = tw.zeros((0, 3, 2), device=tuned_device)
    assert [f.shape for f in tw.linalg.svd(empty)] == [(0, 3, 3), (0, 2), (0, 2, 2)]
    assert tw.linalg.det(empty[:, :2]).shape == (0,)
