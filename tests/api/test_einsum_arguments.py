"""What ``tw.einsum`` takes as operands, as ``out`` and as ``dtype``, and what it gives back."""

import numpy as np
import pytest
import scipy.sparse

import tilewise as tw
from support.einsum_check import (
    STORAGES,
    assert_matches,
    check_einsum,
    random_operands,
    random_values,
    store,
)
from tilewise.testing._data import BFLOAT16, HALVES, SUPPORTED, generator

PRODUCT = "ik,kj->ij"
SHAPES = [(5, 7), (7, 6)]


@pytest.mark.parametrize("dtype", SUPPORTED, ids=str)
def test_every_type_is_kept(device, dtype):
    rng = generator("types", dtype)
    check_einsum(rng, device, PRODUCT, SHAPES, [dtype] * 2)
    check_einsum(rng, device, "ij->j", SHAPES[:1], [dtype])


@pytest.mark.parametrize(
    "dtypes",
    [
        ("bool", "float64"),
        ("bool", "int64"),
        ("int8", "int64"),
        ("int8", "uint8"),
        ("uint64", "int64"),
        ("int32", "float32"),
        ("float32", "float64"),
        ("float64", "complex64"),
        ("float16", BFLOAT16),
        (BFLOAT16, "float32"),
    ],
    ids=str,
)
def test_operands_are_promoted_before_anything_is_summed(device, dtypes):
    rng = generator("promotion", dtypes)
    check_einsum(rng, device, PRODUCT, SHAPES, dtypes)
    check_einsum(rng, device, "xk,kj->j", [(40, 3), (3, 4)], dtypes)


@pytest.mark.parametrize("narrow", ["bool", "int8", "float32"])
def test_intermediates_have_the_type_of_the_result(device, narrow):
    """The two narrow factors are by far the cheapest to multiply first."""
    shapes = [(2, 60), (60, 2), (2, 30)]
    check_einsum(generator(narrow), device, "ik,kl,lj->ij", shapes, [narrow, narrow, "float64"])


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_halves_are_summed_in_float32(device, dtype):
    ones = tw.asarray(np.ones(4096, dtype), device=device)
    assert float(tw.einsum("i->", ones)) == float(tw.einsum("i,i", ones, ones)) == 4096
    check_einsum(generator(dtype), device, "ik,kl,lj->ij", [(3, 50), (50, 9), (9, 4)], [dtype] * 3)


@pytest.mark.parametrize(
    ("given", "asked"),
    [
        ("bool", "int64"),
        ("int8", "int64"),
        ("int64", "float64"),
        ("float32", "float64"),
        ("float64", "float32"),
        ("float64", "complex128"),
        ("float16", "float32"),
        (BFLOAT16, np.float32),
    ],
    ids=str,
)
def test_dtype_sets_the_result_and_the_least_width_of_sums(device, given, asked):
    shapes = [(9, 4, 16), (9, 5, 16)]
    arrays, values = random_operands(generator(given, asked), device, shapes, [given] * 2)
    assert_matches(tw.einsum("bmk,bnk->mn", *arrays, dtype=asked), "bmk,bnk->mn", values, asked)
    assert_matches(tw.einsum("bmk->m", arrays[0], dtype=asked), "bmk->m", values[:1], asked)


@pytest.mark.parametrize(("given", "asked"), [("complex128", "float64"), ("float64", "int64")])
def test_a_cast_that_changes_the_kind_is_refused(device, given, asked):
    arrays, _ = random_operands(generator(given), device, SHAPES, [given] * 2)
    with pytest.raises(tw.InvalidError):
        tw.einsum(PRODUCT, *arrays, dtype=asked)
    out = tw.asarray(np.full((5, 6), 7, asked), device=device)
    with pytest.raises(tw.InvalidError):
        tw.einsum(PRODUCT, *arrays, out=out)
    assert (out.to_numpy() == 7).all()


@pytest.mark.parametrize("dtype", ["nonsense", object, "U3", 5], ids=str)
def test_unknown_dtype(dtype):
    with pytest.raises(tw.InvalidError):
        tw.einsum("i->", np.ones(3), dtype=dtype)


@pytest.mark.parametrize("target", STORAGES)
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("subscripts", [PRODUCT, "ik,kj->ji", "ik,kj->k", "ik,kj->"])
def test_out_is_overwritten_and_returned(device, subscripts, storage, target):
    rng = generator("out", subscripts, storage, target)
    arrays, values = random_operands(rng, device, SHAPES, storage=storage)
    out, _ = store(rng, device, np.full(np.einsum(subscripts, *values).shape, np.nan), target)
    tiles = out.tiles
    assert tw.einsum(subscripts, *arrays, out=out) is out
    assert out.tiles == tiles
    assert_matches(out, subscripts, values)


@pytest.mark.parametrize(
    ("given", "held"),
    [
        ("int8", "int64"),
        ("float32", "float64"),
        ("float64", "float32"),
        ("float64", "complex128"),
        (BFLOAT16, "float32"),
    ],
    ids=str,
)
def test_out_keeps_its_type_and_widens_the_sums(device, given, held):
    arrays, values = random_operands(generator(given, held), device, SHAPES, [given] * 2)
    out = tw.asarray(np.ones((5, 6), held), device=device)
    assert_matches(tw.einsum(PRODUCT, *arrays, out=out), PRODUCT, values, held)


def test_an_empty_sum_clears_out(device):
    arrays, values = random_operands(generator("empty"), device, [(2, 0), (0, 3)])
    out = tw.asarray(np.ones((2, 3)), device=device)
    assert_matches(tw.einsum(PRODUCT, *arrays, out=out), PRODUCT, values)


@pytest.mark.parametrize("shape", [(6, 5), (5,), (5, 6, 1), (1, 6), ()], ids=str)
def test_out_of_another_shape_is_refused_untouched(device, shape):
    arrays, _ = random_operands(generator("shape"), device, SHAPES)
    out = tw.asarray(np.full(shape, 7.0), device=device)
    with pytest.raises(tw.InvalidError):
        tw.einsum(PRODUCT, *arrays, out=out)
    np.testing.assert_array_equal(out.to_numpy(), np.full(shape, 7.0), strict=True)


@pytest.mark.parametrize("out", [[0.0, 0.0], "out", 0], ids=str)
def test_out_must_be_an_array(out):
    with pytest.raises(tw.InvalidError):
        tw.einsum("i->i", np.ones(2), out=out)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(
    "subscripts",
    ["ij->ji", "ij->ij", PRODUCT, "ij,ji->ij", "ii,ij->ji", "ij,kl->ij", "ik,kl,lj->ji"],
)
def test_out_may_be_every_operand(device, subscripts, storage):
    (a,), (x,) = random_operands(generator(subscripts, storage), device, [(37, 37)], None, storage)
    count = subscripts.count(",") + 1
    assert_matches(tw.einsum(subscripts, *[a] * count, out=a), subscripts, [x] * count)


def test_out_may_be_numpy_memory_that_overlaps_an_operand():
    memory = random_values(generator("overlap"), (40, 30))
    before = memory.copy()
    tw.einsum(PRODUCT, memory[:30], memory[10:].T, out=memory[5:35][::-1])
    np.testing.assert_allclose(memory[5:35][::-1], before[:30] @ before[10:].T, atol=1e-12)
    np.testing.assert_array_equal(memory[:5], before[:5])
    np.testing.assert_array_equal(memory[35:], before[35:])


def test_out_that_cannot_be_written_is_refused():
    frozen = np.zeros(3)
    frozen.flags.writeable = False
    for out in (frozen, np.lib.stride_tricks.as_strided(np.zeros(1), (3,), (0,))):
        with pytest.raises(tw.InvalidError):
            tw.einsum("i->i", np.ones(3), out=out)
        assert not out.any()


@pytest.mark.parametrize("subscripts", ["ij->ij", "ij->ji", "ii->i", "..."])
def test_the_result_is_never_a_view(device, subscripts):
    x = random_values(generator("view"), (4, 4))
    before, a = x.copy(), tw.asarray(x, device=device)
    with tw.options(device=device):
        results = tw.einsum(subscripts, a), tw.einsum(subscripts, x)
    a["i,j"] *= 2.0
    x[...] = 0
    for result in results:
        assert_matches(result, subscripts, [before])


def misaligned(x):
    memory = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    memory[...] = x
    return memory


def field_of_records(x):
    records = np.zeros(x.shape, [("value", x.dtype), ("tag", "u4")])
    records["value"] = x
    return records["value"]


VIEWS = {
    "as it is": lambda x: x,
    "column-major": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1],
    "every other": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "sliding windows": lambda x: np.lib.stride_tricks.sliding_window_view(x.ravel()[:11], 6),
    "other byte order": lambda x: x.astype(x.dtype.newbyteorder()),
    "misaligned": misaligned,
    "field of records": field_of_records,
    "nested lists": np.ndarray.tolist,
}


@pytest.mark.parametrize("view", VIEWS)
def test_host_operands_in_any_layout(device, view):
    rng = generator("views", view)
    operands = [VIEWS[view](random_values(rng, (6, 6))) for _ in "ab"]
    values = [np.array(x, float) for x in operands]
    for subscripts in (PRODUCT, "ij,ji->ij", "ii,jk->k"):
        with tw.options(device=device):
            result = tw.einsum(subscripts, *operands)
        assert result.device == device
        assert_matches(result, subscripts, values)


@pytest.mark.parametrize("scalar", [2, 2.5, 1 - 2j, True, np.float32(0.5), np.array(3.0)], ids=repr)
def test_scalars_as_operands(device, scalar):
    (a,), (x,) = random_operands(generator("scalars"), device, [(3, 4)])
    with tw.options(device=device):
        assert_matches(tw.einsum(",ij->ji", scalar, a), ",ij->ji", [scalar, x])
        assert_matches(tw.einsum("", scalar), "", [scalar])


def test_lists_of_integers_stay_exact(device):
    big = 2**53 + 1
    with tw.options(device=device):
        result = tw.einsum("i,i", [big, 2], (1, -1))
    np.testing.assert_array_equal(result.to_numpy(), np.array(big - 2), strict=True)


def test_scipy_matrices_as_operands(device):
    x = np.triu(random_values(generator("scipy"), (9, 9)), 4)
    with tw.options(device=device):
        assert_matches(tw.einsum(PRODUCT, scipy.sparse.csr_array(x), x), PRODUCT, [x, x])


def test_rank_zero_converts_to_python_numbers(device):
    a = tw.asarray([1.0, 2.0, 3.0], device=device)
    z = tw.asarray([1j, 2.0, 0.0], device=device)
    assert tw.einsum("i,i", a, a).shape == ()
    assert float(tw.einsum("i,i", a, a)) == 14
    assert complex(tw.einsum("i,i", z, z)) == 3  # nothing is conjugated


@pytest.mark.parametrize("subscripts", [PRODUCT, "ik,kj->ikj", "ik,kj->j", "ik,kj->"])
def test_nan_and_infinity_spread_as_in_numpy(device, subscripts):
    x, y = np.ones(SHAPES[0]), np.ones(SHAPES[1])
    x[0, 0], y[1, 2], y[0, 3] = np.inf, np.nan, 0
    result = tw.einsum(subscripts, tw.asarray(x, device=device), tw.asarray(y, device=device))
    np.testing.assert_array_equal(result.to_numpy(), np.einsum(subscripts, x, y))


def test_operands_on_two_devices_are_refused():
    a, b = (tw.asarray(np.ones(3), device=device) for device in ("cpu", "reference"))
    with pytest.raises(tw.InvalidError, match="to_device"):
        tw.einsum("i,i", a, b)
