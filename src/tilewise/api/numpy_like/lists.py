"""Reading and writing by lists of positions and by masks.

The device's library does it for a dense array in one piece. Any other gets a view with a block for
each run of positions, so it stays sparse or spread.
"""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.api import shaping
from tilewise.api.creation import zeros
from tilewise.api.numpy_like import host_indexing
from tilewise.api.numpy_like.operands import as_array, unscreened
from tilewise.api.numpy_like.stored import entries, stores_less
from tilewise.api.shaping.arguments import BadIndexError
from tilewise.api.shaping.indexing import assignable, check_positions
from tilewise.api.shaping.native import by_library, check_gathering, direct, write_by_library
from tilewise.arrays.array import Array
from tilewise.arrays.expression import is_number
from tilewise.errors import InvalidError
from tilewise.tensors import foreign

_SPARSE_POSITIONS = 4  # elements for each position, from which a sort beats a table of all


def store(view: Array, value: Any) -> None:
    """``view[...] = value``, which the threshold does not screen."""
    with unscreened():
        shaping.assign(view, ..., value)


def host_indices(part: Any) -> NDArray[Any]:
    """Positions or a mask on the host, where layouts are worked out."""
    if isinstance(part, Array) or foreign.is_on_gpu(part):
        array = as_array(part)
        if not direct(array):
            check_gathering(array, array.size * array.itemsize, "indexing")
        part = array.to_numpy()
    found = foreign.host_array(part)
    if found.dtype.kind not in "biu" and found.size:
        raise BadIndexError(f"an index array holds integers or booleans, not {found.dtype}")
    return found if found.dtype.kind in "biu" else found.astype(np.int64)


def as_indices(part: Any, a: Array) -> Any:
    """Positions or a mask: where they are, if the library of ``a`` can use them there."""
    if isinstance(part, Array) and part.dtype.kind in "biu" and part.device == a.device:
        return part if direct(part) or _is_sparse_mask(part) else host_indices(part)
    return host_indices(part)


def _is_sparse_mask(part: Any) -> bool:
    return isinstance(part, Array) and part.dtype.kind == "b" and stores_less(part)


def width_of(part: Any) -> int:
    """How many of the array's axes a part of a key takes."""
    if part is None or part is Ellipsis:
        return 0
    return part.ndim if isinstance(part, np.ndarray | Array) and part.dtype.kind == "b" else 1


class Listed:
    """Arrays of positions, and masks, for the neighbouring axes of a view from ``axis`` on."""

    def __init__(self, view: Array, axis: int, lists: Sequence[Any]) -> None:
        self.view, self.axis, self.shape = view, axis, view.shape
        self.lists: list[Any] = []
        self.end = axis
        for part in lists:
            start, self.end = self.end, self.end + width_of(part)
            self.lists += _checked(part, self.shape[start : self.end])
        self.extents = self.shape[axis : self.end]
        self.key = (slice(None),) * axis + tuple(self.lists)
        self.resident = [part for part in self.lists if isinstance(part, Array)]

    def read(self) -> Array:
        view, axis, tensor = self.view, self.axis, direct(self.view)
        if tensor and not host_indexing.keeps_charges(tensor.layout.tiling, axis, self.end):
            tiling = partial(host_indexing.tiling_after, tensor.layout.tiling, axis, self.end)
            found: Array = by_library("indexing", self._read, view, *self.resident, tiling=tiling)
            return found
        lists = self._on_host()
        if host_indexing.is_grid(lists):
            # Listing every combination would take far more than the result.
            for n in sorted(
                range(len(lists)), key=lambda n: lists[n].size / (self.extents[n] or 1)
            ):
                view = shaping.take(view, lists[n].ravel(), axis + n)
            return view
        return shaping.take(self._merged(), self._flat(lists), axis)

    def write(self, value: Any) -> None:
        """Of several values for one element, the last stays."""
        tensor = direct(self.view)
        if tensor is not None and tensor.read_only:
            tensor = None
        # CuPy would keep any one of them.
        if (
            tensor
            and (tensor.backend.on_host or is_number(value))
            and all(map(direct, self.resident))
        ):
            self._write_directly(value)
            return
        lists = self._on_host()
        middle, grid = np.broadcast_shapes(*(x.shape for x in lists)), host_indexing.is_grid(lists)
        if grid:  # listing every combination would take far longer than the write
            along = [_within(x.ravel(), n) for x, n in zip(lists, self.extents, strict=True)]
        else:
            along = [self._flat(lists).ravel()]
        if not is_number(value):
            value = shaping.fitted(value, self.view, self._shape_with(*middle))
            value = shaping.reshape(value, self._shape_with(*map(len, along)), copy=None)
        for n, positions in enumerate(along):
            # A view has fewer blocks if its positions are in order.
            if len(last := _last_of_each(positions)) < len(positions) or not tensor:
                along[n] = positions[last]
                value = value if is_number(value) else Listed(value, self.axis + n, [last]).read()
        if tensor and prod(middle):
            once = np.ix_(*along) if grid else np.unravel_index(along[0], self.extents)
            Listed(self.view, self.axis, once)._write_directly(value)
        elif grid:
            view = self.view
            for n, positions in enumerate(along):
                view = shaping.picked(view, positions, self.axis + n)
            store(view, value)
        else:
            self._write_merged(along[0], value)

    def _write_merged(self, distinct: NDArray[np.int64], value: Any) -> None:
        try:
            merged, copied = self._merged(copy=False), False
        except InvalidError:
            merged, copied = self._merged(copy=True), True
        store(shaping.picked(merged, distinct, self.axis), value)
        if copied:
            store(self.view, shaping.reshape(merged, self.shape, copy=None))

    def _read(self, library: Any, values: Any, *resident: Any) -> Any:
        return host_indexing.picked(values, self.axis, self._key(library, resident))

    def _write_directly(self, value: Any) -> None:
        def write(library: Any, target: Any, given: Any, *resident: Any) -> None:
            # The positions may be elements of the target, which a GPU would read as it writes.
            key = self._key(library, resident if library is np else [x.copy() for x in resident])
            target[(slice(None),) * self.axis + key] = given

        write_by_library("indexing", write, self.view, self._typed(value), *self.resident)

    def _typed(self, value: Any) -> Array:
        """Dense, and of the view's type under the rules of any other write."""
        view = self.view
        given = value if is_number(value) else assignable(value, view)
        if isinstance(given, Array) and given.dtype == view.dtype and direct(given):
            return given
        shape = given.shape if isinstance(given, Array) else ()
        typed = zeros(shape, view.dtype, device=view.device, distribution="replicated")
        store(typed, given)
        return typed

    def _key(self, library: Any, resident: Sequence[Any]) -> tuple[Any, ...]:
        """Checked arrays of the library's; CuPy would wrap round a position that is outside."""
        views = iter(resident)
        lists = [next(views) if isinstance(x, Array) else x for x in self.lists]
        if len(lists) == 1 and lists[0].dtype.kind == "b":
            return (library.asarray(lists[0]),)
        # The host checks its own lists, so that nothing waits for a card.
        return tuple([library.asarray(x, np.int64) for x in self._positions(lists)])

    def _on_host(self) -> list[NDArray[Any]]:
        return self._positions(list(map(host_indices, self.lists)))

    def _positions(self, given: list[Any]) -> list[Any]:
        """One array for each axis."""
        lists = [x for part in given for x in (part.nonzero() if part.dtype == bool else [part])]
        for numbers, extent in zip(lists, self.extents, strict=True):
            check_positions(numbers, extent)
        if len(lists) > 1:
            try:
                np.broadcast_shapes(*(x.shape for x in lists))
            except ValueError:
                shapes = " and ".join(str(x.shape) for x in lists)
                raise BadIndexError(
                    f"index arrays of shapes {shapes} cannot be broadcast"
                ) from None
        return lists

    def _flat(self, lists: list[NDArray[Any]]) -> NDArray[np.int64]:
        """Positions along the axes taken as one."""
        flat = np.zeros((), np.int64)
        for numbers, extent in zip(lists, self.extents, strict=True):
            flat = flat * extent + _within(numbers, extent)
        return np.asarray(flat)

    def _shape_with(self, *middle: int) -> tuple[int, ...]:
        return (*self.shape[: self.axis], *middle, *self.shape[self.end :])

    def _merged(self, copy: bool | None = None) -> Array:
        if len(self.extents) == 1:
            return self.view
        return shaping.reshape(self.view, self._shape_with(prod(self.extents)), copy=copy)


def _within(numbers: NDArray[Any], extent: int) -> NDArray[np.int64]:
    return numbers.astype(np.int64) % max(extent, 1)


def _last_of_each(positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where each distinct position stands last, in the order of the positions."""
    if (end := int(positions.max(initial=0)) + 1) > _SPARSE_POSITIONS * len(positions):
        return len(positions) - 1 - np.unique(positions[::-1], return_index=True)[1]
    last = np.full(end, -1)
    last[positions] = np.arange(len(positions))
    return last[last >= 0]


def _checked(part: Any, extents: tuple[int, ...]) -> Sequence[Any]:
    """A part of a key, or positions in place of a mask that is empty or sparse."""
    if part.dtype.kind != "b":
        return [part]
    if any(own not in (0, extent) for own, extent in zip(part.shape, extents, strict=True)):
        raise BadIndexError(f"a mask of shape {part.shape} does not fit extents {extents}")
    if not part.size:
        return [np.zeros(0, np.int64)] * part.ndim
    return entries(part, "indexing")[:-1] if _is_sparse_mask(part) else [part]
