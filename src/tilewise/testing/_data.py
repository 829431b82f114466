"""Seeded random choices and values."""

import os
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewise.dtypes import FLOAT16, TUNED, DType, bfloat16, supported

Rng: TypeAlias = np.random.Generator
Values: TypeAlias = NDArray[Any]
Shape: TypeAlias = Sequence[int]
Draw: TypeAlias = Callable[[Rng, DType, Shape], Values]
_Choice = TypeVar("_Choice")

BFLOAT16 = bfloat16()
HALVES = (FLOAT16, BFLOAT16)
FLOATS = (*TUNED, *HALVES)
SUPPORTED = supported()

SCALE = float(os.environ.get("TILEWISE_TEST_SCALE", "1"))


def seeds(count: int) -> range:
    """The seeds of a random test, as many as TILEWISE_TEST_SCALE asks for."""
    return range(max(1, round(count * SCALE)))


def generator(*key: object) -> Rng:
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def pick(rng: Rng, choices: Sequence[_Choice]) -> _Choice:
    return choices[int(rng.integers(len(choices)))]


def whole_numbers(rng: Rng, dtype: DType, shape: Shape) -> Values:
    """Values whose sums and products are exact in any order; integers are left to wrap round."""
    if dtype.kind == "b":
        return rng.random(shape) < pick(rng, (0.02, 0.2, 0.5))
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        integers: Values = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        return integers
    return _floats(dtype, lambda: rng.integers(-3, 4, shape, np.int8).astype(np.float32))


def fractions(rng: Rng, dtype: DType, shape: Shape) -> Values:
    """Values that use every bit, so that the precision and the order of a sum both show."""
    return _floats(dtype, lambda: rng.random(shape) * 2 - 1)


def random_scalar(rng: Rng, dtype: DType) -> Any:
    """A scalar that is not zero and keeps sums of whole numbers exact."""
    choices: dict[str, tuple[complex, ...]] = {
        "b": (True,),
        "u": (1, 3, 255),
        "i": (1, -1, 3),
        "f": (1, 1, -1, 0.5, -2),
        "c": (1, -1, 1j, 0.5 - 2j, 1 + 1j),
    }
    return dtype.type(pick(rng, choices[dtype.kind]))


def widened(values: Values) -> Values:
    """Floats in double precision; integers and booleans as they are."""
    if values.dtype.kind in "biu":
        return values
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _floats(dtype: DType, draw: Callable[[], Values]) -> Values:
    return np.asarray(draw() + 1j * draw() if dtype.kind == "c" else draw()).astype(dtype)
