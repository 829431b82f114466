"""Constructors that follow another array, and evenly spaced numbers."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewise.api.asarray import asarray, on_host
from tilewise.api.creation import Shape, full, zeros
from tilewise.api.nested import filled
from tilewise.api.numpy_like.operands import as_array
from tilewise.arrays.array import Array, holding, nested_of
from tilewise.dtypes import as_dtype
from tilewise.errors import InvalidError, within_limits
from tilewise.storage.symmetric.storage import Symmetric
from tilewise.structure.axis import TileSpec, as_integer
from tilewise.structure.distribution import Distribution

__all__ = ["arange", "array", "full_like", "linspace", "ones_like", "zeros_like"]

array = asarray


def full_like(
    a: Any, fill_value: complex, dtype: DTypeLike | None = None, *, shape: Shape | None = None
) -> Array:
    """An array of ``fill_value`` with the tiles, type, device and sparsity of ``a``."""
    like = as_array(a)
    if shape is None and nested_of(like):
        number = full((), fill_value, like.dtype if dtype is None else dtype, device="cpu")
        return filled(like.astype(number.dtype), number.to_numpy()[()])
    return full(
        like.shape if shape is None else shape,
        fill_value,
        like.dtype if dtype is None else dtype,
        tiles=like.axes if shape is None else None,
        sparse=like.sparse,
        device=like.device,
    )


def zeros_like(a: Any, dtype: DTypeLike | None = None, *, shape: Shape | None = None) -> Array:
    """Zeros with the tiles, type, device and sparsity of ``a``.

    They inherit its rule and its symmetry, which give way to values that lack them.
    """
    like = as_array(a)
    if shape is not None or not (like.rule or like.symmetric or like.antisymmetric):
        return full_like(like, 0, dtype, shape=shape)
    wanted = like.dtype if dtype is None else as_dtype(dtype)
    nothing = zeros(
        like.shape, wanted, tiles=like.axes, sparse=True, device=like.device, rule=like.rule
    )
    groups = () if like._storage is None else like._storage.groups
    groups = tuple(group for group in groups if group.sign > 0 or wanted.kind not in "bu")
    return holding(Symmetric(nothing._contents(), groups, False)) if groups else nothing


def ones_like(a: Any, dtype: DTypeLike | None = None, *, shape: Shape | None = None) -> Array:
    """Ones with the tiles, type, device and sparsity of ``a``."""
    return full_like(a, 1, dtype, shape=shape)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    *,
    tiles: TileSpec = None,
    sparse: bool = False,
    device: str | None = None,
    distribution: Distribution = None,
) -> Array:
    """From ``start`` up to ``stop`` in steps, as in NumPy; with one number, from 0 up to that."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    values = _spaced(np.arange, *map(_from_arrays, bounds))
    return asarray(
        values,
        dtype,
        tiles=tiles,
        sparse=sparse,
        device=device,
        copy=None,
        distribution=distribution,
    )


def linspace(
    start: complex,
    stop: complex,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike | None = None,
    tiles: TileSpec = None,
    sparse: bool = False,
    device: str | None = None,
    distribution: Distribution = None,
) -> Array:
    """``num`` evenly spaced numbers from ``start`` to ``stop``, as in NumPy."""
    count, wanted = as_integer(num, "num"), None if dtype is None else as_dtype(dtype)
    values = _spaced(np.linspace, *map(_from_arrays, (start, stop)), count, endpoint, dtype=wanted)
    return asarray(
        values, tiles=tiles, sparse=sparse, device=device, copy=None, distribution=distribution
    )


def _from_arrays(bound: Any) -> Any:
    """NumPy would hand a call with one of our arrays back to us."""
    return bound if type(bound) in (int, float, complex) else on_host(bound)[()]


@within_limits("making evenly spaced numbers")
def _spaced(function: Any, *arguments: Any, **options: Any) -> Any:
    try:
        return function(*arguments, **options)
    except (TypeError, ValueError, IndexError, ArithmeticError) as error:
        raise InvalidError(f"{function.__name__}{arguments} is not valid: {error}") from error
