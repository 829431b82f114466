"""From NumPy's arguments to index statements: conversion, broadcasting, axes and ``out=``."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, wraps
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from tilewise.api.asarray import asarray, on_host
from tilewise.api.einsum import as_target
from tilewise.api.shaping import sliced
from tilewise.api.shaping.arguments import axis_numbers, compressed
from tilewise.arrays.array import Array, holding
from tilewise.arrays.expression import Expression, as_expression, is_number
from tilewise.arrays.live import view_on
from tilewise.dtypes import DType, kind_of, promote
from tilewise.errors import InvalidError, brief
from tilewise.notation.form import BROADCAST, Names
from tilewise.runtime.options import current, options
from tilewise.structure.views import Broadcast
from tilewise.tensors import convert, foreign
from tilewise.tensors.stores import sealed

Axes: TypeAlias = int | Sequence[int] | None
Shape: TypeAlias = tuple[int, ...]
_ONLY_ARRAYS, _AS_IT_IS = frozenset([Array]), nullcontext()
_Function = TypeVar("_Function", bound=Callable[..., Any])


def names_of(rank: int) -> Names:
    return convert.identity(rank).names


def indexed(a: Array) -> Expression:
    return a._indexed(names_of(a.ndim))


def as_array(value: Any, beside: Array | None = None) -> Array:
    """Host data goes to the device of the array ``beside`` it, and takes its tiles if they fit."""
    if isinstance(value, Array):
        return value
    if isinstance(value, Expression):
        raise InvalidError(
            "this takes arrays, not an index expression; assign that to a tw.Array() first"
        )
    if beside is None or foreign.is_on_gpu(value):
        return asarray(value, copy=None)
    value = value if hasattr(value, "shape") else foreign.host_array(value)
    trailing = beside.axes[max(beside.ndim - len(value.shape), 0) :]
    fits = tuple(axis.extent for axis in trailing) == tuple(value.shape)
    return asarray(value, tiles=trailing if fits else None, device=beside.device, copy=None)


def as_arrays(values: Sequence[Any], keep_numbers: bool = False) -> list[Any]:
    if _ONLY_ARRAYS.issuperset(map(type, values)) and values:
        return list(values)
    model = next((value for value in values if isinstance(value, Array)), None)
    if model is None and all(map(is_number, values)):
        return [as_array(values[0]), *(values[1:] if keep_numbers else map(as_array, values[1:]))]
    return [x if keep_numbers and is_number(x) else as_array(x, model) for x in values]


def shape_of(value: Any) -> Shape:
    """Without moving an array that knows it."""
    if isinstance(value, Expression):
        as_array(value)
    return tuple((value if hasattr(value, "shape") else on_host(value)).shape)


def one_of(value: Any, choices: Iterable[str], what: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidError(f"{what} is one of {', '.join(map(repr, choices))}, not {brief(value)}")
    return value


def broadcast(values: Sequence[Any], out: Array | None = None) -> tuple[list[Expression], Names]:
    """The operands under common names, and those of the result."""
    given = as_arrays([*values, out], True)[:-1] if out is not None else as_arrays(values, True)
    shapes = tuple([x.shape if isinstance(x, Array) else () for x in given])
    names, left = _broadcast_names(shapes, None if out is None else out.shape)
    pairs = zip(given, names, strict=True)
    return [x._indexed(own) if isinstance(x, Array) else as_expression(x) for x, own in pairs], left


@lru_cache(maxsize=1024)
def _broadcast_names(shapes: tuple[Shape, ...], out: Shape | None) -> tuple[list[Names], Names]:
    every = shapes if out is None else (*shapes, out)
    rank = max(map(len, every))
    padded = [(1,) * (rank - len(shape)) + shape for shape in every]
    long = [set(extents) - {1} for extents in zip(*padded, strict=True)]
    listed = " and ".join(map(str, shapes))
    if out is not None and (
        any(len(n) > 1 for n in long) or tuple(sum(n) if n else 1 for n in long) != out
    ):
        raise InvalidError(f"shapes {listed} cannot be broadcast to the target's {out}")
    if any(len(extents) > 1 for extents in long):
        raise InvalidError(f"shapes {listed} cannot be broadcast together")
    left = names_of(rank)
    return [
        tuple(
            BROADCAST if extent == 1 and long[axis] else left[axis]
            for axis, extent in enumerate(shape, rank - len(shape))
        )
        for shape in shapes
    ], left


def broadcast_shapes(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise InvalidError(f"shapes {listed} cannot be broadcast together") from None


def unscreened() -> AbstractContextManager[Any]:
    """For steps whose bounds would not carry over to the result."""
    return options(threshold=0) if current().threshold else _AS_IT_IS


def exact(function: _Function) -> _Function:
    """The function with all its steps ``unscreened``."""

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        with unscreened():
            return function(*arguments, **keywords)

    return cast(_Function, call)


def computed(value: Expression, left: Names, out: Array | None = None) -> Array:
    """A statement that the threshold does not screen."""
    result = Array() if out is None else out
    with unscreened():
        result._evaluate(left, value)
    return result


def bounded_as(result: Array, source: Array) -> Array:
    """A rearranged copy lacks just what was left out of its source."""
    if source.screening_error:
        result._store(None, source.screening_error)
    return result


def read_only(copy: Array) -> Array:
    """Where NumPy gives a view, a write that would reach only a copy must not pass unnoticed."""
    if compressed(copy):
        return view_on(copy, Broadcast(copy.shape))
    return holding(sealed(copy._contents()), copy.screening_error)


def delivered(result: Array, out: Any) -> Any:
    """``result``, or ``out`` with its values if that is given."""
    if out is None:
        return result
    target = as_target(out)
    if not target._is_empty and target.shape != result.shape:
        raise InvalidError(f"out has shape {target.shape}, but the result has {result.shape}")
    bounded_as(computed(indexed(result), names_of(result.ndim), target), result)
    return out


def widened(dtype: DType, out: Any) -> DType:
    """The type of a sum: as in NumPy, that of ``out`` if it is a wider floating one."""
    target = None if out is None else as_target(out)
    if target is None or target._is_empty or kind_of(target.dtype) not in "fc":
        return dtype
    return promote([dtype, target.dtype])


def as_real(value: Any, what: str) -> float:
    given = on_host(value)
    if given.ndim or kind_of(given.dtype) == "c" or given != given:
        raise InvalidError(f"{what} must be a real number, not {value!r}")
    return float(given)


def chosen_axes(axis: Axes, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None else axis_numbers(axis, ndim)


def with_unit_axes(a: Array, axes: Sequence[int]) -> Array:
    """A view with new axes of extent 1, numbered as in the result."""
    key = tuple(None if n in axes else slice(None) for n in range(a.ndim + len(axes)))
    return sliced(a, key) if axes else a


def part_along(a: Array, axis: int, chosen: slice | int) -> Array:
    return sliced(a, (*[slice(None)] * axis, chosen))


def positions_along(a: Array, axis: int) -> Expression:
    """0, 1, 2, … under the name of one of the array's axes."""
    numbers = asarray(np.arange(a.shape[axis]), tiles=[a.axes[axis]], device=a.device, copy=None)
    return numbers._indexed((names_of(a.ndim)[axis],))
