"""Constructors that follow another array, and evenly spaced numbers."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewise.arrays.array import Array
from tilewise.arrays.asarray import asarray
from tilewise.arrays.creation import Shape, full
from tilewise.arrays.numpy_like.operands import as_array
from tilewise.errors import InvalidError, within_limits

__all__ = ["arange", "array", "full_like", "linspace", "ones_like", "zeros_like"]

array = asarray


def full_like(
    a: Any, fill_value: complex, dtype: DTypeLike | None = None, *, shape: Shape | None = None
) -> Array:
    """An array of ``fill_value`` with the tiles, type, device and sparsity of ``a``."""
    like = as_array(a)
    if shape is None and like._storage is not None and like._storage.kind == "nested":
        from tilewise.arrays.nested.statements import filled

        return filled(like.astype(like.dtype if dtype is None else dtype), fill_value)
    return full(
        like.shape if shape is None else shape,
        fill_value,
        like.dtype if dtype is None else dtype,
        tiles=like.axes if shape is None else None,
        sparse=like.sparse,
        device=like.device,
    )


def zeros_like(a: Any, dtype: DTypeLike | None = None, *, shape: Shape | None = None) -> Array:
    """Zeros with the tiles, type, device and sparsity of ``a``."""
    return full_like(a, 0, dtype, shape=shape)


def ones_like(a: Any, dtype: DTypeLike | None = None, *, shape: Shape | None = None) -> Array:
    """Ones with the tiles, type, device and sparsity of ``a``."""
    return full_like(a, 1, dtype, shape=shape)


def arange(*bounds: float, dtype: DTypeLike | None = None, **placement: Any) -> Array:
    """``numpy.arange([start,] stop[, step])``, with the keywords of :func:`asarray`."""
    return asarray(_spaced(np.arange, *bounds), dtype, copy=None, **placement)


def linspace(
    start: complex,
    stop: complex,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike | None = None,
    **placement: Any,
) -> Array:
    """``numpy.linspace``, with the keywords of :func:`asarray`."""
    values = _spaced(np.linspace, start, stop, num, endpoint, dtype=dtype)
    return asarray(values, copy=None, **placement)


@within_limits("making evenly spaced numbers")
def _spaced(function: Any, *arguments: Any, **options: Any) -> Any:
    try:
        return function(*arguments, **options)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise InvalidError(f"{function.__name__}{arguments} is not valid: {error}") from error
