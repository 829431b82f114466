"""Views of whole tiles. A view holds no values: it reads and writes its parent's of the moment."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise.array import convert
from tilewise.array.array import Array
from tilewise.errors import InvalidError
from tilewise.runtime.tensor import Tensor
from tilewise.structure.axis import Axis, tile_number
from tilewise.structure.layout import view_of


class BlockIndexer:
    """What ``A.blocks`` gives. Each axis takes a number, a slice or a list of tile numbers."""

    __iter__ = None

    def __init__(self, array: Array) -> None:
        self._array = array

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of tiles along each axis."""
        return tuple(map(len, self._array._contents().layout.tiling))

    def __getitem__(self, key: Any) -> Array:
        tiling = self._array._contents().layout.tiling
        parts = list(key) if isinstance(key, tuple) else [key]
        gaps = [position for position, part in enumerate(parts) if part is Ellipsis]
        missing = len(tiling) - len(parts) + len(gaps)
        if missing < 0 or len(gaps) > 1:
            raise InvalidError(f"blocks[{key!r}] does not fit an array of {len(tiling)} axes")
        gap = gaps[0] if gaps else len(parts)
        parts[gap : gap + 1] = [slice(None)] * missing
        return _View(self._array, tuple(map(_chosen_tiles, parts, tiling)))

    def __setitem__(self, key: Any, value: Any) -> None:
        raise InvalidError('assign to a view with its indices, as in C.blocks[0, 1]["i,j"] = …')


def _chosen_tiles(part: Any, axis: Axis) -> Sequence[int]:
    if isinstance(part, slice):
        try:
            return range(len(axis))[part]
        except (TypeError, ValueError) as error:
            raise InvalidError(f"{part!r} is not a slice of tile numbers") from error
    numbers = part if np.iterable(part) and not isinstance(part, str) else [part]
    return tuple(tile_number(number, axis) for number in numbers)


class _View(Array):
    __slots__ = ("_chosen", "_parent", "_repeats")

    def __init__(self, parent: Array, chosen: tuple[Sequence[int], ...]) -> None:
        self._parent, self._chosen, self._screening_error = parent, chosen, 0.0
        self._repeats = any(isinstance(c, tuple) and len(set(c)) < len(c) for c in chosen)

    @property
    def _tensor(self) -> Tensor:  # type: ignore[override]
        parent = self._parent._contents()
        layout, start, length = view_of(parent.layout, self._chosen)
        size = parent.dtype.itemsize
        buffer = parent.buffer.part(start * size, length * size)
        read_only = parent.read_only or self._repeats
        return Tensor(parent.backend, buffer, layout, parent.dtype, True, read_only)

    def _written(self, screening_error: float) -> None:
        self._screening_error = screening_error
        self._parent._written(screening_error)

    def _replace(self, result: Tensor, screening_error: float) -> None:
        target = self._tensor
        if not target.layout.sparse or target.layout.same_pattern(result.layout):
            convert.write(target, result)
            self._written(screening_error)
            return
        parent = convert.spliced(self._parent._contents(), result, self._chosen)
        self._parent._replace(parent, screening_error)
        self._screening_error = screening_error
