"""Indexing by element."""

from typing import Any

import numpy as np

from tilewise.api.asarray import asarray, on_host
from tilewise.api.shaping.arguments import BadIndexError, axis_number, by_entries, require_array
from tilewise.api.shaping.axes import broadcast_to, reshape
from tilewise.arrays.array import Array, holding
from tilewise.arrays.expression import as_expression
from tilewise.arrays.live import view_on
from tilewise.errors import InvalidError, within_limits
from tilewise.structure.axis import as_integer, as_shape, make_tiling
from tilewise.structure.rows import Ints
from tilewise.structure.views import Listed, Pick, Selected
from tilewise.tensors import convert, foreign

_FEW = 128  # numbers, whose extremes Python finds sooner than NumPy


def sliced(a: Array, key: Any) -> Array:
    """``a[key]`` with NumPy's basic indexing: a view, of rank 0 if every axis gets a number."""
    shape, parts = require_array(a, "indexing").shape, key if isinstance(key, tuple) else (key,)
    return view_on(a, _selection(shape, parts))


def _selection(shape: tuple[int, ...], key: tuple[Any, ...]) -> Selected:
    picks: list[Pick] = []
    used, gap = 0, False
    for place, part in enumerate(key):
        if part is None:
            picks.append(None)
        elif part is Ellipsis and not gap:
            end = len(shape) - sum([x is not None for x in key[place + 1 :]])
            picks += map(range, shape[used : max(end, used)])
            used, gap = max(end, used), True
        elif part is Ellipsis or used == len(shape):
            shown = key[0] if len(key) == 1 else key
            raise InvalidError(f"the index {shown!r} does not fit an array of {len(shape)} axes")
        else:
            picks.append(_pick(part, shape[used]))
            used += 1
    picks += map(range, shape[used:])
    if len(picks) > len(shape):
        as_shape([1 for pick in picks if not isinstance(pick, int)])
    return Selected(tuple(picks))


def picked(a: Array, indices: Any, axis: int) -> Array:
    """A view of the listed elements along one axis, read-only if one stands twice."""
    shape = require_array(a, "indexing").shape
    number = axis_number(axis, len(shape))
    chosen = _element_numbers(indices, shape[number])
    if chosen.ndim != 1:
        raise InvalidError(
            f"a view takes one list of indices, not an array of shape {chosen.shape}"
        )
    picks = (Listed(chosen) if n == number else range(extent) for n, extent in enumerate(shape))
    return view_on(a, Selected(tuple(picks)))


def assign(a: Array, key: Any, value: Any) -> None:
    """``a[key] = value``: a number, or an array that is broadcast as NumPy does it."""
    target = sliced(a, key)
    names = ",".join(convert.identity(target.ndim).names)
    if isinstance(value, int | float | complex | np.generic):
        target[names] = as_expression(value)
        return
    target[names] = fitted(value, a, target.shape)[names]


def assignable(value: Any, target: Array) -> Array:
    """What is assigned to a part of ``target``, as an array."""
    if isinstance(value, list | tuple | range) and target.dtype.kind in "iu":
        # Python's integers take the target's type if they fit, as single ones do.
        value = foreign.host_array(value, target.dtype)
    return value if isinstance(value, Array) else asarray(value, device=target.device, copy=None)


def fitted(value: Any, target: Array, shape: tuple[int, ...]) -> Array:
    """What is assigned to a part of ``target``, broadcast to that part's shape."""
    value = assignable(value, target)
    surplus = max(value.ndim - len(shape), 0)
    if surplus and set(value.shape[:surplus]) == {1}:
        value = sliced(value, (0,) * surplus)
    array: Array = value if value.shape == shape else broadcast_to(value, shape)
    return array


@within_limits("take")
def take(a: Array, indices: Any, axis: int | None = None) -> Array:
    """A copy of the elements at ``indices`` along an axis, or of the flattened array.

    In a sparse result or on a charged axis, each run of consecutive indices within one tile of
    ``a`` is a tile.
    """
    if axis is None:
        a, axis = reshape(require_array(a, "take"), -1, copy=None), 0
    number = axis_number(axis, require_array(a, "take").ndim)
    chosen = _element_numbers(indices, a.shape[number])
    rows = picked(a, chosen.ravel(), number)
    shape = (*a.shape[:number], *chosen.shape, *a.shape[number + 1 :])
    if by_entries(a):
        return reshape(rows, shape)
    view = rows._contents()
    tiling = list(view.layout.tiling)
    if not a.sparse and tiling[number].group is None:
        tiling[number] = make_tiling(max((1, *a.tiles[number])), [chosen.size])[0]
    result = holding(convert.converted(view, tiling=tuple(tiling)))
    return result if chosen.ndim == 1 else reshape(result, shape)


def check_positions(numbers: Any, extent: int) -> None:
    """Of an array of NumPy's or CuPy's."""
    if 0 < numbers.size <= _FEW and type(numbers) is np.ndarray:
        listed = numbers.ravel().tolist()
        _position(min(listed), extent)
        _position(max(listed), extent)
    elif numbers.size:
        _position(int(numbers.min()), extent)
        _position(int(numbers.max()), extent)


def _position(number: int, extent: int) -> int:
    if not -extent <= number < extent:
        raise BadIndexError(f"index {number} is out of range for an axis of extent {extent}")
    return number % extent


def _pick(part: Any, extent: int) -> Pick:
    if isinstance(part, slice):
        try:
            return range(extent)[part]
        except (TypeError, ValueError) as error:
            raise InvalidError(f"{part!r} is not a slice of element numbers: {error}") from error
    return _position(as_integer(part, "an index that is not a slice, None or ..."), extent)


def _element_numbers(indices: Any, extent: int) -> Ints:
    given = on_host(indices)
    if not given.size:
        return given.astype(np.int64)
    if given.dtype.kind not in "iu":
        raise InvalidError(f"indices must be integers, not {given.dtype}")
    check_positions(given, extent)
    return np.asarray(given.astype(np.int64) % extent)
