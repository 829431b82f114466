"""Constructors that follow another array, and evenly spaced numbers."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewise.api.asarray import asarray, on_host
from tilewise.api.creation import Shape, eye, full, zeros
from tilewise.api.nested import filled
from tilewise.api.numpy_like.axes import broadcast_arrays, ravel, stack
from tilewise.api.numpy_like.matrices import tril
from tilewise.api.numpy_like.operands import as_array, as_arrays, one_of, with_unit_axes
from tilewise.api.numpy_like.sets import flatnonzero
from tilewise.arrays.array import Array, holding, nested_of
from tilewise.dtypes import as_dtype
from tilewise.errors import InvalidError, within_limits
from tilewise.storage.symmetric.storage import arranged, packed
from tilewise.structure.axis import TileSpec, as_integer, as_shape
from tilewise.structure.distribution import Distribution
from tilewise.structure.permutations import Group
from tilewise.tensors import foreign

__all__ = [
    "arange",
    "array",
    "copy",
    "empty",
    "empty_like",
    "from_dlpack",
    "full_like",
    "identity",
    "indices",
    "ix_",
    "linspace",
    "meshgrid",
    "ones_like",
    "tri",
    "zeros_like",
]

array = asarray


def full_like(
    a: Any,
    fill_value: complex,
    dtype: DTypeLike | None = None,
    *,
    shape: Shape | None = None,
    device: str | None = None,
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
        device=like.device if device is None else device,
    )


def zeros_like(
    a: Any, dtype: DTypeLike | None = None, *, shape: Shape | None = None, device: str | None = None
) -> Array:
    """Zeros with the tiles, type, device and sparsity of ``a``.

    They inherit its rule and its symmetry, which give way to values that lack them.
    """
    like = as_array(a)
    if shape is not None or not (like.rule or like.symmetries):
        return full_like(like, 0, dtype, shape=shape, device=device)
    wanted = like.dtype if dtype is None else as_dtype(dtype)
    nothing = zeros(
        like.shape,
        wanted,
        tiles=like.axes,
        sparse=True,
        device=like.device if device is None else device,
        rule=like.rule,
    )
    kept = (x for x in like.symmetries if x[1] > 0 or wanted.kind not in "bu")
    group = Group(like.ndim).joined(*kept)
    return holding(packed(arranged(nothing._held()), group, like.rule)) if group else nothing


def ones_like(
    a: Any, dtype: DTypeLike | None = None, *, shape: Shape | None = None, device: str | None = None
) -> Array:
    """Ones with the tiles, type, device and sparsity of ``a``."""
    return full_like(a, 1, dtype, shape=shape, device=device)


# No array is left as its memory was, since the same program must give the same bits.
empty, empty_like = zeros, zeros_like


def copy(a: Any) -> Array:
    """The same values, tiles and symmetry in memory of their own."""
    return a.copy() if isinstance(a, Array) else asarray(a)


def from_dlpack(x: Any, *, device: str | None = None, copy: bool | None = None) -> Array:
    """Another library's array, in the same memory unless ``copy`` or ``device`` asks otherwise."""
    if not hasattr(x, "__dlpack__"):
        raise InvalidError(f"a {type(x).__name__} has no __dlpack__; use asarray")
    stays = device is None and not isinstance(x, Array) and not foreign.is_on_gpu(x)
    return asarray(x, device="cpu" if stays else device, copy=copy)


def identity(n: int, dtype: DTypeLike | None = None, *, device: str | None = None) -> Array:
    """The square matrix with ones on its diagonal."""
    return eye(n, dtype=dtype, device=device)


def tri(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
) -> Array:
    """A matrix with ones on and below the ``k``-th diagonal, and zeros above."""
    return tril(full((N, N if M is None else M), 1, as_dtype(dtype), device=device), k)


def meshgrid(*xi: Any, indexing: str = "xy", sparse: bool = False) -> list[Array]:
    """As ``numpy.meshgrid``, but the results are always copies."""
    one_of(indexing, ("xy", "ij"), "indexing")
    places = list(range(len(xi)))
    places[:2] = places[1::-1] if indexing == "xy" else places[:2]
    lines = [
        with_unit_axes(x if x.ndim == 1 else ravel(x), [n for n in places if n != place]).copy()
        for x, place in zip(as_arrays(xi) if xi else [], places, strict=True)
    ]
    return lines if sparse else [x.copy() for x in broadcast_arrays(*lines)]


def ix_(*args: Any) -> tuple[Array, ...]:
    """Lists of positions or masks, each along an axis of its own, to index a grid with."""
    lines = as_arrays(args) if args else []
    if any(x.ndim != 1 for x in lines):
        raise InvalidError("ix_ takes arrays of one axis")
    lines = [flatnonzero(x) if x.dtype.kind == "b" or not x.size else x for x in lines]
    axes = range(len(lines))
    return tuple(with_unit_axes(x, [m for m in axes if m != n]) for n, x in enumerate(lines))


def indices(dimensions: Shape, dtype: DTypeLike = "int64", *, device: str | None = None) -> Array:
    """For each axis of a shape, the position of every element along it."""
    lines = [arange(extent, dtype=dtype, device=device) for extent in as_shape(dimensions)]
    if not lines:
        return zeros(0, dtype, device=device)
    grid: Array = stack(meshgrid(*lines, indexing="ij"))
    return grid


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
