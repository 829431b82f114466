"""Sets tiles one at a time, and changes the array once."""

from types import TracebackType
from typing import Any, Self

import numpy as np

from tilewise.api.asarray import on_host
from tilewise.api.resident import boxes_of, check_cast, owned_by
from tilewise.api.shaping.arguments import require_array
from tilewise.arrays.array import Array, holding
from tilewise.arrays.calls import guarded, with_guarded_methods
from tilewise.disk import uninterrupted
from tilewise.dtypes import as_dtype
from tilewise.errors import InvalidError
from tilewise.runtime.options import options
from tilewise.runtime.tensor import Home, Tensor, mask_of
from tilewise.structure.axis import bounds_of, cuts_of
from tilewise.structure.layout import sparse_layout, tile_numbers
from tilewise.structure.pattern import Pattern
from tilewise.tensors import convert
from tilewise.tensors.local import Index, agreed_tiles, common_home, from_everyone, together
from tilewise.tensors.scatter import host_for, placed, tile_index


@with_guarded_methods
class Builder:
    """Collect tiles for an array, and write them all when the ``with`` block ends without an error.

    ``builder[0, 2] = values`` replaces a tile, and ``add`` adds to one. A sparse array gains the
    new tiles and loses those that are set to zero, at the cost of one copy for them all.

    Args:
        array: The array to change.
        local: Whether each rank gives different tiles. Otherwise all ranks give the same ones.

    Examples:
        >>> H = tw.zeros((2, 2), tiles=1, sparse=True)
        >>> with tw.Builder(H) as builder:
        ...     builder[0, 0] = 1.0
        ...     builder.add((0, 0), 0.5)
        >>> H.tolist(), H.stored_tiles
        ([[1.5, 0.0], [0.0, 0.0]], 1)
    """

    @guarded
    def __init__(self, array: Array, *, local: bool = False) -> None:
        self._array, self._local = require_array(array, "Builder"), local
        if array._storage is not None and array._storage.kind in ("generated", "nested"):
            raise InvalidError(f"the tiles of a {array._storage.kind} array cannot be set")
        self._axes, self._dtype = array.axes, array.dtype
        self._tiles: dict[Index, tuple[bool, Any]] | None = None  # whether each replaces the old

    def __enter__(self) -> Self:
        self._tiles = {}
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        tiles, self._tiles = self._tiles or {}, None
        like = self._array._contents()
        # Ranks that each give a part of a replicated array work together too.
        home = like.home or (common_home() if self._local else None)
        with together(home, "a Builder", bytes([self._local])):
            if error is not None:
                raise error
        if not self._local:
            same = agreed_tiles(home, {index: tile for index, (_, tile) in tiles.items()})
            tiles = {index: (tiles[index][0], tile) for index, tile in same.items()}
        self._commit(tiles, like, home if self._local else None)

    def __setitem__(self, index: Index | int, values: Any) -> None:
        tiles, numbers, tile = self._read(index, values)
        tiles[numbers] = (True, tile)

    def add(self, index: Index | int, values: Any) -> None:
        """Add to a tile's values in the array, or to those that this builder was given for it.

        Args:
            index: The tile's number along each axis.
            values: An array of the tile's shape, or a number.
        """
        tiles, numbers, tile = self._read(index, values)
        replaces, before = tiles.get(numbers, (False, None))
        tiles[numbers] = (replaces, tile if before is None else before + tile)

    def _read(self, index: Any, values: Any) -> tuple[dict[Index, tuple[bool, Any]], Index, Any]:
        if self._tiles is None:
            raise InvalidError("a Builder takes tiles only inside its with block")
        numbers = tile_index(index, self._axes)
        shape = tuple(axis.sizes[n] for axis, n in zip(self._axes, numbers, strict=True))
        tile = on_host(values, self._dtype if self._dtype.kind in "iu" else None)
        if tile.shape not in (shape, ()):
            raise InvalidError(f"tile {numbers} has shape {shape}, not {tile.shape}")
        if tile.any():
            check_cast(as_dtype(tile.dtype), self._dtype)
        return self._tiles, numbers, np.broadcast_to(tile.astype(self._dtype), shape)

    def _commit(
        self, tiles: dict[Index, tuple[bool, Any]], like: Tensor, home: Home | None
    ) -> None:
        own = {
            index: (replaces, bool(tile.any()))
            for index, (replaces, tile) in tiles.items()
            if tile.size
        }
        each = from_everyone(home, own)
        owners = {index: rank for rank, given in enumerate(each) for index in given}
        if len(owners) < sum(map(len, each)):
            twice = next(i for rank, given in enumerate(each) for i in given if owners[i] != rank)
            raise InvalidError(f"two ranks give tile {twice}")
        facts = {index: fact for given in each for index, fact in given.items()}
        layout = sparse_layout(self._axes, self._pattern([i for i in facts if facts[i][1]]))
        indices = list(map(tuple, tile_numbers(layout.tiles(), self._axes).tolist()))
        ranks = np.array([owners[index] for index in indices], np.int64)
        new = owned_by(ranks, host_for(like.backend), layout, self._dtype, home)
        mine = (index for index in indices if index in own)
        for index, (_, view) in zip(mine, boxes_of(new, layout.tiles()), strict=True):
            view[...] = tiles[index][1]

        old, replaced = like.layout.tiles(), self._pattern([i for i in facts if facts[i][0]])
        kept = sparse_layout(self._axes, old.take(replaced.find(old) < 0))
        names = convert.identity(len(self._axes)).names
        rest = self._array._indexed(names).mask(
            holding(mask_of(like.backend, kept))._indexed(names)
        )
        with options(threshold=0), uninterrupted():
            self._array._evaluate(names, rest + holding(placed(new, like.backend))._indexed(names))

    def _pattern(self, indices: list[Index]) -> Pattern:
        coords = np.array(indices, np.int64).reshape(len(indices), len(self._axes))
        for column, axis in enumerate(self._axes):
            coords[:, column] = cuts_of(axis).searchsorted(bounds_of(axis)[coords[:, column]])
        return Pattern(tuple(range(len(self._axes))), tuple(map(cuts_of, self._axes)), coords)
