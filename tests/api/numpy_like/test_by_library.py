"""What NumPy or CuPy does on an array's own memory: its values, its memory and its refusals."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from support.numpy_cases import compare, put

rng = np.random.default_rng(0)
VALUES = rng.integers(-9, 9, (6, 5, 4)).astype(float)
HOLED = np.where(rng.random(VALUES.shape) < 0.2, np.nan, VALUES)
# a is a strided view, h has NaN, m is a mask, p has positions, and s is positive definite.
LINES = """
a[p]; a[:, p % 5, None]; a[m]; a[..., m[0, 0]]; a[:, m[0]]; a[p, :, [0]]; a[m[:, 0, 0], 1, ::-1]
a[np.ix_([5, -6], [1, 1], [3, 0])]; a[p[:0]]; a[p + 6]; a[p - 7]; a[p.astype("u8")]; a[p, p[:2]]
put(a, p, h[:4]); put(a, (p, [1]), 2); put(a, m, h[m]); put(a, (..., m[0, 0]), 1); put(a, p + 6, 0)
put(a, np.ix_([5, 2, -1], [1, 3, 1]), h[:3, :3]); put(a, (1, *np.ix_([4, 0], [3, 1])), h[0, :2, :2])
put(a, np.ix_(p, [2]), 7); put(a, (p, p % 3, p % 2), h[0, 0]); put(a, np.ix_([], [1]), 7)
put(a, p, a[:4]); np.take(a, p.reshape(2, 2), -3)
np.take_along_axis(a, a.argsort(1, stable=True), 1); np.concatenate([a, h, m], 1)
np.stack([h] * 9, 2); np.stack([h, h + 1]); np.concatenate([h, h[:0]]); np.vstack([p, p * 2])
np.hstack([s, s]); np.sort(h, 1); h.argsort(0, stable=True); np.sort(m)
np.sort(a + 1j * h[0, 0, 0], None); np.partition(a, 2)[..., 2]; np.lexsort((p, p % 2))
np.argwhere(m); np.searchsorted(np.sort(a, None), h); np.unique(h)
np.unique(a, return_inverse=True)[1]; np.unique(m, axis=1); np.isin(a, p); np.bincount(p)
np.bincount(p, p / 3); np.median(h, 1); np.nanquantile(h, [0.1, 0.8], (0, 2))
np.quantile(a, 0.4, method="nearest"); np.roll(a, (1, -2), (0, 2)); np.repeat(a, 2, 1)
np.tile(a, (2, 1)); np.pad(a, ((1, 0), (0, 0), (2, 3)), constant_values=4)
np.pad(a, 2, "symmetric"); np.pad(a, 1, "mean"); h.argmax(); h.argmin(1); m.argmax(0); a.cumsum(1)
m.cumsum(); np.maximum.accumulate(h); np.cumprod(p, dtype="i1"); np.fft.fftn(a)
np.fft.rfft(a, 6, 0); np.fft.irfft(a.astype("c8"), norm="ortho"); np.linalg.cholesky(s)
np.linalg.eigvalsh(s); np.linalg.det(s); np.linalg.inv(s); np.linalg.solve(s, a.mT)
np.linalg.matrix_power(s, -3); np.linalg.matrix_power(s, 0); np.linalg.matrix_rank(a)
np.linalg.cond(s); np.linalg.cond(s, 1); np.linalg.norm(a, 2, (0, 2), True)
np.linalg.matrix_norm(a, ord="nuc"); np.linalg.vector_norm(a, ord=3)
np.linalg.multi_dot([s[0], s, s]); np.linalg.svdvals(a); np.linalg.svd(a, False).S
abs(np.linalg.qr(a).R); np.linalg.pinv(a); np.linalg.pinv(a, np.full(6, 0.4))
np.linalg.lstsq(a[0], a[1, :, 0])[0]; np.sort(np.linalg.eig(s).eigenvalues); np.linalg.trace(a)
np.linalg.slogdet(s).logabsdet; np.linalg.tensorsolve(s, s[0]); np.linalg.tensorinv(s, 1)
abs(np.linalg.eigh(np.triu(s), "U").eigenvectors); np.asarray([1, 2], like=a); np.eye(2, like=a)
a[m[:0, :0, 0]]; a[np.ix_(p, m[0, :, 0], [1])]; a[np.ix_(p, [])]; np.ix_(s)
""".replace("\n", ";").split(";")


@pytest.mark.parametrize("line", [line.strip() for line in LINES if line.strip()])
def test_the_same_line_as_in_numpy(tuned_device, line):
    given = {"a": VALUES.copy(), "h": HOLED, "m": VALUES > 0, "p": np.array([4, 0, 4, 2])}
    given["s"] = VALUES[0].T @ VALUES[0] / 50 + np.eye(4)
    ours = {name: tw.asarray(x, tiles=3, device=tuned_device) for name, x in given.items()}
    ours["a"] = tw.asarray(VALUES.T[::-1], tiles=3, device=tuned_device)[::-1].T

    def run(arrays):
        result = eval(line, {"np": np, "put": put, **arrays})
        assert not isinstance(result, tw.Array) or result.device == tuned_device
        return result

    compare(run, given, ours, line, slack=2**14 if "linalg" in line else 64)


def peak_of(call):
    call()
    tracemalloc.start()
    try:
        return call().nbytes, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.one_process("it counts one process's kernels, tiles or bytes")
def test_picking_and_joining_take_little_more_memory_than_the_result():
    A, p = tw.random((400, 400), seed=0, device="cpu"), rng.permutation(400)
    mask, many = A > 0.5, [tw.ones((4, 8), device="cpu") for _ in range(500)]
    for call in (
        lambda: A[np.ix_(p, p)],
        lambda: A[mask],
        lambda: A[:, p],
        lambda: A.T[p[:200]],
        lambda: tw.concatenate(many),
    ):
        size, peak = peak_of(call)
        assert peak < 2.1 * size


def test_a_write_by_positions_is_seen_by_views_and_by_screening(device):
    A = tw.zeros((4, 4), tiles=2, device=device)
    with tw.options(threshold=1e-3):
        assert (A @ A).sum() == 0
        A.T[[0, 3], [0, 3]] = [1, 2]
        assert (A @ A).sum() == 5


@pytest.mark.one_process("it counts one process's kernels, tiles or bytes")
def test_results_keep_tiles_and_never_share_memory(device):
    A = tw.asarray(VALUES, tiles=(4, 2, 3), device=device)
    assert A[:, [0, 1, 4]].tiles == ((4, 2), (2, 1), (3, 1))
    assert np.sort(A).tiles == np.roll(A, 1, 0).tiles == A.tiles
    for result in (np.tile(A, 1), np.roll(A, 0, 0), np.pad(A, 0), np.concatenate([A])):
        result[...] = 0
    assert_array_equal(A.to_numpy(), VALUES)


@pytest.mark.one_process("it reads a message that differs for spread arrays")
def test_a_vast_sparse_array_stays_sparse(device):
    n, block = 10**6, np.array([[1.0, 0], [3, 1]])
    S = tw.from_tiles({(0, 0): block, (5, 7): -block}, (n, n), tiles=[2, 2], device=device)
    rows, columns = (x.tolist() for x in np.nonzero(S))
    assert (rows, columns) == ([0, 1, 1, 10, 11, 11], [0, 0, 1, 14, 14, 15])
    values, counts = np.unique(S, return_counts=True)
    assert (values.tolist(), counts.tolist()) == ([-3, -1, 0, 1, 3], [1, 2, n * n - 6, 2, 1])
    assert np.flatnonzero(S)[-1] == 11 * n + 15
    assert S[S < 0].tolist() == [-1, -3, -1]
    assert S[np.ix_(np.arange(0, n, 11), [0, 14])].sum() == -2
    with pytest.raises(tw.TooLargeError, match=r"sort must hold .* memory_limit allows"):
        np.sort(S)


def test_shifts_and_margins_of_a_sparse_array_store_no_more_than_it_does():
    S = tw.eye(64, tiles=8, sparse=True, device="reference")
    for result in (np.roll(S, 3, 0), np.pad(S, 5), np.tile(S, 2)[:, :64], np.split(S, 1)[0]):
        assert result.sparse and result.nbytes == S.nbytes
    assert np.sort(S).stored_tiles == 8 and np.nanmean(S) == 1 / 64


def test_descending_sorts_keep_equal_elements_in_order(device):
    A = tw.asarray([1, 3, 1, 3], device=device)
    assert tw.array_api.argsort(A, descending=True).tolist() == [1, 3, 0, 2]
    A.sort()
    assert A.tolist() == [1, 1, 3, 3]


def test_bfloat16_keeps_its_type(device):
    H = tw.asarray([3, 1, 2, 1], "bfloat16", device=device)
    for result, expected in [(np.sort(H), [1, 1, 2, 3]), (np.unique(H), [1, 2, 3]), (H[[2]], [2])]:
        assert result.dtype == H.dtype and result.astype(float).tolist() == expected


def test_quantiles_of_nothing_and_of_infinities():
    assert np.isnan(tw.median(tw.zeros((2, 0)), 1)).all() and tw.median([np.inf, np.inf]) == np.inf
    assert_allclose(tw.nanmedian([[np.nan, np.nan], [1, np.nan]], 1), [np.nan, 1])
    assert isinstance(hash(tw.median([1, 2])), int) and {1.5: 1}[tw.median([1, 2])]
