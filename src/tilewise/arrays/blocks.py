"""Views of whole tiles. A view holds no values: it reads and writes its parent's of the moment."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise.arrays.array import Array, Held
from tilewise.arrays.derived import Derived
from tilewise.errors import InvalidError
from tilewise.runtime.tensor import Tensor
from tilewise.storage.base import Storage, plain
from tilewise.structure.axis import Axis, tile_number, tiles_of_space
from tilewise.structure.layout import Layout, view_of
from tilewise.tensors import convert
from tilewise.tensors.stores import sealed


class BlockIndexer:
    """What ``A.blocks`` gives. Its key has a tile number, slice, list or space for each axis."""

    __iter__ = None

    def __init__(self, array: Array) -> None:
        self._array = array

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of tiles along each axis."""
        return tuple(map(len, self._array.axes))

    def __getitem__(self, key: Any) -> Array:
        tiling = self._array.axes
        parts = list(key) if isinstance(key, tuple) else [key]
        gaps = [position for position, part in enumerate(parts) if part is Ellipsis]
        missing = len(tiling) - len(parts) + len(gaps)
        if missing < 0 or len(gaps) > 1:
            raise InvalidError(f"blocks[{key!r}] does not fit an array of {len(tiling)} axes")
        gap = gaps[0] if gaps else len(parts)
        parts[gap : gap + 1] = [slice(None)] * missing
        return _View(self._array, tuple(map(_chosen_tiles, parts, tiling)))

    def __setitem__(self, key: Any, value: Any) -> None:
        self[key][...] = value


def _chosen_tiles(part: Any, axis: Axis) -> Sequence[int]:
    if isinstance(part, str):
        return tiles_of_space(axis, part)
    if isinstance(part, slice):
        try:
            return range(len(axis))[part]
        except (TypeError, ValueError) as error:
            raise InvalidError(f"{part!r} is not a slice of tile numbers") from error
    numbers = part if np.iterable(part) else [part]
    return tuple(tile_number(number, axis) for number in numbers)


class _View(Derived):
    __slots__ = ("_chosen", "_repeats")

    def __init__(self, parent: Array, chosen: tuple[Sequence[int], ...]) -> None:
        super().__init__(parent)
        self._chosen = chosen
        self._repeats = any(isinstance(c, tuple) and len(set(c)) < len(c) for c in chosen)

    def _layout_in(self, parent: Layout) -> Layout:
        return view_of(parent, self._chosen).layout

    def _of(self, parent: Array) -> Derived:
        return _View(parent, self._chosen)

    def _is_kept_by(self, storage: Storage) -> bool:
        return storage.kind == "nested"  # whose tiles are its elements

    def _part_of(self, whole: Held) -> Held:
        if not isinstance(whole, Tensor):
            part = whole.part(self._chosen)
            return sealed(part) if isinstance(part, Tensor) else part
        view = whole.viewed(*view_of(whole.layout, self._chosen))
        if self._repeats:
            view.read_only = view.repeats = True
        return view

    def _whole_with(self, whole: Held, part: Held) -> Held | None:
        target, result = plain(self._part_of(whole)), plain(part)
        if target.layout.sparse and not target.layout.same_pattern(result.layout):
            return convert.spliced(plain(whole), result, self._chosen)
        convert.write(target, result)
        return None
