"""``S[key]`` and ``S[key] = value``, at the cost of the entries and of the elements picked."""

from math import prod
from typing import Any

import numpy as np

from tilewise.api.creation import zeros
from tilewise.api.numpy_like.host_indexing import is_grid
from tilewise.api.numpy_like.lists import host_indices
from tilewise.api.shaping import picked, reshape
from tilewise.api.shaping.arguments import BadIndexError, compressed
from tilewise.arrays.array import Array, holding
from tilewise.arrays.expression import is_number
from tilewise.dtypes import BOOL
from tilewise.errors import InvalidError, within_limits
from tilewise.runtime.options import options
from tilewise.storage.compressed import values as dense
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.indices import Indices
from tilewise.storage.compressed.points import Points, keys_of
from tilewise.storage.compressed.storage import Compressed
from tilewise.structure.rows import Ints
from tilewise.tensors import convert


@within_limits("indexing a sparse array")
def read_listed(array: Array, own: Compressed, parts: tuple[Any, ...]) -> Array | None:
    """Lists of rows or of elements, for which tiles would be far larger; None for other keys."""
    lists = [n for n, part in enumerate(parts) if _is_list(part)]
    if not lists:
        return None
    mask = compressed(parts[0]) if isinstance(parts[0], Array) and len(parts) == 1 else None
    if mask and (mask.shape, mask.dtype) == (own.shape, BOOL):
        return _looked_up(own, mask.by_rows.pruned().points.keys)
    parts = tuple(host_indices(part) if n in lists else part for n, part in enumerate(parts))
    axis, chosen = lists[0], parts[lists[0]]
    if chosen.ndim == 1 and sum(type(part) is slice for part in parts) == len(parts) - 1:
        view = array[(*parts[:axis], slice(None), *parts[axis + 1 :])]
        if chosen.dtype == BOOL and len(chosen) != view.shape[axis]:
            return None
        try:
            return picked(
                view, chosen.nonzero()[0] if chosen.dtype == BOOL else chosen, axis
            ).copy()
        except InvalidError as error:
            raise BadIndexError(*error.args) from None
    places = None if is_grid([parts[n] for n in lists]) else _pointwise(own.shape, parts)
    return None if places is None else _looked_up(own, places)


def _looked_up(own: Compressed, places: Ints) -> Array:
    """A dense array of the elements at these row-major positions."""
    keys, order = np.unique(places.ravel(), return_inverse=True)
    values = own.by_rows.at(Points(own.shape, keys), range(len(own.shape)))
    flat = dense.gathered(values, Indices(order, len(keys)))
    return holding(dense.shaped(own.backend, flat.buffer, places.shape, own.dtype))


def is_statement(own: Compressed, parts: tuple[Any, ...], value: Any) -> bool:
    """Whether a write is one, which keeps to the entries or refuses."""
    if all(part is ... or (type(part) is slice and part == slice(None)) for part in parts):
        return True
    if all(type(part) is slice for part in parts):
        is_sparse = isinstance(value, Array) and compressed(value) is not None
        return is_sparse or (is_number(value) and bool(value == 0))
    mask = parts[0] if len(parts) == 1 else None
    return (
        isinstance(mask, Array)
        and (mask.shape, mask.dtype) == (own.shape, BOOL)
        and is_number(value)
    )


@within_limits("assigning to a sparse array")
def assigned(own: Compressed, parts: tuple[Any, ...], value: Any) -> Compressed:
    """Zeros are not stored. Of several values for one element, the last stays."""
    places, old = _places(own.shape, parts), own.by_rows
    with options(comm=None):
        given = zeros(places.shape, own.dtype, device=own.backend.device)
        given[...] = value
        values = dense.concatenated(old.values, reshape(given, -1, copy=None)._contents())
    every = np.concatenate([old.points.keys, places.ravel()])
    keys, from_end = np.unique(every[::-1], return_index=True)
    picks = len(every) - 1 - from_end
    new = Entries.of(Points(own.shape, keys), dense.gathered(values, Indices(picks, len(every))))
    kept = (picks < len(old.points)) | convert.to_numpy(dense.typed(new.values, BOOL))
    return Compressed.of(own.format, new.where(kept))


def _is_list(part: Any) -> bool:
    return isinstance(part, list | range) or (
        isinstance(part, np.ndarray | Array) and part.ndim > 0
    )


def _pointwise(shape: tuple[int, ...], key: tuple[Any, ...]) -> Ints | None:
    """As ``_places``, if each axis has integers; it makes nothing as long as an axis."""
    given = [host_indices(part) if _is_list(part) else np.asarray(part) for part in key]
    if len(given) != len(shape) or any(part.dtype.kind not in "iu" for part in given):
        return None
    for numbers, extent in zip(given, shape, strict=True):
        if len(outside := numbers[(numbers < -extent) | (numbers >= extent)]):
            raise BadIndexError(f"index {outside[0]} is out of bounds for an extent of {extent}")
    try:
        given = list(np.broadcast_arrays(*given))
    except ValueError as error:
        raise BadIndexError(f"{error}") from None
    wrapped = [x.ravel().astype(np.int64) % max(n, 1) for x, n in zip(given, shape, strict=True)]
    return keys_of(wrapped, shape, given[0].size).reshape(given[0].shape)


def _places(shape: tuple[int, ...], parts: tuple[Any, ...]) -> Ints:
    """The row-major position of each element that NumPy's key picks."""
    key = tuple(host_indices(part) if isinstance(part, Array) else part for part in parts)
    if (listed := _pointwise(shape, key)) is not None:
        return listed
    places = np.zeros((), np.int64)
    for axis, numbers in enumerate(np.indices(shape, np.int64, sparse=True)):
        try:
            picked = np.broadcast_to(numbers, shape)[key]
        except (IndexError, TypeError, ValueError) as error:
            raise BadIndexError(f"{error}") from None
        places = places + picked * prod(shape[axis + 1 :])
    return np.asarray(places)
