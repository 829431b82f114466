"""Questions about shapes and element types."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewise.api.asarray import on_host
from tilewise.api.numpy_like.operands import Axes, as_array, chosen_axes, shape_of
from tilewise.arrays.array import Array
from tilewise.arrays.expression import Expression
from tilewise.dtypes import DType, WeakType, as_dtype, kind_of, promote, real_type, stand_in
from tilewise.errors import InvalidError
from tilewise.tensors.scatter import backend_for

__all__ = [
    "astype",
    "can_cast",
    "finfo",
    "iinfo",
    "iscomplexobj",
    "isdtype",
    "isrealobj",
    "ndim",
    "result_type",
    "shape",
    "size",
]


@dataclass(frozen=True)
class FloatInfo:
    """The limits of a floating type, as Python's numbers."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


def _type_of(x: Any) -> DType:
    if isinstance(x, Array | Expression):
        return as_array(x).dtype
    return as_dtype(x.dtype if isinstance(x, np.ndarray | np.generic) else x)


def shape(a: Any) -> tuple[int, ...]:
    """The extent of each axis."""
    return shape_of(a)


def ndim(a: Any) -> int:
    """The number of axes."""
    return len(shape(a))


def size(a: Any, axis: Axes = None) -> int:
    """The number of elements, in all or along some axes."""
    extents = shape(a)
    return prod(extents[n] for n in chosen_axes(axis, len(extents)))


def astype(x: Any, dtype: DTypeLike, *, copy: bool = True, device: str | None = None) -> Array:
    """A copy of another type, perhaps on another device; with ``copy=False`` only if it must be."""
    array = as_array(x)
    if device is None or backend_for(device).device == array.device:
        return array.astype(dtype, copy=copy)
    return array.astype(dtype, copy=False).to_device(device)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The type that arithmetic on arrays, types and Python's numbers gives."""
    if not arrays_and_dtypes:
        raise InvalidError("result_type takes at least one array, type or number")
    return promote(
        WeakType(type(x)) if type(x) in (bool, int, float, complex) else _type_of(x)
        for x in arrays_and_dtypes
    )


def can_cast(from_: Any, to: DTypeLike, casting: str = "safe") -> bool:
    """Whether one of NumPy's casting rules lets a type, or an array's, become another."""
    try:
        return bool(np.can_cast(_type_of(from_), as_dtype(to), casting))  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        raise InvalidError(f"can_cast: {error}") from None


def isdtype(dtype: DTypeLike, kind: Any) -> bool:
    """Whether a type is ``kind``: a type, a name such as "real floating", or one of a tuple."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return _any_type(dtype) == _any_type(kind)
    try:
        return np.isdtype(stand_in(_any_type(dtype)), kind)
    except (TypeError, ValueError) as error:
        raise InvalidError(f"isdtype: {error}") from None


def _any_type(x: Any) -> DType:
    """Other libraries ask about types that no array of ours has, such as dates."""
    return x if isinstance(x, np.dtype) else as_dtype(x)


def finfo(type: Any) -> FloatInfo:
    """The limits of a floating type, or of the parts of a complex one."""
    import ml_dtypes

    dtype = real_type(_type_of(type))
    if kind_of(dtype) != "f":
        raise InvalidError(f"{dtype} is not a floating type")
    info = ml_dtypes.finfo(dtype)
    eps, most, tiny = map(float, (info.eps, info.max, info.smallest_normal))
    return FloatInfo(info.bits, eps, most, -most, tiny, dtype)


def iinfo(type: Any) -> Any:
    """The limits of an integer type: ``bits``, ``min``, ``max`` and ``dtype``."""
    if (dtype := _type_of(type)).kind not in "iu":
        raise InvalidError(f"{dtype} is not an integer type")
    return np.iinfo(dtype)


def iscomplexobj(x: Any) -> bool:
    """Whether the element type is complex."""
    return (as_array(x) if isinstance(x, Array | Expression) else on_host(x)).dtype.kind == "c"


def isrealobj(x: Any) -> bool:
    """Whether the element type is not complex."""
    return not iscomplexobj(x)
