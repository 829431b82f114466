"""``A[key]`` for keys that are not index names: slices, lists of positions and masks."""

import weakref
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.api import shaping
from tilewise.api.numpy_like.operands import as_array, broadcast, computed
from tilewise.api.numpy_like.sharing import refuse_gathering, root_of
from tilewise.arrays.array import Array
from tilewise.arrays.calls import warn_the_caller
from tilewise.arrays.expression import Expression, is_number
from tilewise.arrays.functions import applied
from tilewise.arrays.storage import is_nested
from tilewise.errors import InvalidError
from tilewise.runtime.options import options
from tilewise.tensors import foreign

# Single elements of one device array that may be read before that earns a warning.
_PATIENCE = 8
_element_reads: dict[int, int] = {}


class BadIndexError(InvalidError, IndexError):
    """An ``IndexError`` too, as NumPy raises."""


def read(a: Array, key: Any) -> Array:
    """A view for slices and integers; a copy for one element, for lists and for masks."""
    a, parts = _parts(a, key)
    if any(map(_is_array, parts)):
        listed = _Listed.of(a, parts)
        return shaping.take(listed.merged(), listed.positions, listed.axis)
    view = _sliced(a, parts)
    if is_nested(a) or view.ndim or any(part is Ellipsis for part in parts):
        return view
    _count_element_read(a)
    return view.copy()


def write(a: Array, key: Any, value: Any) -> None:
    if isinstance(value, Expression):
        raise InvalidError('an expression is assigned to index names, as in A[1:3]["i,j"] = …')
    a, parts = _parts(a, key)
    if not any(map(_is_array, parts)):
        _assign(_sliced(a, parts), value)
        return
    mask = parts[0]
    is_mask = len(parts) == 1 and getattr(mask, "dtype", None) == np.bool_ and mask.shape == a.shape
    if is_mask and (is_number(value) or as_array(value, a).shape == ()):
        terms, left = broadcast([mask, value, a], a)
        computed(applied("where", *terms), left, a)
    else:
        _Listed.of(a, parts).write(value)


def _assign(view: Array, value: Any) -> None:
    with options(threshold=0):
        shaping.assign(view, ..., value)


def _parts(a: Array, key: Any) -> tuple[Array, tuple[Any, ...]]:
    if isinstance(key, Array | np.ndarray) and key.dtype == np.bool_ and not key.ndim:
        # A mask of rank 0 picks along a new axis.
        return shaping.sliced(a, None), (key[None],)
    parts = key if isinstance(key, tuple) else (key,)
    if any(isinstance(part, str) for part in parts):
        raise InvalidError(f'indices are names in one string, as in A["i,j"], not {key!r}')
    return a, parts


def _sliced(a: Array, parts: tuple[Any, ...]) -> Array:
    try:
        return shaping.sliced(a, parts)
    except InvalidError as error:
        raise BadIndexError(*error.args) from None


def _is_array(part: Any) -> bool:
    if isinstance(part, bool | np.bool_):
        raise BadIndexError("True and False are not indices; for a new axis write None")
    return isinstance(part, list | tuple | range) or bool(getattr(part, "ndim", 0))


def host_indices(part: Any) -> NDArray[Any]:
    """Positions or a mask on the host, where layouts are worked out."""
    if isinstance(part, Array) or foreign.is_on_gpu(part):
        array = as_array(part)
        refuse_gathering(array)
        part = array.to_numpy()
    found = foreign.host_array(part)
    if found.dtype.kind not in "biu" and found.size:
        raise BadIndexError(f"an index array holds integers or booleans, not {found.dtype}")
    return found if found.dtype.kind in "biu" else found.astype(np.int64)


@dataclass(frozen=True)
class _Listed:
    """Arrays of positions, as one array along neighbouring axes of a view that count as one."""

    view: Array
    axis: int
    count: int
    positions: NDArray[np.int64]

    @staticmethod
    def of(a: Array, given: tuple[Any, ...]) -> "_Listed":
        parts = [host_indices(part) if _is_array(part) else part for part in given]
        widths = [_width(part) for part in parts]
        basic: list[Any] = []
        axes: list[int] = []
        for part, width in zip(parts, widths, strict=True):
            if isinstance(part, np.ndarray) and part.ndim:
                start = sum(p is None or isinstance(p, slice) for p in basic)
                start += (a.ndim - sum(widths)) * any(p is Ellipsis for p in basic)
                axes += range(start, start + width)
                basic += [slice(None)] * width
            else:
                basic.append(part)
        view = _sliced(a, tuple(basic))
        arrays = [part for part in parts if isinstance(part, np.ndarray) and part.ndim]
        positions = _flat_positions(arrays, [view.shape[n] for n in axes])
        # As in NumPy, the new axes come first unless arrays and integers stand side by side.
        picks = [n for n, p in enumerate(parts) if not (p is None or p is ... or type(p) is slice)]
        axis = axes[0] if picks[-1] - picks[0] < len(picks) else 0
        others = [n for n in range(view.ndim) if n not in axes]
        moved = shaping.transpose(view, [*others[:axis], *axes, *others[axis:]])
        return _Listed(moved, axis, len(axes), positions)

    def shape_with(self, *middle: int) -> tuple[int, ...]:
        return (*self.view.shape[: self.axis], *middle, *self.view.shape[self.axis + self.count :])

    def merged(self, copy: bool | None = None) -> Array:
        if self.count == 1:
            return self.view
        extent = prod(self.view.shape[self.axis : self.axis + self.count])
        return shaping.reshape(self.view, self.shape_with(extent), copy=copy)

    def write(self, value: Any) -> None:
        """Of several values for one element, the last stays."""
        flat = self.positions.ravel()
        distinct, from_end = np.unique(flat[::-1], return_index=True)
        if not is_number(value):
            value = shaping.fitted(value, self.view, self.shape_with(*self.positions.shape))
            value = shaping.reshape(value, self.shape_with(len(flat)), copy=None)
            value = shaping.picked(value, len(flat) - 1 - from_end, self.axis)
        try:
            merged, copied = self.merged(copy=False), False
        except InvalidError:
            merged, copied = self.merged(copy=True), True
        _assign(shaping.picked(merged, distinct, self.axis), value)
        if copied:
            _assign(self.view, shaping.reshape(merged, self.view.shape, copy=None))


def _width(part: Any) -> int:
    """How many of the array's axes a part of a key takes."""
    if part is None or part is Ellipsis:
        return 0
    return part.ndim if isinstance(part, np.ndarray) and part.dtype.kind == "b" else 1


def _flat_positions(arrays: list[NDArray[Any]], extents: list[int]) -> NDArray[np.int64]:
    lists: list[NDArray[Any]] = []
    for array in arrays:
        along = tuple(extents[len(lists) :][: array.ndim])
        if array.dtype.kind == "b" and array.shape != along:
            raise BadIndexError(f"a mask of shape {array.shape} does not fit extents {along}")
        lists += array.nonzero() if array.dtype.kind == "b" else [array]
    try:
        together = np.broadcast_arrays(*lists)
    except ValueError:
        shapes = " and ".join(str(x.shape) for x in lists)
        raise BadIndexError(f"index arrays of shapes {shapes} cannot be broadcast") from None
    flat = np.zeros(together[0].shape, np.int64)
    for numbers, extent in zip(together, extents, strict=True):
        if len(outside := numbers[(numbers < -extent) | (numbers >= extent)]):
            raise BadIndexError(f"index {outside[0]} is out of range for an extent of {extent}")
        flat = flat * extent + numbers.astype(np.int64) % max(extent, 1)
    return flat


def _count_element_read(a: Array) -> None:
    root = root_of(a)
    if (root._storage or root._contents()).backend.on_host:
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
