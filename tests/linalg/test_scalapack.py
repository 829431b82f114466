"""Sectors that all ranks share. The tests that need ScaLAPACK skip where none is found."""

import os
import shutil
import subprocess

import numpy as np
import pytest
import scipy.linalg

import tilewise as tw
from support.linalg_cases import block_diagonal, check_orthonormal, close, noise
from support.ranks import launch, run_marked

SPREAD = pytest.mark.skipif("tw.world().size == 1", reason="runs under mpiexec")
# Ranks that outnumber the cores must not spin while they wait for each other.
PATIENT = {"MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}
SIZE = 22


def only_shared(elements, dtype):
    """Options under which a sector of this size is too large for one rank, but not for two."""
    return tw.options(memory_limit=6 * elements * np.dtype(dtype).itemsize)


def values(*arrays):
    return [array.to_numpy() for array in arrays]


@pytest.mark.on_ranks
@SPREAD
@pytest.mark.parametrize("dtype", [float, complex])
def test_spread_square_matrices(dtype):
    x, y = noise(np.random.default_rng(0), (2, SIZE, SIZE), dtype is complex)
    h, p = x + x.conj().T, y @ y.conj().T + np.eye(SIZE)
    X, Y, H, P = (tw.asarray(m, tiles=5) for m in (x, y[:, :3], h, p))
    with only_shared(x.size, dtype):
        w, v = values(*tw.linalg.eigh(H))
        close(w, np.linalg.eigvalsh(h))
        close(v * w @ v.conj().T, h)
        w, v = values(*tw.linalg.eigh(H, P, type=2, subset_by_index=(1, 3)))
        close(w, scipy.linalg.eigh(h, p, type=2)[0][1:4])
        close(h @ p @ v, v * w)
        w = tw.linalg.eigh(X, eigvals_only=True, check_hermitian=False)
        close(w.to_numpy(), scipy.linalg.eigvalsh(x))
        close(tw.linalg.cholesky(P).to_numpy(), scipy.linalg.cholesky(p))
        close(tw.linalg.inv(X).to_numpy(), np.linalg.inv(x))
        close(tw.linalg.solve(P, Y, assume_a="pos").to_numpy(), np.linalg.solve(p, y[:, :3]))


@pytest.mark.on_ranks
@SPREAD
@pytest.mark.parametrize(
    ("shape", "dtype"), [((SIZE, 15), float), ((9, SIZE), complex), ((40, 2), float)]
)
def test_spread_rectangular_matrices(shape, dtype):
    x = noise(np.random.default_rng(0), shape, dtype is complex)
    with only_shared(x.size, dtype):
        u, s, vh = values(*tw.linalg.svd(X := tw.asarray(x, tiles=4), full_matrices=False))
        q, r = values(*tw.linalg.qr(X, mode="economic", positive=True))
    close(s, scipy.linalg.svdvals(x))
    close(u * s @ vh, x)
    close(q @ r, x)
    assert not np.tril(r, -1).any() and (r.diagonal().real > 0).all()
    for basis in (u, vh.T, q):
        check_orthonormal(basis)


@pytest.mark.on_ranks
@SPREAD
def test_spread_shared_and_single_sectors_are_truncated_together():
    rng = np.random.default_rng(0)
    blocks = [noise(rng, (n, n), False).astype(np.float32) for n in (3, 12, 2, 4)]
    a = block_diagonal(blocks)
    with only_shared(12 * 12, np.float32):
        found = tw.linalg.svd(a, max_rank=14)
    (u, s, vh), exact = values(*found), np.linalg.svd(a.to_numpy())
    assert found.U.rule == tw.Rule((1, -1)) and u.dtype == np.float32
    np.testing.assert_allclose(u * s @ vh, exact.U[:, :14] * exact.S[:14] @ exact.Vh[:14], 0, 1e-4)


@pytest.mark.on_ranks
@SPREAD
def test_spread_ranks_all_refuse_a_bad_shared_sector():
    ones = np.ones((8, 8))
    with only_shared(ones.size, float):
        for name, x, reason in [
            ("inv", ones, "singular"),
            ("cholesky", ones - np.eye(8), "not positive definite"),
            ("eigh", np.triu(ones), "not Hermitian"),
        ]:
            with pytest.raises(tw.linalg.LinAlgError, match=reason):
                getattr(tw.linalg, name)(tw.asarray(x, tiles=2))
        with pytest.raises(tw.TooLargeError, match=f"on {tw.world().size} ranks"):
            tw.linalg.eigh(tw.eye(30))


TOO_LARGE = """
import tilewise as tw
from mpi4py import MPI
tw.configure(comm=MPI.COMM_WORLD, memory_limit=3000)
try:
    tw.linalg.eigh(tw.eye(8, tiles=2, sparse=False))
except tw.Error as error:
    print(error)
"""


@pytest.mark.slow
def test_shared_sectors_on_four_ranks():
    refusal = launch(2, "-c", TOO_LARGE, **PATIENT).stdout
    if refusal and "TILEWISE_SCALAPACK" not in os.environ:
        assert "conda-forge's scalapack" in refusal
        pytest.skip("ScaLAPACK is not installed")
    assert "skipped" not in run_marked(4, __file__, **PATIENT)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_library_for_another_mpi_is_never_called(tmp_path):
    source = "#include <stdlib.h>\n" + "".join(
        f"void {name}(void) {{ abort(); }}\n" for name in ("MPI_Init", "pdstedc_", "Cblacs_pinfo")
    )
    path = tmp_path / "libscalapack.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, text=True)
    done = launch(2, "-c", TOO_LARGE, TILEWISE_SCALAPACK=str(path), **PATIENT)
    assert done.returncode == 0 and done.stdout.count("built for another MPI") == 2
