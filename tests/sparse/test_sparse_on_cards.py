"""The sparse kernels' variants, and the views that users' kernels take."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import tilewise as tw
from support.cuda_offline import require_nvrtc
from tilewise.api.sparse import kernel_views
from tilewise.compute.cuda import sparse as kernels
from tilewise.storage.compressed.indices import Runs

MATRIX = np.array([[0, 1, 0, 0, 0, 2], [0] * 6, [3, 0, 0, 0, 0, 0], [0, 0, 4, 0, 0, 5]], np.float32)
VIEWS = {
    "Csr": (MATRIX, {"format": "csr"}),
    "Csc": (MATRIX, {"format": "csc"}),
    "Coo": (MATRIX, {"format": "coo"}),
    "Bsr": (MATRIX, {"blocksize": (2, 3)}),
    "SparseVector": (MATRIX[0], {}),
}


def source(name, size=0):
    """A kernel that writes every element of a view."""
    element = "a(j)" if name == "SparseVector" else "a(blockIdx.x, j)"
    return f"""{tw.sparse.cuda_header()}
    static_assert({size} == 0 || sizeof(tilewise::{name}<float>) == {size});
    __global__ void expand(tilewise::{name}<float> a, float* out) {{
      const int j = threadIdx.x;
      out[blockIdx.x * blockDim.x + j] = {element};
    }}"""


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_has_the_size_of_its_struct(name):
    require_nvrtc()
    values, how = VIEWS[name]
    view, _ = kernel_views.fields(tw.sparse.asarray(values, **how)._storage)
    assert tw.compute.cuda.compile_source(source(name, view.nbytes), architecture="sm_80")


@pytest.mark.parametrize("name", VIEWS)
def test_a_kernel_reads_a_view(cuda, name):
    values, how = VIEWS[name]
    S, stream = 2 * tw.sparse.asarray(values, device=cuda, **how), tw.compute.cuda.new_stream()
    out, kernel = (
        stream.empty(values.shape, "float32"),
        tw.compute.cuda.function(source(name), "expand"),
    )
    stream.launch(kernel, values.size // 6, 6, S.kernel_view(), out)
    assert_array_equal(out.read(), 2 * values)


def test_cupy_matrices_stay_on_their_card(cuda):
    import cupy
    import cupyx.scipy.sparse

    S = tw.sparse.asarray(cupyx.scipy.sparse.csc_matrix(cupy.asarray(MATRIX)))
    assert (S.device, S.format) == (cuda, "csc")
    assert_array_equal(S.to_numpy(), MATRIX)


def test_pieces_cover_long_runs_and_keep_empty_ones():
    lengths = np.array([0, 3, 100_000, 0, *[2] * 999, 16_384])
    short, groups = Runs(np.append(0, lengths.cumsum()), 2**20).pieces
    assert np.diff(short.host).max() <= 16_384 and np.diff(groups.host).min() == 1
    assert_array_equal(np.diff(short.host[groups.host]), lengths)


@pytest.fixture
def tight_limits(monkeypatch):
    for name, limit in {"_MOST_PAIRS": 40, "_MOST_PAIRS_OF_A_ROW": 400, "_MOST_ROWS": 7}.items():
        monkeypatch.setattr(kernels, name, limit)


def uneven_factors(seed):
    """With runs of empty rows, and rows that alone pass the limit of a slice."""
    rng = np.random.default_rng(seed)
    return [
        rng.integers(1, 9, shape)
        * (rng.random(shape) < rng.choice([0, 0, 0.1, 0.9], (shape[0], 1)))
        for shape in ((60, 20), (20, 15))
    ]


@pytest.mark.parametrize("seed", range(8))
def test_slices_keep_to_the_limits_and_leave_out_no_pair(tight_limits, seed):
    a, b = map(scipy.sparse.csr_array, uneven_factors(seed))
    lengths = np.diff(b.indptr)
    pairs = (a.toarray() != 0) @ lengths
    slices = kernels.row_slices(a.indptr, lambda: a.indices, lengths)
    rows = [row for each in slices for row in each]
    assert rows == sorted(set(rows)) and pairs[rows].sum() == pairs.sum()
    for each in slices:
        assert len(each) <= 7 and 0 < pairs[each].sum() <= (40 if len(each) > 1 else 400)
    assert kernels.row_slices(a.indptr, lambda: a.indices, lengths + 400) is None


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_sliced_product_is_whole(cuda, tight_limits, dtype):
    apart = np.eye(20, k=10), np.diag([1] * 10 + [0] * 10)  # no entries meet
    for a, b in [*map(uneven_factors, range(4)), apart, (np.ones((2, 30)), np.ones((30, 30)))]:
        A, B = (tw.sparse.asarray(x, device=cuda, dtype=dtype) for x in (a, b))
        assert_array_equal((A @ B).to_numpy(), a @ b)


@pytest.mark.slow
def test_a_product_of_more_pairs_than_32_bits_count(cuda):
    x = (np.random.default_rng(0).random((5000, 1000)) < 0.95).astype(np.float32)
    X = tw.sparse.asarray(x, device=cuda)
    assert (x.sum(1, dtype=float) ** 2).sum() > 2**32
    assert_array_equal((X.T @ X).to_numpy(), x.T @ x)


@pytest.mark.slow
def test_a_product_of_millions_of_rows(cuda):
    n = 5_000_000
    band = scipy.sparse.diags_array([1.0, 2.0], offsets=[0, 1], shape=(n, n), format="csr")
    B = tw.sparse.asarray(band, device=cuda)
    assert ((B @ B).to_scipy() != band @ band).nnz == 0
