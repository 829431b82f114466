"""Running sums and their kin, in a logarithmic number of statements and linear work."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewise.api.creation import full
from tilewise.api.numpy_like.operands import (
    as_array,
    computed,
    delivered,
    indexed,
    names_of,
    part_along,
    widened,
)
from tilewise.api.shaping import broadcast_to, concatenate, reshape
from tilewise.api.shaping.arguments import axis_number, refuse_fermions
from tilewise.api.shaping.native import by_library, is_quicker_by_numpy, packed_on_card, tiling_like
from tilewise.arrays.array import Array, holding, warn_if_imaginary_is_lost
from tilewise.arrays.functions import applied
from tilewise.dtypes import DType, arithmetic_type, as_dtype, sum_type
from tilewise.errors import InvalidError
from tilewise.runtime.tensor import Tensor, check_room
from tilewise.structure.axis import as_integer
from tilewise.tables.elementwise import ReduceOp
from tilewise.tensors import convert

__all__ = ["cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "diff"]

_ON_CARD: dict[str, ReduceOp] = {"add": "sum", "multiply": "prod"}


def cumsum(
    a: Any, axis: int | None = None, dtype: DTypeLike | None = None, out: Any = None
) -> Array:
    """The running sum along an axis, or of the flattened array. The result is dense."""
    return accumulate("add", a, axis, dtype, out)


def cumprod(
    a: Any, axis: int | None = None, dtype: DTypeLike | None = None, out: Any = None
) -> Array:
    """The running product along an axis, or of the flattened array. The result is dense."""
    return accumulate("multiply", a, axis, dtype, out)


def cumulative_sum(
    x: Any,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    include_initial: bool = False,
) -> Array:
    """As ``cumsum``, but only a vector needs no axis. ``include_initial`` puts 0 first."""
    return _cumulative("add", as_array(x), axis, dtype, out, 0 if include_initial else None)


def cumulative_prod(
    x: Any,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    include_initial: bool = False,
) -> Array:
    """As ``cumprod``, but only a vector needs no axis. ``include_initial`` puts 1 first."""
    return _cumulative("multiply", as_array(x), axis, dtype, out, 1 if include_initial else None)


def _cumulative(
    name: str, a: Array, axis: int | None, dtype: DTypeLike | None, out: Any, initial: int | None
) -> Array:
    if axis is None and a.ndim > 1:
        raise InvalidError(f"an array of {a.ndim} axes needs an axis to run along")
    a = a if a.ndim else reshape(a, 1)
    if initial is None:
        return accumulate(name, a, axis, dtype, out)
    running = accumulate(name, a, axis, dtype)
    number = axis_number(axis or 0, running.ndim)
    first = _end(full((), initial, running.dtype, device=a.device), running, number)
    result: Array = delivered(concatenate([first, running], number), out)
    return result


def _end(value: Any, a: Array, axis: int) -> Array:
    """What is to be joined to an array; a number fills one slice."""
    end = as_array(value, a)
    return end if end.ndim else broadcast_to(end, (*a.shape[:axis], 1, *a.shape[axis + 1 :]))


def accumulate(
    name: str, a: Any, axis: int | None, dtype: DTypeLike | None, out: Any = None
) -> Array:
    """The running value of an associative function."""
    array = as_array(a)
    own = sum_type(array.dtype) if name in ("add", "multiply") else array.dtype
    wanted = widened(own, out) if dtype is None else as_dtype(dtype)
    warn_if_imaginary_is_lost(array.dtype, wanted)
    values = array if dtype is None or wanted == array.dtype else _dense(array, wanted)
    if axis is None:
        values = reshape(_dense(values, values.dtype) if values.sparse else values, -1, copy=None)
    number, working = axis_number(0 if axis is None else axis, values.ndim), arithmetic_type(wanted)
    if is_quicker_by_numpy(values):
        running = partial(getattr(np, name).accumulate, axis=number, dtype=working)
        values = by_library(name, lambda _, x: running(x), values, tiling=tiling_like(values))
    elif name in _ON_CARD and (tensor := packed_on_card(values)):
        values = holding(_by_kernel(_ON_CARD[name], tensor, number, working))
    else:
        _scan(name, values := _dense(values, working), number)
    result: Array = delivered(values if values.dtype == wanted else values.astype(wanted), out)
    return result


def _by_kernel(op: ReduceOp, tensor: Tensor, axis: int, dtype: DType) -> Tensor:
    from tilewise.compute.cuda.lines import Lines, scanned

    backend: Any = tensor.backend
    lines = Lines.of(tensor.layout.shape, axis)
    with backend.library_calls():
        buffer = scanned(backend, op, tensor.buffer, tensor.dtype, dtype, lines)
    return Tensor(backend, buffer, tensor.layout, dtype)


def _dense(a: Array, dtype: DType) -> Array:
    refuse_fermions(a, "a running sum or product")
    held = a._held()
    check_room(a.size, dtype, held.backend, held.spread.home_for(()) if held.spread else None)
    return holding(convert.converted(a._contents(), dtype, sparse=False))


def _scan(name: str, values: Array, axis: int) -> None:
    """In place: scan the totals of neighbouring pairs, and fill in between them."""
    length, names = values.shape[axis], names_of(values.ndim)
    if length < 2:
        return

    def combined(x: Array, y: Array, out: Array | None = None) -> Array:
        return computed(applied(name, indexed(x), indexed(y)), names, out)

    odd, even = (
        part_along(values, axis, slice(1, None, 2)),
        part_along(values, axis, slice(2, None, 2)),
    )
    pairs = combined(part_along(values, axis, slice(0, length - 1, 2)), odd)
    _scan(name, pairs, axis)
    computed(indexed(pairs), names, odd)
    combined(part_along(pairs, axis, slice(even.shape[axis])), even, even)


def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Array:
    """The differences of neighbours along an axis, taken ``n`` times.

    ``prepend`` and ``append`` are first joined to its ends.
    """
    values = as_array(a)
    number = axis_number(axis, values.ndim)
    if as_integer(n, "the order of a difference") < 0:
        raise InvalidError(f"the order of a difference cannot be negative, as {n} is")
    if n and (prepend is not None or append is not None):
        parts = [_end(x, values, number) for x in (prepend, values, append) if x is not None]
        values = concatenate(parts, number)
    name = "not_equal" if values.dtype == bool else "subtract"
    for _ in range(min(n, values.shape[number])):
        ends = (indexed(part_along(values, number, part)) for part in (slice(1, None), slice(-1)))
        values = computed(applied(name, *ends), names_of(values.ndim))
    return values.copy() if values is a else values
