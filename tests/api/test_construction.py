import copy

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from support.expression_cases import random_array, random_tiles, tile_slices

x = np.arange(4000.0).reshape(100, 40)


def test_tiles_and_attributes(device):
    A = tw.asarray(x, tiles=(64, (10, 0, 30)), device=device)
    assert (A.shape, A.ndim, A.dtype, A.device, A.sparse) == (x.shape, 2, float, device, False)
    assert (A.tiles, A.stored_tiles, A.nbytes) == (((64, 36), (10, 0, 30)), 6, x.nbytes)
    assert_array_equal(A.tile((1, 2)), x[64:, 10:])
    assert A.tile((0, 1)).shape == (64, 0)
    assert tw.asarray(x, tiles=(tw.Axis([1, 99]), 40)).tiles == ((1, 99), (40,))


def test_conversions_keep_values_and_drop_zero_tiles(device):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        shape = tuple(rng.integers(0, 7, rng.integers(0, 4)).tolist())
        A, values = random_array(rng, shape, "float64", device)
        tiles = tuple(random_tiles(rng, extent) for extent in shape)
        nonzero = sum(values[where].any() for _, where in tile_slices(tiles))
        S = tw.asarray(A, tiles=tiles, sparse=True)
        assert (S.tiles, S.stored_tiles, S.device) == (tiles, nonzero, device)
        for B in (A, S, A.copy(), A.retile(tiles), A.astype("int32"), S.to_device("cpu")):
            assert_array_equal(B.to_numpy(), values)
        given = {index: values[where] for index, where in tile_slices(tiles)}
        built = tw.from_tiles(given, shape=shape, tiles=tiles, device=device)
        assert built.stored_tiles == nonzero
        for index, tile in given.items():
            assert_array_equal(built.tile(index), tile)


def test_truncate(device):
    values = np.kron([[1e-3, 0], [np.nan, 1e-170]], np.ones((2, 2)))
    A = tw.asarray(values, tiles=2, device=device)
    counts = [A.truncate(t).stored_tiles for t in (0, 1e-200, 1.9e-3, 2.1e-3, np.inf)]
    assert counts == [3, 3, 2, 1, 1]
    assert_array_equal(A.to_numpy(), values)


def test_filled_arrays(device):
    with tw.options(device=device):
        assert_array_equal(tw.zeros((2, 3)).to_numpy(), np.zeros((2, 3)), strict=True)
        assert_array_equal(tw.ones(3, "int16").to_numpy(), np.ones(3, "int16"), strict=True)
        assert_array_equal(tw.full((3,), 2j, sparse=True).to_numpy(), np.full(3, 2j), strict=True)
        assert float(tw.full((), 2.5)) == 2.5
        assert_array_equal(tw.eye(5, 7, 2, tiles=2).to_numpy(), np.eye(5, 7, 2))
        assert tw.eye(10**5, tiles=4, sparse=True).stored_tiles == 25_000
        assert tw.zeros((10**6,) * 4, tiles=100, sparse=True).nbytes == 0


def test_random_depends_on_seed_and_position_alone(device):
    expected = np.random.default_rng(3).random((9, 7))
    for keywords in ({}, {"tiles": 2}, {"tiles": (4, 3), "sparse": True}):
        assert_array_equal(
            tw.random((9, 7), seed=3, device=device, **keywords).to_numpy(), expected
        )
    assert_allclose(tw.random((9, 7), 3, "float32").to_numpy(), expected, atol=1e-7)
    assert tw.random(10**5, dtype="bfloat16").to_numpy().max() < 1
    assert tw.random(100, dtype=complex).to_numpy().imag.std() > 0.2


@pytest.mark.parametrize("n", [10, 2500])
def test_from_function(n):
    def band(i, j):
        return np.where(abs(i - j) < 3, i + 2.0 * j + 1, 0)

    expected = np.fromfunction(band, (n, n))
    S = tw.from_function(band, (n, n), tiles=n // 10, sparse=True)
    assert S.stored_tiles == (44 if n == 10 else 28)
    assert_array_equal(S.to_numpy(), expected)
    assert_array_equal(tw.from_function(band, (n, n)).to_numpy(), expected)


def test_scipy_sparse_with_duplicates_and_stored_zeros(device):
    matrix = scipy.sparse.coo_array(
        ([1.0, 2, 0, 5, -5], ([0, 0, 9, 5, 5], [1, 1, 9, 0, 0])), (10, 10)
    )
    S = tw.asarray(matrix, tiles=4, device=device)
    assert S.sparse and S.stored_tiles == 1
    assert_array_equal(S.to_numpy(), matrix.toarray())
    assert_array_equal(tw.asarray(matrix.tocsr(), sparse=False).to_numpy(), matrix.toarray())


def test_other_spellings_of_the_input():
    class Producer:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    records = np.zeros(x.shape, [("pad", "u1"), ("value", "f8")])
    records["value"] = x
    for given in (x.tolist(), x.astype(">f8"), np.asfortranarray(x), records["value"], Producer()):
        assert_array_equal(tw.asarray(given).to_numpy(), x, strict=True)
        assert_array_equal(tw.einsum("ij->ji", given).to_numpy(), x.T)


def test_cupy_arrays_stay_on_the_card(cuda):
    import cupy

    given = cupy.asarray(x)
    copied, shared = tw.asarray(given), tw.asarray(given[::-1, 1::2], tiles=7, copy=False)
    shared["i,j"] *= 2
    assert copied.device == shared.device == "cuda"
    assert_array_equal(copied.to_numpy(), x)
    assert_array_equal(given.get(), x * np.tile([1, 2], 20))
    with pytest.raises(tw.InvalidError, match="to_numpy"):
        np.asarray(copied)


def test_constructors_copy_unless_told_to_share():
    base = x.copy()
    copied, shared = tw.asarray(base), tw.asarray(base[::-2, 3:], copy=False)
    twin = copy.deepcopy(shared)
    shared["i,j"] = 0
    assert not base[::-2, 3:].any() and base[::2].all(axis=1)[1:].all()
    assert_array_equal(copied.to_numpy(), x)
    assert_array_equal(twin.to_numpy(), x[::-2, 3:])
    copied.to_numpy()[:] = 0
    assert copied["i,j"].sum() == x.sum()


def test_overlap_is_found_by_address():
    base = np.arange(10.0)
    ahead, behind = tw.asarray(base[1:], copy=False), tw.asarray(base[:-1], copy=False)
    ahead["i"] += behind["i"]
    assert_array_equal(base, [0, *range(1, 18, 2)])


def test_memory_that_cannot_be_written_is_not():
    frozen = x.copy()
    frozen.flags.writeable = False
    repeating = np.lib.stride_tricks.as_strided(x.copy(), (5, 5), (8, 8))
    for given in (frozen, repeating):
        A = tw.asarray(given, copy=False)
        assert A["i,j"].sum() == given.sum()
        with pytest.raises(tw.InvalidError, match="read-only"):
            A["i,j"] = 0


def test_high_rank(device):
    shape = (2,) * 6 + (1,) * 24 + (3, 2)
    values = np.arange(384.0).reshape(shape)
    names = [f"x{n}" for n in range(32)]
    for sparse in (False, True):
        A, B = tw.asarray(values, tiles=1, sparse=sparse, device=device), tw.Array()
        B[",".join(names[::-1])] = A[",".join(names)]
        assert_array_equal(B.to_numpy(), values.T)
    # This grid has more tiles than 64 bits can number.
    tile = np.full((1,) * 32, 3.0)
    S = tw.from_tiles({(0,) * 32: tile, tuple(range(32)): tile}, (40,) * 32, 1, device=device)
    gram = tw.Array()
    gram["p,q"] = S[",".join([*names[1:], "p"])] * S[",".join([*names[1:], "q"])]
    assert_array_equal(gram.to_numpy(), np.diag(9.0 * np.isin(range(40), [0, 31])))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tw.asarray(x, tiles=0), "positive"),
        (lambda: tw.asarray(x, tiles=2.5), "integer"),
        (lambda: tw.asarray(x, tiles=(10,)), "1 entries"),
        (lambda: tw.asarray(x, tiles=(10, (5, 5))), "add up to 10"),
        (lambda: tw.asarray(x, tiles=(10, (50, -10))), "negative"),
        (lambda: tw.asarray([[1], [2, 3]]), "cannot read"),
        (lambda: tw.asarray(["a"]), "not supported"),
        (lambda: tw.asarray(np.ma.masked_equal([1, 2], 1)), "mask"),
        (lambda: tw.asarray([1.0], copy=False), "cannot share"),
        (lambda: tw.asarray(x, sparse=True, copy=False), "cannot share"),
        (lambda: tw.asarray(x, "float32", copy=False), "cannot share"),
        (lambda: tw.asarray(x, device="tpu"), "unknown device"),
        (lambda: tw.asarray(x).tile((0, 5)), "out of range"),
        (lambda: tw.zeros((2, -1)), "negative"),
        (lambda: tw.full(2, 300, "int8"), "300"),
        (lambda: tw.random(2, dtype=int), "floats"),
        (lambda: tw.from_tiles({(0, 0): x}, (8, 8), 4), r"has shape \(4, 4\), not"),
        (lambda: tw.from_tiles({(2, 0): x}, (8, 8), 4), "out of range"),
        (lambda: tw.Array().shape, "empty"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(tw.InvalidError, match=message):
        build()


def test_axes_give_a_constructor_its_shape():
    site, bond = tw.Axis([1, 1], charges=[1, -1]), tw.Axis([2, 3], charges=[1, -1])
    axes = (site, bond)
    for array in (
        tw.zeros(tiles=axes),
        tw.ones(tiles=axes),
        tw.full(fill_value=2, tiles=axes),
        tw.random(tiles=axes, rule=tw.Rule((1, -1))),
        tw.random.normal(tiles=axes),
        tw.from_function(lambda i, j: i + j, tiles=axes),
        tw.generated(lambda i, j: np.ones((2, 5))[i, j], tiles=axes),
    ):
        assert (array.shape, array.axes) == ((2, 5), axes)
    assert tw.ones(tiles=bond).shape == (5,)
    for tiles in (None, 2, [[1, 1], bond]):
        with pytest.raises(tw.InvalidError, match="needs a shape"):
            tw.zeros(tiles=tiles)
