"""The routes that sizes choose: batches, iterations, panels and threads."""

import tracemalloc
from importlib.resources import files

import numpy as np
import pytest
import scipy.linalg

import tilewise as tw
from support.cuda_offline import require_nvrtc
from support.linalg_cases import block_diagonal, noise, with_spectrum
from tilewise.compute.cuda.compiler import compile_source

TYPES = [np.float64, np.complex128, np.float32, np.complex64]
ROUNDINGS = 100  # LAPACK's errors reach about half of this


def hard_matrices(shape, dtype):
    rng, k, is_complex = np.random.default_rng(0), min(shape), np.dtype(dtype).kind == "c"
    plain, far = noise(rng, shape, is_complex), np.finfo(dtype).max ** 0.8
    yield plain
    yield with_spectrum(rng, shape, np.geomspace(1, 1e-16, k), dtype) * far
    yield with_spectrum(rng, shape, np.repeat([1, 1e-5, 0], k // 3), dtype) / far
    yield plain * np.geomspace(1, 1e-30, shape[1])
    yield np.eye(*shape) * (np.arange(shape[1]) % 2)
    yield np.zeros(shape)


def check(a, left, right, values=None):
    eps, size = np.finfo(a.dtype).eps * ROUNDINGS, float(abs(a).max()) or 1
    a, left, right = a.astype(complex) / size, left.astype(complex), right.astype(complex)
    assert abs(left.conj().T @ left - np.eye(left.shape[1])).max() < eps
    if values is None:
        assert not np.tril(right, -1).any()
        right = right / size
    else:
        values, exact = values.astype(float) / size, scipy.linalg.svdvals(a)
        assert abs(right @ right.conj().T - np.eye(len(right))).max() < eps
        assert abs(np.sort(abs(values))[::-1] - exact).max() <= eps * exact[0]
        left = left * values
    assert np.linalg.norm(left @ right - a) <= eps * np.linalg.norm(a)


def check_factorisations(a, device):
    A = tw.asarray(a, device=device)
    u, s, vh = (x.to_numpy() for x in tw.linalg.svd(A, full_matrices=False))
    check(a, u, vh, s)
    alone = tw.linalg.svd(A, compute_uv=False).to_numpy()
    assert (
        abs(alone - s).max() <= ROUNDINGS * np.finfo(a.dtype).eps * s[0] and (s[1:] <= s[:-1]).all()
    )
    check(a, *(x.to_numpy() for x in tw.linalg.qr(A, mode="economic")))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(7, 3), (33, 60), (100, 100), (120, 170)])
def test_accuracy_on_hard_spectra(tuned_device, shape, dtype):
    for a in hard_matrices(shape, dtype):
        check_factorisations(a.astype(dtype), tuned_device)


@pytest.mark.parametrize("dtype", [np.complex128, np.float32])
def test_hard_sectors_of_unlike_shapes_in_one_call(tuned_device, dtype):
    shapes = [(120, 170), (190, 130), (400, 90), (141, 141), (115, 300)]
    blocks = [list(hard_matrices(shape, dtype))[n].astype(dtype) for n, shape in enumerate(shapes)]
    found = tw.linalg.svd(block_diagonal([*blocks, blocks[0][:9]], tuned_device))
    (u, s, vh), row, column, first = (x.to_numpy() for x in found), 0, 0, 0
    for block in blocks:
        (height, width), bond = block.shape, slice(first, first + min(block.shape))
        check(block, u[row : row + height, bond], vh[bond, column : column + width], s[bond])
        row, column, first = row + height, column + width, bond.stop


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("size", [5, 40, 70])
def test_accuracy_of_eigh_on_hard_spectra(tuned_device, size, dtype):
    rng = np.random.default_rng(0)
    q = with_spectrum(rng, (size, size), np.ones(size), np.result_type(dtype, float))
    falling, far = np.geomspace(1, 1e-16, size), float(np.finfo(dtype).max) ** 0.8
    for w in (rng.standard_normal(size) / far, falling * far, np.arange(size) % 3 - 1, 0):
        a = (q * w @ q.conj().T).astype(dtype)
        a = a / 2 + a.conj().T / 2
        values, v = (x.to_numpy() for x in tw.linalg.eigh(tw.asarray(a, device=tuned_device)))
        check(a, v, v.conj().T, values)
        assert (values[1:] >= values[:-1]).all()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((150_001, 2), np.complex64), ((3, 100_000), np.float64), ((7000, 40), np.float64)],
)
def test_tall_and_wide_matrices(tuned_device, shape, dtype):
    for a in list(hard_matrices(shape, dtype))[1:5:3]:
        check_factorisations(a.astype(dtype), tuned_device)


@pytest.mark.one_process("it counts one process's kernels, tiles or bytes")
@pytest.mark.parametrize("shape", [(1 << 22, 2), (2, 1 << 22)])
@pytest.mark.parametrize("name", ["svd", "qr", "lq"])
def test_tall_and_wide_matrices_need_little_more_than_their_factors(name, shape):
    a = tw.asarray(np.ones(shape, np.float32), device="cpu")
    tracemalloc.start()
    try:
        with tw.options(memory_limit=3 * a.nbytes):
            getattr(tw.linalg, name)(a, rows=0)
        assert tracemalloc.get_traced_memory()[1] < 1.3 * a.nbytes
    finally:
        tracemalloc.stop()


def test_sectors_side_by_side_give_the_same_bits(tuned_device):
    rng = np.random.default_rng(0)
    blocks = [noise(rng, (n, n), False) for n in (90, 3, 150, 100, 20, 130)]
    a = block_diagonal([b + b.T for b in blocks], tuned_device)
    for name in ("svd", "qr", "eigh", "polar"):
        runs = []
        for threads in (1, 4, 4):
            with tw.options(threads=threads):
                runs.append([x.to_numpy().tobytes() for x in getattr(tw.linalg, name)(a)])
        assert runs[0] == runs[1] == runs[2]
    u, s, vh = (x.to_numpy() for x in tw.linalg.svd(a))
    check(a.to_numpy(), u, vh, s)
    with tw.options(threads=4), pytest.raises(tw.linalg.LinAlgError, match="positive definite"):
        tw.linalg.cholesky(a)


@pytest.mark.slow
@pytest.mark.parametrize("file", ["small.cu", "copy_boxes.cu", "shake.cu"])
def test_the_kernels_of_a_card_compile(file):
    require_nvrtc()
    source = (files("tilewise.linalg") / file).read_text("utf-8")
    assert compile_source(f"#define REAL float\n#define COMPLEX 1\n{source}", architecture="sm_75")
