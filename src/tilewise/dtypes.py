"""Element types: which exist, how they promote, and in which of them arithmetic runs."""

from collections.abc import Iterable
from enum import Enum
from typing import Any, TypeAlias

import numpy as np

from tilewise.errors import InvalidError, brief

DType: TypeAlias = np.dtype[Any]


class WeakType(Enum):
    """Python's own numbers, which as in NumPy 2 adopt the width of the arrays beside them.

    The bare types would not do in a cache's key, since NumPy finds ``float`` equal to float64.
    """

    BOOL = bool
    INT = int
    FLOAT = float
    COMPLEX = complex

    __hash__ = object.__hash__  # an enumeration's own runs in Python


BOOL: DType = np.dtype(np.bool_)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)

TUNED = (FLOAT32, FLOAT64, COMPLEX64, COMPLEX128)
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))

_NUMPY_TYPES = {dtype: dtype for dtype in (BOOL, *INTEGERS, FLOAT16, *TUNED)}


def bfloat16() -> DType:
    """Loaded only when asked for, since ``ml_dtypes`` takes several times NumPy's import."""
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_half(dtype: DType) -> bool:
    return dtype == FLOAT16 or is_bfloat16(dtype)


def supported() -> tuple[DType, ...]:
    return (*_NUMPY_TYPES, bfloat16())


def as_dtype(spec: Any) -> DType:
    """Return the supported type, in native byte order, that ``spec`` names."""
    if isinstance(spec, str) and spec == "bfloat16":
        return bfloat16()
    try:
        dtype = np.dtype(spec)
    except (TypeError, ValueError, SyntaxError, OverflowError) as error:
        raise InvalidError(f"{brief(spec)} is not an element type") from error
    known = _NUMPY_TYPES.get(dtype if dtype.isnative else dtype.newbyteorder())
    if known is not None:
        return known
    if is_bfloat16(dtype):
        return bfloat16()
    names = ", ".join(map(str, _NUMPY_TYPES))
    raise InvalidError(f"element type {dtype} is not supported; use {names} or bfloat16")


def python_numbers(numbers: Iterable[Any]) -> list[Any]:
    """NumPy's scalars as Python's, and anything else as it is."""
    return [x.item() if isinstance(x, np.generic) else x for x in numbers]


def kind_of(dtype: DType) -> str:
    """NumPy's kind letter, with bfloat16 counted among the floats."""
    return stand_in(dtype).kind


def promote(types: Iterable[DType | WeakType]) -> DType:
    """NumPy 2's promotion; bfloat16 promotes as float16 does, and the two mixed give float32."""
    given = list(types)
    strong = [t for t in given if isinstance(t, np.dtype)]
    weak = [t.value() for t in given if isinstance(t, WeakType)]
    result = np.result_type(*map(stand_in, strong), *weak)
    if result == FLOAT16 and any(map(is_bfloat16, strong)):
        return FLOAT32 if FLOAT16 in strong else bfloat16()
    return as_dtype(result)


def arithmetic_type(dtype: DType) -> DType:
    """The type in which values stored as ``dtype`` are computed and summed."""
    return FLOAT32 if is_half(dtype) else dtype


def sum_type(dtype: DType) -> DType:
    """As in ``numpy.sum``, booleans and integers are added in 64 bits."""
    return np.dtype({"b": np.int64, "i": np.int64, "u": np.uint64}.get(dtype.kind, dtype))


def real_type(dtype: DType) -> DType:
    """The type of a value's magnitude."""
    return {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}.get(dtype, dtype)


def casts_same_kind(source: DType, target: DType) -> bool:
    """NumPy's ``same_kind`` rule, extended to bfloat16."""
    return np.can_cast(stand_in(source), stand_in(target), "same_kind")


def stand_in(dtype: DType) -> DType:
    """The type of NumPy's own whose rules this one follows."""
    return FLOAT16 if is_bfloat16(dtype) else dtype
