"""Places where a careless reading of NumPy's rules would give a wrong value without a word."""

import pickle
from itertools import combinations, permutations

import numpy as np
import pytest

import tilewise as tw


@pytest.fixture(autouse=True)
def on_the_reference():
    with tw.options(device="reference"):
        yield


@pytest.mark.parametrize(
    "call",
    [
        lambda: tw.asarray(300, "i1"),
        lambda: tw.from_tiles({0: [300]}, 1, 1, "i1"),
        lambda: tw.nested({0: [300]}, dtype="i1"),
        lambda: tw.zeros(2, "i1").__setitem__(..., [300, 1]),
        lambda: tw.zeros(2, "u1").__setitem__([0, 1], (-1, 1)),
        lambda: np.sin(tw.arange(3), dtype=int),
        lambda: np.divide(tw.arange(3), 2, dtype=int),
        lambda: np.less(tw.arange(3), 2, dtype=float),
        lambda: tw.clip(tw.ones(2), 0, 1, min=2),
        lambda: tw.random.uniform(-1e308, 1e308),
        lambda: tw.zeros(2, sparse="no"),
        lambda: int(tw.asarray(np.nan)),
    ],
)
def test_what_would_be_lost_is_refused(call):
    with pytest.raises(tw.InvalidError):
        call()


def test_pythons_integers_take_the_targets_type():
    target = tw.zeros((2, 2), "u1")
    target[0], target[[1], [0]] = [1, 255], [[7]]
    assert target.tolist() == [[1, 255], [7, 0]]


@pytest.mark.parametrize("function", [np.sum, np.mean, np.cumsum])
def test_sums_run_in_a_wider_out_and_warn_of_a_narrower_dtype(function):
    x = np.float32([2**24, 1])
    expected = function(x, out=np.zeros(function(x).shape))
    assert function(tw.asarray(x), out=tw.zeros(expected.shape)).tolist() == expected.tolist()
    with pytest.warns(np.exceptions.ComplexWarning) as caught:
        function(tw.asarray([1j]), dtype=float)
    assert caught[0].filename == __file__


def test_updates_through_attributes():
    A = tw.zeros((2, 2), tiles=1)
    A.blocks[0, 1] += 1
    A.blocks[1] = [2, 3]
    A.real *= 2
    assert A.tolist() == [[0, 2], [4, 6]]


def test_bounds_may_be_our_arrays():
    A = tw.arange(5.0)
    assert np.linspace(A.min(), A.max(), 3).tolist() == [0, 2, 4]
    assert tw.full_like(A, A.max()).tolist() == [4] * 5


def test_views_of_views_form_no_chain():
    rest = whole = tw.arange(200.0).reshape(100, 2).copy()
    for _ in range(98):
        rest = rest[1:, None][:, 0]
    for _ in range(100):
        rest = rest.T
    rest[...] = -1
    assert whole[97:].tolist() == [[194, 195], [-1, -1], [-1, -1]]
    with pytest.raises(tw.TooLargeError, match="views of views"):
        for _ in range(100):
            rest = rest.T[::-1]


@pytest.mark.one_process("it expects an exception that only one rank gets as it is")
def test_a_function_cannot_write_to_its_positions():
    with pytest.raises(ValueError, match="read-only"):
        tw.from_function(lambda i, j: i.__iadd__(j), (2, 2))


def test_zeros_inherit_rule_and_symmetry_until_they_are_broken():
    axis = tw.Axis((1, 2), charges=(0, 1))
    like = tw.random((3, 3), tiles=axis, rule=tw.Rule((1, 1), 1), antisymmetric=(0, 1))
    total = np.zeros_like(like)
    total += like
    assert (total.rule, total.antisymmetric) == (like.rule, like.antisymmetric)
    total[0, 0] = 1
    assert (total.rule, total.antisymmetric, total[0, 0]) == (None, (), 1)
    assert tw.diag(tw.ones(3, tiles=[axis])).rule == tw.Rule((1, -1))


def test_a_long_diagonal_gets_small_tiles():
    assert tw.diagonal_array(tw.ones(10**4)).tiles[0][0] == 64
    assert tw.diag(tw.ones(5000, sparse=True), -1).nbytes < 2 * 64 * 8 * 5000


@pytest.mark.one_process("it hands an array to NumPy or pickle, which never gather one")
def test_an_export_generates_once():
    calls = []
    np.asarray(tw.generated(lambda span: calls.append(span) or np.ones(4), 4))
    assert len(calls) == 1


def test_parts_of_nested_arrays():
    T = tw.nested({0: [1 + 2j], 1: [3j, 4]}, dtype="c8")
    assert (T.real[1].tolist(), T.imag[1].tolist()) == ([0, 4], [3, 0])
    assert tw.foreach(lambda element: None, T).dtype == T.dtype


def test_functions_pickle_by_their_public_names():
    for function in (tw.sin, tw.zeros, tw.random.normal):
        assert b"arrays" not in pickle.dumps(function)
        assert pickle.loads(pickle.dumps(function)) is function


def test_the_mean_of_nothing_is_nan_in_any_storage():
    x = np.zeros((2, 0))
    for array in (tw.asarray(x), tw.asarray(x, sparse=True), tw.sparse.asarray(x)):
        assert np.isnan(array.mean(1).to_numpy()).tolist() == [True, True]


@pytest.mark.parametrize("name", ["max", "prod", "sum", "all"])
def test_a_reduction_over_any_axes_or_none_of_a_transposed_array(device, name):
    x = np.random.default_rng(0).integers(-2, 3, (5, 2, 3)).astype(float)
    array = tw.asarray(x, device=device)
    for order in permutations(range(3)):
        for axes in (some for count in range(4) for some in combinations(range(3), count)):
            found, expected = (getattr(each.transpose(order), name)(axes) for each in (array, x))
            np.testing.assert_array_equal(found.to_numpy(), expected, str((order, axes)))


@pytest.mark.parametrize(("dtype", "zero"), [(bool, 0), ("i1", 0.0)])
def test_adding_zero_to_a_trace_does_not_widen_its_sum(dtype, zero):
    x = np.full((2, 2, 2), 100).astype(dtype)
    expected = np.einsum("ijj->i", x) + zero
    for array in (tw.asarray(x), tw.asarray(x, tiles=1, symmetric=(0, 1))):
        for term in (array["i,j,j"] + zero, zero + array["i,j,j"]):
            np.testing.assert_array_equal(term.evaluate("i").to_numpy(), expected, strict=True)


@pytest.mark.parametrize("types", [("c8", "i1"), ("f8", "c8"), ("c8", "c16")])
def test_isin_compares_complex_numbers_with_any_others(device, types):
    x, among = np.arange(6).astype(types[0]), np.array([1, 4, 9]).astype(types[1])
    found = np.isin(tw.asarray(x, device=device), tw.asarray(among, device=device))
    np.testing.assert_array_equal(found.to_numpy(), np.isin(x, among))


def test_the_inverse_of_unique_gives_each_nan_a_place_of_its_own(device):
    x = np.array([2, np.nan, -0.0, 0.0, np.nan, 2, np.inf, np.nan])
    values, inverse = (r.to_numpy() for r in np.unique_inverse(tw.asarray(x, device=device)))
    np.testing.assert_array_equal(values[inverse], x)
    assert sorted(inverse[np.isnan(x)]) == [3, 4, 5]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize(
    "line",
    [
        "np.sort(x)",
        "np.argsort(x, kind='stable')",
        "np.lexsort((x, x))",
        "np.partition(x, 2)[2]",
        "np.median(x)",
        "np.nanmedian(x)",
        "np.unique(x)",
        "np.isin(x, x)",
    ],
)
def test_a_nan_with_its_sign_bit_set_is_sorted_last(device, dtype, line):
    x = np.array([3, -np.nan, -1, np.inf, np.nan, -np.nan, 2, -np.inf, 5], dtype)
    found = eval(line, {"np": np, "x": tw.asarray(x, device=device)})
    np.testing.assert_array_equal(found.to_numpy(), eval(line), strict=True)
