"""Keys that NumPy takes whole, and joins of many small arrays, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewise as tw

pytestmark = [
    pytest.mark.usefixtures("plain_options"),
    pytest.mark.one_process("distributed arrays take the general route"),
]
TYPES = ["float64", "complex64", "float16", "int8", "bool"]
ALL = slice(None)


def ours(x, **options):
    return tw.asarray(x, device="cpu", **options)


def keys(rng, shape):
    p, q = (rng.integers(-n, n, 70) for n in shape[:2])
    masks = [rng.random(part) < 0.5 for part in (shape, shape[0], shape[1], shape[:2])]
    yield from (p, p.astype("int16"), p.reshape(7, 10), (p, ALL), (ALL, q), (p, q), np.ix_(p, q))
    yield from (masks[0], masks[1], (ALL, masks[2]), masks[3], (p, ALL, p % 2), (ALL, q, q % 2))
    yield from (p.tolist(), (p, 1), (..., q % 2), (1, 2, -1), (slice(1, None), q), p[:0])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[::-1, 1:], lambda x: x.swapaxes(0, 1)])
def test_reading_and_writing(dtype, view):
    rng = np.random.default_rng(0)
    a = rng.integers(0, 3, (9, 8, 2)).astype(dtype)
    A = ours(a, tiles=3)
    for key in keys(rng, view(a).shape):
        found = view(A)[key]
        assert_array_equal(found.to_numpy(), view(a)[key], strict=True)
        assert not np.shares_memory(np.asarray(found), np.asarray(A))
        values = rng.integers(0, 3, found.shape).astype(dtype)
        for value, given in (True, True), (values, ours(values)), (values, values):
            view(a)[key], view(A)[key] = value, given
            assert_array_equal(A.to_numpy(), a)


@pytest.mark.parametrize(
    "key",
    [
        np.array([0, 70]),
        np.array([2**64 - 1], "uint64"),
        np.ones(69, bool),
        (np.arange(2), np.arange(3)),
        (np.arange(2), ALL, ALL),
        (ALL, ALL, np.arange(2)),
        (np.arange(0), np.array([70])),
        np.ix_(np.arange(71), np.arange(70)),
        np.ix_(np.arange(70), np.arange(71)),
        (0, 70),
        (0, 2**70),
    ],
)
def test_a_wrong_key_is_refused_and_writes_nothing(key):
    A = ours(np.zeros((70, 70)))
    with pytest.raises(tw.InvalidError):
        A[key]
    with pytest.raises(tw.InvalidError):
        A[key] = 1.0
    assert not A.any()


def test_a_wrong_value_is_refused_and_writes_nothing():
    A, p = ours(np.zeros((4, 3), "int8")), np.arange(2)
    for value in 0.5, 300, np.ones((3, 3), "int8"), ours(np.ones((2, 3))):
        with pytest.raises(tw.InvalidError):
            A[p] = value
    with pytest.raises(tw.InvalidError, match="read-only"):
        tw.broadcast_to(A, (2, 4, 3))[p] = 1
    assert not A.any()


JOINS = [
    *(np.concatenate, np.hstack, np.vstack, np.dstack, np.column_stack, np.stack),
    *(
        lambda x: np.concatenate(x, None),
        lambda x: np.concatenate(x, -1),
        lambda x: np.stack(x, -1),
    ),
]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("join", JOINS)
def test_joining_many(dtype, join):
    rng = np.random.default_rng(0)
    for shape in (), (11,), (3, 1), (2, 3, 25), (300, 2), (0, 2):
        for ragged in range(-1, len(shape)):
            shapes = [
                [rng.integers(4) if n == ragged else x for n, x in enumerate(shape)]
                for _ in range(20)
            ]
            parts = [rng.integers(0, 99, own).astype(dtype) for own in shapes]
            for given in map(ours, parts), (ours(x[None])[0, ...] for x in parts):
                try:
                    expected = join(parts)
                except ValueError:
                    with pytest.raises(tw.InvalidError):
                        join(list(given))
                else:
                    assert_array_equal(join(list(given)).to_numpy(), expected, strict=True)
