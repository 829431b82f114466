"""Builds tensors on the host from scattered elements or tiles, without a dense copy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.array import convert
from tilewise.compute.backend import Backend
from tilewise.compute.selection import get_backend
from tilewise.dtypes import DType, as_dtype
from tilewise.runtime.options import current
from tilewise.runtime.tensor import Tensor, allocate
from tilewise.structure.axis import Tiling, bounds_of, cuts_of
from tilewise.structure.layout import dense_layout, sparse_layout
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints


def backend_for(device: str | None) -> Backend:
    """The back end of a new array."""
    return get_backend(current().device if device is None else device)


def host_for(backend: Backend) -> Backend:
    """Where to build a tensor that is bound for ``backend``."""
    return backend if backend.on_host else get_backend("cpu")


def placed(fresh: Tensor, backend: Backend) -> Tensor:
    """A tensor that nothing else refers to, on ``backend``."""
    return fresh if fresh.backend is backend else convert.moved(fresh, backend)


def from_entries(
    positions: Sequence[NDArray[Any]],
    values: NDArray[Any],
    tiling: Tiling,
    sparse: bool,
    backend: Backend,
) -> Tensor:
    """Zero but for ``values``, at distinct positions given as one array an axis."""
    nonzero = values != 0
    elements = np.stack([position[nonzero] for position in positions], axis=1).astype(np.int64)
    tiles, rows = _tiles_at(elements, tiling)
    tensor = _zeros(tiles, tiling, sparse, as_dtype(values.dtype), host_for(backend))
    blocks = tensor.layout.blocks.locate(tiles)
    within = (elements - tiles.starts[rows]) * blocks.strides[rows]
    tensor.buffer.memory.view(tensor.dtype)[blocks.offsets[rows] + within.sum(1)] = values[nonzero]
    return placed(tensor, backend)


def from_blocks(
    given: Mapping[tuple[int, ...], NDArray[Any]],
    tiling: Tiling,
    sparse: bool,
    dtype: DType,
    backend: Backend,
) -> Tensor:
    """Zero but for the given tiles, which have the right shapes and type."""
    kept = {index: tile for index, tile in given.items() if tile.any()}
    corners = np.array(list(kept), np.int64).reshape(len(kept), len(tiling))
    for column, axis in enumerate(tiling):
        corners[:, column] = bounds_of(axis)[corners[:, column]]
    tiles, rows = _tiles_at(corners, tiling)
    tensor = _zeros(tiles, tiling, sparse, dtype, host_for(backend))
    blocks = tensor.layout.blocks.locate(tiles)
    offsets, strides = (dtype.itemsize * part[rows] for part in (blocks.offsets, blocks.strides))
    for tile, offset, steps in zip(kept.values(), offsets.tolist(), strides.tolist(), strict=True):
        np.ndarray(tile.shape, dtype, tensor.buffer.memory, offset, steps)[...] = tile
    return placed(tensor, backend)


def _tiles_at(elements: Ints, tiling: Tiling) -> tuple[Pattern, Ints]:
    """The tiles that hold these elements, and which one holds each."""
    cuts, coords = tuple(map(cuts_of, tiling)), np.empty_like(elements)
    for column, bounds in enumerate(cuts):
        coords[:, column] = np.searchsorted(bounds, elements[:, column], side="right") - 1
    axes = tuple(range(len(tiling)))
    return Pattern(axes, cuts, coords).project(axes)


def _zeros(tiles: Pattern, tiling: Tiling, sparse: bool, dtype: DType, host: Backend) -> Tensor:
    tensor = allocate(host, sparse_layout(tiling, tiles) if sparse else dense_layout(tiling), dtype)
    tensor.buffer.memory[:] = 0
    return tensor
