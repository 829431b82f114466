"""``A[key]`` for keys that are not index names: slices, lists of positions and masks."""

import weakref
from typing import Any

import numpy as np

from tilewise.api import shaping
from tilewise.api.numpy_like import card_indexing, host_indexing
from tilewise.api.numpy_like.lists import Listed, as_indices, store, width_of
from tilewise.api.numpy_like.operands import as_array, broadcast, computed, read_only
from tilewise.api.numpy_like.sharing import root_of
from tilewise.api.shaping.arguments import BadIndexError, by_entries, compressed
from tilewise.api.sparse.indexing import assigned, is_statement, read_listed
from tilewise.arrays.array import Array, nested_of, scalar_if_rank_0
from tilewise.arrays.calls import warn_the_caller
from tilewise.arrays.expression import Expression, is_number
from tilewise.arrays.functions import applied
from tilewise.errors import InvalidError

_ALL, _BASIC = slice(None), frozenset([int, slice, type(None), type(...)])
_FEW = 2**14  # elements, which NumPy sets through a mask sooner than a statement does
# Single elements of one device array that may be read before that earns a warning.
_PATIENCE = 8
_element_reads: dict[int, int] = {}


def read(a: Array, key: Any) -> Array:
    """A view for slices and integers; a copy for one element, for lists and for masks."""
    parts = key if type(key) is tuple else (key,)
    if not _BASIC.issuperset(map(type, parts)):
        if (found := read_directly(a, parts)) is not None:
            return found
        a, parts = _parts(a, key)
        if any(map(_is_array, parts)):
            return _read_listed(a, parts)
    if len(parts) != a.ndim or any(map(_keeps_an_axis, parts)) or nested_of(a):
        return _sliced(a, parts)
    if (found := host_indexing.read_element(a, parts)) is not None:
        return scalar_if_rank_0(found)
    view = _sliced(a, parts)
    _count_element_read(a)
    return scalar_if_rank_0(read_only(view.copy()))


def _read_listed(a: Array, parts: tuple[Any, ...]) -> Array:
    if (own := by_entries(a)) and (found := read_listed(a, own, parts)) is not None:
        return found
    listed = _listed(a, parts)
    found = host_indexing.read(listed.view, listed.key)
    return listed.read() if found is None else found


def read_directly(a: Array, parts: tuple[Any, ...]) -> Array | None:
    """By lists, straight from the array's memory; None if that does not suit it."""
    found = host_indexing.read(a, parts)
    return card_indexing.read(a, parts) if found is None else found


def write(a: Array, key: Any, value: Any) -> None:
    parts = key if isinstance(key, tuple) else (key,)
    if not _BASIC.issuperset(map(type, parts)):
        suits_host = isinstance(value, Array) or not _is_long_mask(key)
        if suits_host and host_indexing.write(a, key, value):
            return
        if card_indexing.write(a, key, value):
            return
    if (own := compressed(a)) and not is_statement(own, parts, value):
        a._store(assigned(own, parts, value), 0.0)
        return
    if isinstance(value, Expression):
        raise InvalidError('an expression is assigned to index names, as in A[1:3]["i,j"] = …')
    a, parts = _parts(a, key)
    if not any(map(_is_array, parts)):
        store(_sliced(a, parts), value)
        return
    mask = parts[0]
    is_mask = len(parts) == 1 and getattr(mask, "dtype", None) == np.bool_ and mask.shape == a.shape
    if is_mask and (is_number(value) or as_array(value, a).shape == ()):
        terms, left = broadcast([mask, value, a], a)
        computed(applied("where", *terms), left, a)
    elif not host_indexing.write((listed := _listed(a, parts)).view, listed.key, value):
        listed.write(value)


def _is_long_mask(key: Any) -> bool:
    return isinstance(key, (np.ndarray, Array)) and key.dtype.kind == "b" and key.size > _FEW


def _parts(a: Array, key: Any) -> tuple[Array, tuple[Any, ...]]:
    if isinstance(key, (Array, np.ndarray)) and key.dtype == np.bool_ and not key.ndim:
        # A mask of rank 0 picks along a new axis.
        return shaping.sliced(a, None), (key[None],)
    parts = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, str) for part in parts):
        raise InvalidError(f"an index has either names or positions, but {key!r} has both")
    return a, parts


def _sliced(a: Array, parts: tuple[Any, ...]) -> Array:
    try:
        return shaping.sliced(a, parts)
    except InvalidError as error:
        raise BadIndexError(*error.args) from None


def _keeps_an_axis(part: Any) -> bool:
    return part is None or part is Ellipsis or type(part) is slice


def _is_array(part: Any) -> bool:
    if isinstance(part, (bool, np.bool_)):
        raise BadIndexError("True and False are not indices; for a new axis write None")
    return isinstance(part, (list, tuple, range)) or bool(getattr(part, "ndim", 0))


def _listed(a: Array, given: tuple[Any, ...]) -> Listed:
    """The key's arrays, on neighbouring axes of the view that its other parts make."""
    parts = [as_indices(part, a) if _is_array(part) else part for part in given]
    widths = list(map(width_of, parts))
    lists: list[Any] = []
    basic: list[Any] = []
    axes: list[int] = []
    for part, width in zip(parts, widths, strict=True):
        if _is_array(part):
            start = sum(p is None or isinstance(p, slice) for p in basic)
            start += (a.ndim - sum(widths)) * any(p is Ellipsis for p in basic)
            axes += range(start, start + width)
            basic += [_ALL] * width
            lists.append(part)
        else:
            basic.append(part)
    is_all = len(basic) <= a.ndim and all(type(p) is slice and p == _ALL for p in basic)
    view = a if is_all else _sliced(a, tuple(basic))
    # As in NumPy, the new axes come first unless arrays and integers stand side by side.
    picks = [n for n, p in enumerate(parts) if not _keeps_an_axis(p)]
    axis = axes[0] if picks[-1] - picks[0] < len(picks) else 0
    if axes != list(range(axis, axis + len(axes))):
        others = [n for n in range(view.ndim) if n not in axes]
        view = shaping.transpose(view, [*others[:axis], *axes, *others[axis:]])
    return Listed(view, axis, lists)


def _count_element_read(a: Array) -> None:
    root = root_of(a)
    if root._held().backend.on_host:
        return
    if id(root) not in _element_reads:
        weakref.finalize(root, _element_reads.pop, id(root))
    _element_reads[id(root)] = count = _element_reads.get(id(root), 0) + 1
    if count == _PATIENCE:
        warn_the_caller(
            f"an array on {a.device} is being read element by element, which is slow; "
            "work on whole arrays, or copy it once with to_numpy()",
            RuntimeWarning,
        )
