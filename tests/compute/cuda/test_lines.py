"""Running values, extremes, joins and lists, at sizes that take every way through their kernels."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewise as tw
from support.scale import SCALE

SHAPES = [(1,), (9,), (2048,), (8193,), (70_001, 3), (3, 70_001), (5, 300, 37), (2_200_003,)]
TYPES = ["f8", "f4", "f2", "i1", "u8", "?", "c16"]


def drawn(seed):
    rng = np.random.default_rng(seed)
    shape = SHAPES[seed] if seed < len(SHAPES) else np.exp(rng.uniform(0, 4.5, 3)).astype(int)
    return rng, rng.integers(-3, 4, shape).astype(TYPES[seed % len(TYPES)])


@pytest.mark.parametrize("seed", range(len(SHAPES) + 8 * SCALE))
def test_running_values(tuned_device, seed):
    _, values = drawn(seed)
    wide, signs = "f4" if values.dtype == "f2" else None, np.where(values == 1, -1, 1)
    array = tw.asarray(values, device=tuned_device)
    for axis in (None, *range(values.ndim)):
        assert_array_equal(
            array.cumsum(axis, wide).to_numpy(), values.cumsum(axis, wide), strict=True
        )
        found = tw.asarray(signs, device=tuned_device).T.cumprod(axis)
        assert_array_equal(found.to_numpy(), signs.T.cumprod(axis))


def test_running_values_keep_special_numbers(tuned_device):
    zeros = tw.asarray(np.full(9000, -0.0), device=tuned_device)
    assert np.signbit(zeros.cumsum().to_numpy()).all()
    assert tw.asarray([complex(np.inf, 1), 1], device=tuned_device).cumprod()[0].item().imag == 1


@pytest.mark.parametrize("seed", range(len(SHAPES) + 8 * SCALE))
def test_positions_of_extremes(tuned_device, seed):
    rng, values = drawn(seed)
    values, names = values.real.copy(), ["argmin", "argmax", "nanargmin", "nanargmax"]
    if values.dtype.kind == "f":
        special = rng.choice([np.nan, np.inf, -np.inf], min(values.size // 4, 9 ** (seed % 4)))
        values.flat[rng.integers(values.size, size=len(special))] = special
    array = tw.asarray(values, device=tuned_device)
    for axis in (None, *range(values.ndim)):
        for name in names:
            if "nan" in name and np.isnan(values).all(axis).any():
                with pytest.raises(ValueError, match="NaN"):
                    getattr(tw, name)(array, axis)
            else:
                found = getattr(tw, name)(array, axis).to_numpy()
                assert_array_equal(found, getattr(np, name)(values, axis), strict=True)


@pytest.mark.parametrize("dtype", TYPES)
def test_many_small_arrays_are_joined(tuned_device, dtype):
    rng = np.random.default_rng(0)
    parts = [rng.integers(9, size=(3, n, 2)).astype(dtype) for n in rng.integers(1, 7, 300)]
    arrays = [tw.asarray(part, device=tuned_device) for part in parts]
    assert_array_equal(tw.concatenate(arrays, 1).to_numpy(), np.concatenate(parts, 1))
    assert_array_equal(tw.stack([arrays[0]] * 5, 2).to_numpy(), np.stack([parts[0]] * 5, 2))


@pytest.mark.parametrize("seed", range(12 * SCALE))
def test_lists_of_positions(tuned_device, seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(99, size=rng.integers(3, 9, 5)).astype(TYPES[seed % len(TYPES)])
    array, axis, rank = tw.asarray(values, device=tuned_device), seed % 3, 1 + seed // 3 % 3
    extents = values.shape[axis : axis + rank]
    distinct = [rng.permutation(n)[:3] - n * rng.integers(2, size=3) for n in extents]
    for lists in (distinct, np.ix_(*distinct), [rng.integers(-n, n, (4, 7)) for n in extents]):
        before, resident = (
            (slice(None),) * axis,
            [tw.asarray(x, device=array.device) for x in lists],
        )
        for own in (lists, resident):
            assert_array_equal(array[(*before, *own)].to_numpy(), values[(*before, *lists)])
            new = rng.integers(99, size=values[(*before, *lists)].shape).astype(values.dtype)
            array[(*before, *own)] = tw.asarray(new, device=tuned_device)
            values[(*before, *lists)] = new
            outside = (*before, *own[:-1], abs(own[-1]) + extents[-1])
            with pytest.raises(IndexError):
                array[outside]
            with pytest.raises(IndexError):
                array[outside] = tw.asarray(new, device=tuned_device)
            assert_array_equal(array.to_numpy(), values)
