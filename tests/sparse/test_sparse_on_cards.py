"""The sparse kernels' variants, and the views that users' kernels take."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewise as tw
from cuda_offline import require_nvrtc
from tilewise.sparse import kernel_views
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
