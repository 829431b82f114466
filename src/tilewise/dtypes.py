"""Element types: which exist, how they promote, and in which of them arithmetic runs."""

from collections.abc import Iterable
from enum import Enum
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from tilewise.errors import InvalidError

DType: TypeAlias = np.dtype[Any]


class WeakType(Enum):
    """Python's own numbers, which as in NumPy 2 adopt the width of the arrays beside them.

    The bare types would not do in a cache's key, since NumPy finds ``float`` equal to float64.
    """

    BOOL = bool
    INT = int
    FLOAT = float
    COMPLEX = complex


BOOL: DType = np.dtype(np.bool_)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)

HALVES = (FLOAT16, BFLOAT16)
TUNED = (FLOAT32, FLOAT64, COMPLEX64, COMPLEX128)
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
SUPPORTED = (BOOL, *INTEGERS, *HALVES, *TUNED)

_NATIVE = {dtype: dtype for dtype in SUPPORTED}
_BY_NAME = {dtype.name: dtype for dtype in SUPPORTED}


def as_dtype(spec: Any) -> DType:
    """Return the supported type, in native byte order, that ``spec`` names."""
    if isinstance(spec, np.dtype) and spec in _NATIVE:
        return _NATIVE[spec]
    try:
        name = np.dtype(spec).name
    except (TypeError, ValueError) as error:
        raise InvalidError(f"{spec!r} is not an element type") from error
    if name not in _BY_NAME:
        raise InvalidError(f"element type {name} is not supported; use {', '.join(_BY_NAME)}")
    return _BY_NAME[name]


def kind_of(dtype: DType) -> str:
    """NumPy's kind letter, with bfloat16 counted among the floats."""
    return "f" if dtype == BFLOAT16 else dtype.kind


def promote(types: Iterable[DType | WeakType]) -> DType:
    """NumPy 2's promotion; bfloat16 promotes as float16 does, and the two mixed give float32."""
    given = list(types)
    strong = [t for t in given if isinstance(t, np.dtype)]
    weak = [t.value() for t in given if not isinstance(t, np.dtype)]
    result = np.result_type(*(FLOAT16 if t == BFLOAT16 else t for t in strong), *weak)
    if result == FLOAT16 and BFLOAT16 in strong:
        return FLOAT32 if FLOAT16 in strong else BFLOAT16
    return as_dtype(result)


def arithmetic_type(dtype: DType) -> DType:
    """The type in which values stored as ``dtype`` are computed and summed."""
    return FLOAT32 if dtype in HALVES else dtype


def real_type(dtype: DType) -> DType:
    """The type of a value's magnitude."""
    return {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}.get(dtype, dtype)


def casts_same_kind(source: DType, target: DType) -> bool:
    """NumPy's ``same_kind`` rule, extended to bfloat16."""
    source, target = (FLOAT16 if t == BFLOAT16 else t for t in (source, target))
    return np.can_cast(source, target, "same_kind")
