"""The sparse array's conversions, operators, reductions and tests, against SciPy and NumPy."""

import operator
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from support.expression_cases import random_values
from support.scale import SCALE
from tilewise.compute.host import HostMemory
from tilewise.compute.sparse import sparse_kernels

FORMATS = ("csr", "csc", "coo", "bsr")


def values(shape, dtype="float64", fill=0.3, seed=0):
    rng = np.random.default_rng(seed)
    return random_values(rng, shape, dtype) * (rng.random(shape) < fill) + np.zeros((), dtype)


def sparse(x, format, device="cpu"):
    return tw.sparse.asarray(x, format, device, blocksize=(2, 3) if format == "bsr" else None)


@pytest.fixture(params=FORMATS)
def format(request):
    return request.param


@pytest.mark.parametrize("source", [*FORMATS, "lil", "dok", "dia"])
def test_every_format_converts_to_every_other(tuned_device, source, format):
    a = values((6, 9))
    S = sparse(sp.coo_matrix(a).asformat(source), format, tuned_device)
    back, expected = S.to_scipy(), sp.csr_array(a).asformat(format)
    assert (S.format, back.format, S.device, S.nnz) == (format, format, tuned_device, back.nnz)
    back.tocsr().check_format(full_check=True)
    assert_array_equal(back.toarray(), a)
    assert_array_equal(S.data.to_numpy(), back.data)
    if format != "bsr" and source != "bsr":
        assert_array_equal(back.data, expected.data)
    for other in FORMATS:
        assert_array_equal(sparse(S, other, None).to_scipy().toarray(), a)
    assert_array_equal(S.with_data(2 * back.data).to_numpy(), 2 * a)
    assert_array_equal(S.find(), (*np.nonzero(a), a[a != 0]))


def test_duplicates_are_added_and_indices_sorted_in_a_copy(format):
    data, columns = np.array([1.0, 2, 3, 4, -4, 0]), np.array([2, 0, 2, 1, 1, 0])
    given = sp.csr_array((data, columns, [0, 3, 6]), (2, 3))
    S = sparse(given, format)
    assert_array_equal(given.indices, [2, 0, 2, 1, 1, 0])
    data[:] = 7
    assert_array_equal(S.to_numpy(), [[2, 0, 4], [0, 0, 0]])
    assert (S.nnz, S.pruned().nnz) == ((6, 6) if format == "bsr" else (4, 2))


@pytest.mark.parametrize("shape", [(0, 3), (4, 0), (4, 3), (1, 1), (0,), (7,), (2, 3, 4)])
@pytest.mark.parametrize("fill", [0, 0.5])
def test_odd_shapes_and_no_entries(tuned_device, shape, fill):
    a = values(shape, fill=fill)
    S = tw.sparse.asarray(a, device=tuned_device)
    for result in (
        S,
        S.to_dense(),
        S.to_tiled(),
        S.T.T,
        S + S - S,
        tw.sparse.asarray(S.to_scipy()),
    ):
        assert_array_equal(result.to_numpy(), a, strict=True)
    assert_array_equal(
        (S @ S.mT if S.ndim > 1 else S @ S).to_numpy(), a @ (a.mT if a.ndim > 1 else a)
    )
    assert_array_equal((S @ np.ones(shape[-1])).to_numpy(), a.sum(axis=-1))
    assert_array_equal(S.prod(axis=0).to_numpy(), a.prod(axis=0))
    assert S.norm() == pytest.approx(np.linalg.norm(a))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "bfloat16", "complex64"])
def test_tiled_arrays_convert_both_ways(tuned_device, dtype):
    a = (values((11, 14), fill=0.1) ** 2).astype(tw.zeros(1, dtype).dtype)
    T = tw.asarray(a, tiles=((3, 0, 8), 4), sparse=True, device=tuned_device)
    for given, expected in ((T, a), (T.T, a.T), (T.blocks[2:, 1:], a[3:, 4:])):
        S = tw.sparse.asarray(given)
        assert (S.nnz, S.device) == (np.count_nonzero(expected), tuned_device)
        assert_array_equal(S.to_numpy(), expected, strict=True)
    back = tw.sparse.asarray(T).to_tiled(T.tiles)
    assert (back.tiles, back.stored_tiles) == (T.tiles, T.stored_tiles)
    assert_array_equal(back.to_numpy(), a, strict=True)


def test_copies_stay_sparse(tuned_device, format):
    S = sparse(values((4, 6)), format)
    for copy in (S.copy(), S.astype("int8"), S.to_device(tuned_device).to_device("reference")):
        assert isinstance(copy, tw.sparse.SparseArray) and copy.format == format
        assert_array_equal(copy.to_numpy(), S.to_numpy())
    assert f"{format}, {S.nnz} stored" in repr(S)


@pytest.mark.parametrize(
    "key", [np.s_[1:5], np.s_[::-2, 7:1:-3], np.s_[3], np.s_[:, None, 2], np.s_[[4, 0, 4]], (1, 2)]
)
def test_transposes_and_slices(format, key):
    a = values((6, 9), fill=0.6)
    S = sparse(a, format)
    assert S.T.format == {"csr": "csc", "csc": "csr"}.get(format, format)
    assert_array_equal(S.T.to_scipy().toarray(), a.T)
    assert_array_equal(S[key].to_numpy(), a[key])
    assert isinstance(S[key], tw.sparse.SparseArray) == bool(a[key].ndim)
    for value in (5, np.arange(a[key].size).reshape(a[key].shape), 0):
        S[key] = a[key] = value
        assert_array_equal(S.to_numpy(), a)
    assert S.format == format and (format == "bsr" or S.nnz == np.count_nonzero(a))
    with pytest.raises(IndexError, match="out of bounds"):
        S[6, 0] = 1


@pytest.mark.parametrize("seed", range(4 * SCALE))
def test_views_follow_and_write_their_parent(format, seed):
    rng, a = np.random.default_rng(seed), values((6, 9), seed=seed)
    pairs = [(sparse(a, format, "reference"), a)]
    keys = [np.s_[1:], np.s_[::-2], np.s_[..., 1:4], np.s_[-1, ...], np.s_[..., None], np.s_[:0]]
    for step in range(8):
        (S, s), key = pairs[rng.integers(len(pairs))], keys[rng.integers(len(keys))]
        if step % 3 == 2:
            pairs.append((S.T, s.T))
        elif s.size and s[key].ndim:
            pairs.append((S[key], s[key]))
        (S, s), way = pairs[rng.integers(len(pairs))], rng.integers(4)
        new, names = values(s.shape, seed=step), ",".join("ijklmnopqr"[: s.ndim])
        if way == 0:
            S[names] += tw.sparse.asarray(new, device="reference")[names]
            s += new
        elif way == 1:
            S[1:] *= 2
            s[1:] *= 2
        else:
            S[::2] = s[::2] = new[::2] if way == 2 else 0
        for S, s in pairs:
            assert_array_equal(S.to_numpy(), s)
    assert pairs[0][0].format == format


def test_views_of_views_form_no_chain():
    S = view = tw.sparse.asarray(np.arange(600.0), device="reference")
    for _ in range(599):
        view = view[1:]
    view *= 2
    assert S[-2:].to_numpy().tolist() == [598, 1198]


def test_a_list_of_rows_is_a_sparse_copy():
    a = values((6, 9))
    S = sparse(a, "csr")
    columns = tw.asarray([8, 0], distribution="replicated")
    for key in ([4, -1], np.s_[1:, a[0] > 0], np.s_[range(3), ::2], np.s_[:, columns]):
        part = S[key]
        assert_array_equal(part.to_scipy().toarray(), S.to_dense()[key].to_numpy())
        part *= 2
    assert_array_equal(S.to_numpy(), a)
    for key in ([6], [True, False], [0.5], np.s_[:, :, [0]]):
        with pytest.raises(tw.InvalidError) as caught:
            S[key]
        assert isinstance(caught.value, IndexError)


@pytest.mark.parametrize("seed", range(24 * SCALE))
def test_input_that_is_not_canonical(seed):
    """With duplicates, stored zeros, any order and either type of index; perhaps with nothing."""
    rng = np.random.default_rng(seed)
    source, dtype = FORMATS[seed % 4], ("float64", "complex64", "int8", "bool")[seed // 4 % 4]
    edges, index = (2, 3) if source == "bsr" else (), rng.choice([np.int32, np.int64])
    major, minor = rng.integers(0, 5, 2) + (source == "bsr")
    counts = rng.integers(0, 7, major) * bool(minor)
    places, data = (
        rng.integers(0, minor or 1, counts.sum()),
        values((counts.sum(), *edges), dtype, 0.7),
    )
    if source == "coo":
        rows = rng.permutation(np.repeat(np.arange(major), counts))
        given = sp.coo_array((data, (rows, places)), (major, minor))
        given.coords = tuple(numbers.astype(index) for numbers in given.coords)
    else:
        shape = {"csr": (major, minor), "csc": (minor, major), "bsr": (2 * major, 3 * minor)}
        parts = data, places, np.append(0, counts.cumsum())
        given = getattr(sp, f"{source}_array")(parts, shape[source])
        given.indices, given.indptr = given.indices.astype(index), given.indptr.astype(index)
    before, a = given.data.copy(), given.toarray()
    S = tw.sparse.asarray(given, rng.choice([source, "csr", "csc", "coo"]).item(), "reference")
    x = values((a.shape[1], 2), dtype, 1)
    assert_array_equal(given.data, before)
    for result, expected in ((S, a), (S @ x, a @ x), (S @ S.T, a @ a.T), (S * S, a * a)):
        assert_array_equal(result.to_numpy(), expected, strict=True)
    assert_array_equal(S.to_scipy().toarray(), a, strict=True)
    assert_array_equal(S.find(), (*np.nonzero(a), a[a != 0]))


@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul, np.maximum, operator.ne])
@pytest.mark.parametrize("shape", [(6, 9), (6, 1), (9,)])
def test_operators_broadcast(tuned_device, op, shape):
    a, b = values((6, 9)), values(shape, seed=1)
    A, B = sparse(a, "csc", tuned_device), tw.sparse.asarray(b, device=tuned_device)
    for other, twin in ((B, b), (B.to_dense(), b), (b, b), (2, 2)):
        for result, expected in ((op(A, other), op(a, twin)), (op(other, A), op(twin, a))):
            assert isinstance(result, tw.sparse.SparseArray) == (other is B or op is operator.mul)
            assert_array_equal(result.to_numpy(), expected, strict=True)


def test_maps_keep_the_pattern_where_zero_stays_zero(tuned_device, format):
    a = values((6, 9))
    S = sparse(a, format, tuned_device)
    for f in (np.sin, abs, lambda x: x**2 / 3, lambda x: x > 0, lambda x: np.exp(x) - 1):
        assert (S.map(f).nnz, S.map(f).format) == (S.nnz, format)
        assert_allclose(S.map(f).to_numpy(), f(a))
    assert not S.map(np.cos).sparse
    assert_allclose(S.map(np.cos).to_numpy(), np.cos(a))
    assert_array_equal(S.map(lambda x, y: x * y, S).to_numpy(), a * a)


@pytest.mark.parametrize("op", ["sum", "prod", "min", "max"])
@pytest.mark.parametrize("dtype", ["float64", "int8"])
def test_reductions_count_the_zeros(tuned_device, op, dtype):
    a = values((6, 9), dtype)
    a[1], a[2], a[:, 3] = 0, 1 + abs(a[2]), -2
    a[1, 3] = 0 if op == "prod" else -2
    S = sparse(a, "csr", tuned_device)
    for f in (lambda x: x, lambda x: x - 2):
        assert S.map_reduce(f, op) == pytest.approx(getattr(f(a), op)())
        for axis in (0, -1):
            expected = getattr(f(a), op)(axis)
            assert_array_equal(S.map_reduce(f, op, axis).to_numpy(), expected, strict=True)
    assert_array_equal(getattr(S, op)(axis=0).to_numpy(), getattr(a, op)(axis=0), strict=True)


def test_numpy_reductions_and_nan():
    a = values((6, 9))
    S = sparse(a, "coo")
    for name in ("mean", "var", "any", "all", "argmax"):
        assert_allclose(getattr(S, name)(axis=1).to_numpy(), getattr(a, name)(axis=1))
    a[2, 2] = np.nan
    S = sparse(a, "csr")
    assert np.isnan([S["i,j"].max(), S["i,j"].abs_min(), S["i,j"].prod(), S.norm()]).all()
    assert_array_equal(S.min(axis=1).to_numpy(), a.min(axis=1))


@pytest.mark.parametrize("dtype", ["float64", "complex64", "int8"])
@pytest.mark.parametrize("fill", [0.3, 1])
def test_norms(dtype, fill):
    a = values((6, 9), dtype, fill)
    for x, orders in ((a, ("fro",)), (a[0], (0, 2, 3, 0.5, -2))):
        for order in (None, 1, -1, np.inf, -np.inf, *orders):
            with np.errstate(divide="ignore"):
                expected = np.linalg.norm(x, order)
            assert tw.sparse.asarray(x).norm(order) == pytest.approx(expected, rel=1e-6)
    assert tw.sparse.asarray([3e200, 0, 4e200]).norm(3) == pytest.approx(91 ** (1 / 3) * 1e200)


def test_symmetry_and_triangles(tuned_device, format):
    a = values((6, 6), "complex128", 0.6)

    def of(x):
        return sparse(x, format, tuned_device)

    assert of(a + a.T).is_symmetric() and not of(a + a.T).is_hermitian()
    assert of(a + a.conj().T).is_hermitian() and not of(a[:4]).is_symmetric()
    near = of(a + a.T + 1e-9 * np.eye(6, k=5))
    assert near.is_symmetric(1e-8) and not near.is_symmetric()
    assert not of(np.full((6, 6), np.nan)).is_symmetric(1)
    upper = of(np.triu(a + 9, -1))
    assert upper.is_upper_triangular(-1) and upper.T.is_lower_triangular(1)
    assert not (upper.is_upper_triangular() or upper.is_lower_triangular() or upper.is_diagonal())
    assert of(np.eye(6)).is_diagonal() and (upper - upper).is_diagonal()


@pytest.mark.parametrize("other", FORMATS)
def test_products(tuned_device, format, other):
    a, b, x = values((6, 12)), values((12, 9), "float32", seed=1), values((12,), fill=1)
    A, B = sparse(a, format, tuned_device), sparse(b, other, tuned_device)
    assert (A @ B).format == format
    assert_array_equal((A @ B).to_scipy().toarray(), a @ b)
    for product in (A @ b, a @ B, A @ B.to_tiled(4), A.to_dense() @ B):
        assert_array_equal(product.to_numpy(), a @ b, strict=True)
    assert_array_equal((A @ x).to_numpy(), a @ x)
    assert_array_equal((tw.sparse.asarray(x, device=tuned_device) @ B).to_scipy().toarray(), x @ b)


def test_files_and_pickles_keep_the_format(tmp_path, format):
    S = sparse(values((6, 9)), format)
    tw.save(tmp_path / "s.h5", S)
    for back in (tw.load(tmp_path / "s.h5"), pickle.loads(pickle.dumps(S))):
        assert (back.format, back.blocksize, back.nnz) == (S.format, S.blocksize, S.nnz)
        assert_array_equal(back.to_numpy(), S.to_numpy())


def broken(indices, indptr):
    matrix = sp.csr_array(np.eye(2))
    matrix.indices, matrix.indptr = np.array(indices, np.int32), np.array(indptr, np.int32)
    return matrix


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda S: S.asformat("dia"), "formats are"),
        (lambda S: S.asformat("bsr"), "blocksize"),
        (lambda S: S.asformat("bsr", (4, 3)), "cannot hold"),
        (lambda S: S.asformat("bsr", (0, 3)), "cannot hold"),
        (lambda S: S.asformat("csr", (2, 3)), "blocksize"),
        (lambda S: tw.sparse.asarray([1.0], "csc"), "cannot hold"),
        (lambda S: tw.sparse.asarray(1.0), "one axis"),
        (lambda S: tw.sparse.asarray(broken([0, 5], [0, 1, 2])), "not well formed"),
        (lambda S: tw.sparse.asarray(broken([0, 1], [0, 3, 2])), "not well formed"),
        (lambda S: S.with_data([1.0]), "must have shape"),
        (lambda S: S.norm(2), "norms"),
        (lambda S: S.map(lambda x: 1), "ufuncs"),
        (lambda S: S.map_reduce(abs, "mean"), "op is one of"),
        (lambda S: S.map_reduce(abs, axis=2), "out of range"),
        (lambda S: S.is_symmetric(-1), "tolerance"),
        (lambda S: S[0].is_diagonal(), "matrix"),
        (lambda S: S.kernel_view(), "cpu"),
        (lambda S: S.data.fill(1), "read-only"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(tw.InvalidError, match=message):
        call(sparse(values((6, 9)), "csr"))


def test_a_back_end_may_lack_the_sparse_kernels():
    class Bare(HostMemory):
        device, on_host = "bare", False

    with pytest.raises(tw.compute.UnsupportedError, match="to_tiled"):
        sparse_kernels(Bare())
