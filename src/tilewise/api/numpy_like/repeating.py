"""Copies that shift, repeat or extend an array.

Each is one call of the device's library for a dense array in one piece. Any other is joined or
picked from, so it stays sparse or spread.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise.api import shaping
from tilewise.api.asarray import asarray, on_host
from tilewise.api.creation import full
from tilewise.api.numpy_like.axes import ravel, take
from tilewise.api.numpy_like.operands import (
    Axes,
    as_array,
    one_of,
    part_along,
    read_only,
    shape_of,
    with_unit_axes,
)
from tilewise.api.shaping.arguments import axis_number, by_entries
from tilewise.api.shaping.native import by_library, direct, spread_like, tiling_like
from tilewise.arrays.array import Array
from tilewise.errors import InvalidError
from tilewise.structure.axis import as_integer, as_shape

__all__ = ["pad", "repeat", "roll", "sliding_window_view", "tile"]

# The modes of padding that only repeat elements.
_REPEATING = ("edge", "reflect", "symmetric", "wrap")
_MODES = ("constant", *_REPEATING, "linear_ramp", "maximum", "mean", "median", "minimum")


def _integers(value: Any, what: str) -> list[int]:
    return [as_integer(n, what) for n in (value if shape_of(value) else [value])]


def roll(a: Any, shift: int | Sequence[int], axis: Axes = None) -> Array:
    """As ``numpy.roll``: a copy whose elements have moved round along some axes."""
    array, shifts = as_array(a), _integers(shift, "a shift")
    if axis is None:
        return shaping.reshape(roll(ravel(array), shifts, 0), array.shape, copy=None)
    axes = [axis_number(n, array.ndim) for n in _integers(axis, "an axis")]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise InvalidError(f"{len(shifts)} shifts do not fit {len(axes)} axes")
    moves = dict.fromkeys(axes, 0)
    for n in range(max(len(shifts), len(axes)) if shifts and axes else 0):
        moves[axes[n % len(axes)]] += shifts[n % len(shifts)]
    moves = {n: step % array.shape[n] for n, step in moves.items() if array.shape[n]}
    if moves and direct(array):
        found: Array = by_library(
            "roll",
            lambda library, x: library.roll(x, tuple(moves.values()), tuple(moves)),
            array,
            tiling=tiling_like(array, *moves),
        )
        return found
    tiling, keeps_tiles = tiling_like(array, *moves)(array.shape), not array.sparse
    for number, step in moves.items():
        halves = [part_along(array, number, half) for half in (slice(-step, None), slice(-step))]
        array = shaping.concatenate(halves if step else [array], number)
    if not moves:
        return array.copy()
    return asarray(array, tiles=tiling, copy=None) if keeps_tiles else array


def repeat(a: Any, repeats: Any, axis: int | None = None) -> Array:
    """As ``numpy.repeat``: a copy with each element several times in a row."""
    array, counts = ravel(a) if axis is None else as_array(a), on_host(repeats)
    number = axis_number(0 if axis is None else axis, array.ndim)
    extent = array.shape[number]
    is_whole = counts.dtype.kind in "biu" or not counts.size
    if not is_whole or counts.shape not in ((), (1,), (extent,)) or (counts < 0).any():
        raise InvalidError(f"repeats must be one integer or {extent}, and none negative")
    as_shape(int(counts.sum(dtype=float) * (extent if counts.size == 1 else 1)))
    if counts.size == 1 and by_entries(array):
        before, after = array.shape[: number + 1], array.shape[number + 1 :]
        times = int(counts.item())
        copies = shaping.broadcast_to(with_unit_axes(array, [number + 1]), (*before, times, *after))
        return shaping.reshape(copies, (*before[:-1], extent * times, *after))
    if counts.size == 1 and direct(array):
        found: Array = by_library(
            "repeat",
            lambda _, x: x.repeat(int(counts.item()), number),
            array,
            tiling=tiling_like(array, number),
        )
    else:
        found = take(array, np.arange(extent).repeat(counts.astype(np.int64)), number)
    return found


def tile(A: Any, reps: int | Sequence[int]) -> Array:
    """Copies of the whole array side by side, ``reps`` of them along each of the last axes."""
    counts, given = as_shape(reps), as_array(A)
    array = with_unit_axes(given, range(len(counts) - given.ndim))
    along = {n: k for n, k in enumerate(counts, array.ndim - len(counts)) if k != 1}
    as_shape([extent * along.get(n, 1) for n, extent in enumerate(array.shape)])
    if direct(array):
        found: Array = by_library(
            "tile",
            lambda library, x: library.tile(x, counts),
            array,
            tiling=tiling_like(array, *along),
        )
        return found
    for number, count in along.items():
        parts = [array] * count or [part_along(array, number, slice(0))]
        array = shaping.concatenate(parts, number)
    return array if along else array.copy()


def pad(array: Any, pad_width: Any, mode: str = "constant", **options: Any) -> Array:
    """As ``numpy.pad``: a copy with more elements at the ends of its axes.

    The modes "constant", "edge", "reflect", "symmetric" and "wrap" run on the device. NumPy's other
    modes and keywords are worked out on the host, for which a distributed array is gathered.
    """
    a = as_array(array)
    one_of(mode, _MODES, "the mode")
    widths = _pairs(pad_width, a.ndim, "pad_width")
    if widths.size and (widths.dtype.kind not in "iu" or widths.min() < 0):
        raise InvalidError("pad_width must be integers, none negative")
    ends = {n: pair for n, pair in enumerate(widths.tolist()) if any(pair)}
    as_shape([extent + sum(ends.get(n, ())) for n, extent in enumerate(a.shape)])
    is_constant = mode == "constant" and set(options) <= {"constant_values"}
    is_simple = is_constant or (mode in _REPEATING and not options)
    if is_constant:
        values = _pairs(options.get("constant_values", 0), a.ndim, "constant_values")
        options = {"constant_values": values.astype(a.dtype)}
    if not a.ndim or (is_simple and not ends):
        return a.copy()
    if not is_simple or direct(a):
        found = by_library(
            "pad",
            lambda library, x: library.pad(x, widths.tolist(), mode, **options),
            a,
            tiling=tiling_like(a, *ends),
            on_host=not is_simple,
        )
        return spread_like(found.astype(a.dtype, copy=False), a)
    for number, pair in ends.items():
        if is_constant:
            a = _between_constants(a, number, pair, options["constant_values"][number])
        elif a.shape[number]:
            a = take(a, np.pad(np.arange(a.shape[number]), pair, mode), number)  # type: ignore[call-overload]
        else:
            raise InvalidError(f"axis {number} has no elements for the mode {mode!r} to repeat")
    return a


def _pairs(value: Any, ndim: int, what: str) -> Any:
    given = on_host(value)
    try:
        return np.broadcast_to(given, (ndim, 2) if ndim else (1, 2))[:ndim]
    except ValueError:
        raise InvalidError(f"{what} is one number, a pair, or {ndim} pairs") from None


def _between_constants(a: Array, axis: int, widths: Sequence[int], values: Any) -> Array:
    def margin(width: int, value: Any) -> list[Array]:
        shape = (*a.shape[:axis], width, *a.shape[axis + 1 :])
        tiles: Any = (*a.axes[:axis], max((1, *a.tiles[axis])), *a.axes[axis + 1 :])
        return [full(shape, value, tiles=tiles, sparse=a.sparse, device=a.device)] if width else []

    before, after = map(margin, widths, values)
    return shaping.concatenate([*before, a, *after], axis)


def sliding_window_view(x: Any, window_shape: int | Sequence[int], axis: Axes = None) -> Array:
    """Every window of a shape, whose axes come last. The result is a read-only copy."""
    array, sizes = as_array(x), as_shape(window_shape)
    given = range(array.ndim) if axis is None else _integers(axis, "an axis")
    axes = [axis_number(n, array.ndim) for n in given]
    if len(axes) != len(sizes):
        raise InvalidError(f"a window of shape {sizes} does not fit {len(axes)} axes")
    for number, size in zip(axes, sizes, strict=True):
        if size > array.shape[number]:
            raise InvalidError(f"a window of {size} is longer than axis {number}")
        starts = np.arange(array.shape[number] - size + 1)
        array = take(array, starts[:, None] + np.arange(size), number)
        order = [n for n in range(array.ndim) if n != number + 1]
        array = shaping.transpose(array, [*order, number + 1])
    return read_only(array)
