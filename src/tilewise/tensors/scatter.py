"""Builds tensors on the host from boxes, scattered elements or tiles, without a dense copy.

Each rank builds only what it holds.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.backend import Backend
from tilewise.compute.selection import get_backend
from tilewise.dtypes import DType, as_dtype
from tilewise.errors import InvalidError
from tilewise.runtime.options import current
from tilewise.runtime.tensor import Home, Tensor, allocate, allocate_as_placed, held_boxes
from tilewise.structure.axis import TileSpec, Tiling, bounds_of, cuts_of, make_tiling, tile_number
from tilewise.structure.distribution import spread_tiling
from tilewise.structure.layout import Layout, dense_layout, sparse_layout, tile_numbers, with_blocks
from tilewise.structure.owners import SPAN, holders, spread_blocks
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints
from tilewise.tensors import convert
from tilewise.tensors.local import Fill, Index, together

# A smaller array is not worth cutting up for the ranks' sake.
_LEAST_SHARED = 2**14


def backend_for(device: str | None) -> Backend:
    """The back end of a new array."""
    return get_backend(current().device if device is None else device)


def tiling_for(tiles: TileSpec, shape: Sequence[int], sparse: bool, home: Home | None) -> Tiling:
    """Left to choose, the library cuts a dense array so that all ranks get equal shares."""
    if tiles is None and home is not None and not sparse and prod(shape) >= _LEAST_SHARED:
        return spread_tiling(tuple(shape), home.comm.size)
    return make_tiling(tiles, shape, sparse)


def tile_index(index: Any, tiling: Tiling) -> Index:
    """Check the numbers of one tile; a vector's need no brackets."""
    is_several = isinstance(index, tuple | list) or getattr(index, "ndim", 0) > 0
    numbers = tuple(index) if is_several else (index,)
    if len(numbers) != len(tiling):
        raise InvalidError(f"tile {index!r} needs one number for each of {len(tiling)} axes")
    return tuple(map(tile_number, numbers, tiling))


def host_for(backend: Backend) -> Backend:
    """Where to build a tensor that is bound for ``backend``."""
    return backend if backend.on_host else get_backend("cpu")


def placed(fresh: Tensor, backend: Backend) -> Tensor:
    """A tensor that nothing else refers to, on ``backend``."""
    return fresh if fresh.backend is backend else convert.moved(fresh, backend)


def filled(layout: Layout, dtype: DType, backend: Backend, home: Home | None, fill: Fill) -> Tensor:
    """A new tensor; ``fill(corner, values)`` writes each block that this rank holds."""
    tensor = allocate(host_for(backend), layout, dtype, home)
    with together(home, "filling an array"):
        for corner, values in held_boxes(tensor):
            fill(corner, values)
    return placed(tensor, backend)


def positions_in(
    packed: Tensor, chunk: int, library: Any = np
) -> Iterator[tuple[slice, tuple[Any, ...]]]:
    """Stretches of this rank's buffer, and where in the array their elements stand."""
    blocks = packed.held()
    order, count = np.argsort(blocks.offsets), blocks.pattern.elements
    tables = (blocks.offsets[order], blocks.pattern.starts[order].T, blocks.strides[order].T)
    offsets, corners, strides = map(library.asarray, tables)
    for start in range(0, count, chunk):
        within = library.arange(start, min(start + chunk, count))
        block = library.searchsorted(offsets, within, side="right") - 1
        within -= offsets[block]
        position = []
        for corner, stride in zip(corners, strides, strict=True):
            steps, within = library.divmod(within, stride[block])
            position.append(corner[block] + steps)
        yield slice(start, start + chunk), tuple(position)


def from_entries(
    positions: Sequence[NDArray[Any]],
    values: NDArray[Any],
    tiling: Tiling,
    sparse: bool,
    backend: Backend,
    home: Home | None = None,
) -> Tensor:
    """Zero but for ``values``, at distinct positions given as one array an axis."""
    nonzero = values != 0
    elements = np.stack([position[nonzero] for position in positions], axis=1).astype(np.int64)
    tiles, rows = tiles_at(elements, tiling)
    tensor = _zeros(tiles, tiling, sparse, as_dtype(values.dtype), host_for(backend), home)
    blocks = tensor.layout.blocks.locate(tiles)
    offsets = blocks.offsets[rows] + ((elements - tiles.starts[rows]) * blocks.strides[rows]).sum(1)
    mine = _is_mine(tensor, offsets)
    tensor.buffer.memory.view(tensor.dtype)[offsets[mine] % SPAN] = values[nonzero][mine]
    return placed(tensor, backend)


def from_blocks(
    given: Mapping[Index, NDArray[Any]],
    tiling: Tiling,
    sparse: bool,
    dtype: DType,
    backend: Backend,
    home: Home | None = None,
) -> Tensor:
    """Zero but for the given tiles, which have the right shapes and type and are on every rank."""
    corners, values = _nonzero(given, tiling)
    tensor = _zeros(tiles_at(corners, tiling)[0], tiling, sparse, dtype, host_for(backend), home)
    _put(tensor, corners, values)
    return placed(tensor, backend)


def from_held_blocks(
    given: Mapping[Index, NDArray[Any]], tiling: Tiling, dtype: DType, backend: Backend, home: Home
) -> Tensor:
    """A sparse tensor whose tiles stay on the ranks that give them, each on one rank."""
    corners, values = _nonzero(given, tiling)
    everyone = home.comm.gather(corners, "making an array")
    tiles, rows = tiles_at(np.concatenate(everyone), tiling)
    if len(tiles) < len(rows):
        twice = tile_numbers(tiles, tiling)[np.bincount(rows).argmax()]
        raise InvalidError(f"tile {tuple(twice.tolist())} is given by more than one rank")
    owners = np.empty(len(tiles), np.int64)
    owners[rows] = np.repeat(np.arange(len(everyone)), [len(part) for part in everyone])
    layout = with_blocks(sparse_layout(tiling, tiles), spread_blocks(tiles, owners))
    tensor = allocate_as_placed(host_for(backend), layout, dtype, home)
    _put(tensor, corners, values)
    return placed(tensor, backend)


def _nonzero(given: Mapping[Index, NDArray[Any]], tiling: Tiling) -> tuple[Ints, list[Any]]:
    """The first element's position, and the values, of each tile that is not zero."""
    kept = {index: tile for index, tile in given.items() if tile.any()}
    corners = np.array(list(kept), np.int64).reshape(len(kept), len(tiling))
    for column, axis in enumerate(tiling):
        corners[:, column] = bounds_of(axis)[corners[:, column]]
    return corners, list(kept.values())


def _put(tensor: Tensor, corners: Ints, values: Sequence[NDArray[Any]]) -> None:
    tiles, rows = tiles_at(corners, tensor.layout.tiling)
    blocks = tensor.layout.blocks.locate(tiles.take(rows))
    mine = np.flatnonzero(_is_mine(tensor, blocks.offsets))
    for row, (_, place) in zip(mine.tolist(), held_boxes(tensor, blocks), strict=True):
        place[...] = values[row]


def _is_mine(tensor: Tensor, offsets: Ints) -> NDArray[np.bool_]:
    if tensor.comm is None:
        return np.ones(len(offsets), bool)
    return np.equal(holders(offsets), tensor.comm.rank)


def tiles_at(elements: Ints, tiling: Tiling) -> tuple[Pattern, Ints]:
    """The tiles that hold these elements, and which one holds each."""
    cuts, coords = tuple(map(cuts_of, tiling)), np.empty_like(elements)
    for column, bounds in enumerate(cuts):
        coords[:, column] = np.searchsorted(bounds, elements[:, column], side="right") - 1
    axes = tuple(range(len(tiling)))
    return Pattern(axes, cuts, coords).project(axes)


def _zeros(
    tiles: Pattern, tiling: Tiling, sparse: bool, dtype: DType, host: Backend, home: Home | None
) -> Tensor:
    layout = sparse_layout(tiling, tiles) if sparse else dense_layout(tiling)
    tensor = allocate(host, layout, dtype, home)
    tensor.buffer.memory[:] = 0
    return tensor
