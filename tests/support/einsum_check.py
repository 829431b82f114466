"""Operands in every kind of storage, and ``tw.einsum`` held against ``numpy.einsum``."""

from itertools import product

import ml_dtypes
import numpy as np

import tilewise as tw
from tilewise.dtypes import FLOAT16, kind_of
from tilewise.testing._data import BFLOAT16, HALVES, pick
from tilewise.testing._layouts import spans

STORAGES = ("dense", "tiled", "sparse")


def random_values(rng, shape, dtype="float64"):
    """Integers are large enough for a sum in a type that is too narrow to wrap round."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.4)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(-100 if dtype.kind == "i" else 0, 120, shape, dtype))
    values = rng.standard_normal(shape)
    return np.asarray(
        values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values, dtype
    )


def random_tiles(rng, shape):
    """Uneven tile sizes for each axis, with some empty tiles among them."""
    most = 4 if len(shape) < 8 else 2
    cuts = (np.sort(rng.integers(0, extent + 1, rng.integers(most))) for extent in shape)
    return tuple(tuple(np.diff([0, *c, e]).tolist()) for c, e in zip(cuts, shape, strict=True))


def store(rng, device, values, storage, fill=0.6):
    """A tilewise array, and the values that it holds: a sparse one loses some tiles."""
    storage = pick(rng, STORAGES) if storage == "mixed" else storage
    if storage == "dense":
        return tw.asarray(values, device=device), values
    tiles, values = random_tiles(rng, values.shape), values.copy()
    if storage == "sparse":
        for cut in product(*([span for span in spans(axis) if span[1]] for axis in tiles)):
            if rng.random() >= fill:
                values[tuple(slice(start, start + extent) for start, extent in cut)] = 0
    return tw.asarray(values, tiles=tiles, sparse=storage == "sparse", device=device), values


def random_operands(rng, device, shapes, dtypes=None, storage="dense"):
    """Lists of tilewise arrays and of their values; ``mixed`` storage differs between them."""
    stored = [
        store(
            rng,
            device,
            random_values(rng, tuple(shape), dtype),
            storage,
            pick(rng, (0.3, 0.7, 0.7, 1)),
        )
        for shape, dtype in zip(shapes, dtypes or ["float64"] * len(shapes), strict=True)
    ]
    return [array for array, _ in stored], [values for _, values in stored]


def result_type(types):
    """NumPy's promotion, with bfloat16 as a second float16."""
    result = np.result_type(*(FLOAT16 if dtype == BFLOAT16 else dtype for dtype in types))
    if result == FLOAT16 and BFLOAT16 in types:
        return np.dtype(np.float32) if FLOAT16 in types else BFLOAT16
    return result


def assert_matches(result, subscripts, values, dtype=None):
    """Integers must be exact, and floats within the rounding of the sum of magnitudes."""
    values = [np.asarray(x) for x in values]
    dtype = np.dtype(dtype) if dtype else result_type([x.dtype for x in values])
    assert isinstance(result, tw.Array)
    found = result.to_numpy()
    assert result.dtype == found.dtype == dtype
    if kind_of(dtype) not in "fc":
        expected = np.einsum(subscripts, *(x.astype(dtype) for x in values))
        np.testing.assert_array_equal(found, expected, strict=True)
        return
    wide = np.complex128 if dtype.kind == "c" else np.float64
    values = [x.astype(wide) for x in values]
    expected, magnitude = (np.einsum(subscripts, *xs) for xs in (values, map(abs, values)))
    assert result.shape == found.shape == expected.shape
    # A 16-bit result is rounded once, from sums in float32.
    info = ml_dtypes.finfo(dtype)
    slack = 32 * float(np.finfo(np.float32).eps if dtype in HALVES else info.eps) * magnitude
    slack += float(info.eps) * abs(expected) + float(info.smallest_subnormal)
    error = abs(found.astype(wide) - expected)
    assert (error <= slack).all(), f"{subscripts}: found\n{found}\nexpected\n{expected}"


def check_einsum(rng, device, subscripts, shapes, dtypes=None, storage="dense"):
    arrays, values = random_operands(rng, device, shapes, dtypes, storage)
    result = tw.einsum(subscripts, *arrays)
    assert result.device == device
    assert_matches(result, subscripts, values)
    for array, before in zip(arrays, values, strict=True):
        np.testing.assert_array_equal(array.to_numpy(), before, "an operand was changed")
