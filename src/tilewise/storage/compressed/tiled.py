"""Between entries and tiled tensors. Values stay on their device; only patterns reach the host."""

import numpy as np

from tilewise.dtypes import BOOL
from tilewise.runtime.tensor import Tensor
from tilewise.storage.compressed import values as dense
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.indices import Indices
from tilewise.storage.compressed.points import Points, checked_shape, keys_of
from tilewise.structure.axis import Tiling, default_tiling, make_tiling
from tilewise.structure.layout import Layout, default_layout, dense_layout, sparse_layout
from tilewise.tensors import convert
from tilewise.tensors.scatter import tiles_at

_MOST_TILES = 1 << 16  # along an axis, in the default tiling


def tiling_for(shape: tuple[int, ...]) -> Tiling:
    """That of a block-sparse array, unless an axis is too long to list such tiles."""
    usual = default_tiling(tuple(min(extent, _MOST_TILES) for extent in shape), True)
    edges = [
        max(*axis.sizes, 1, -(-n // _MOST_TILES)) for axis, n in zip(usual, shape, strict=True)
    ]
    return make_tiling(edges[0] if len(edges) == 1 else edges, shape)


def tile_places(points: Points, tiling: Tiling | None) -> tuple[Layout, Indices]:
    """The layout of the tiles that hold points, and the place of each point in it."""

    def plan() -> tuple[Layout, Indices]:
        chosen = tiling_for(points.shape) if tiling is None else tiling
        elements = np.stack([points.coordinates(axis) for axis in range(len(chosen))], axis=1)
        tiles, rows = tiles_at(elements, chosen)
        layout = sparse_layout(chosen, tiles)
        blocks = layout.blocks.locate(tiles)
        within = ((elements - tiles.starts[rows]) * blocks.strides[rows]).sum(axis=1)
        return layout, Indices(blocks.offsets[rows] + within, layout.elements)

    return points.remember(("tiles", tiling), plan)


def as_tiles(entries: Entries, tiling: Tiling | None = None) -> Tensor:
    """A block-sparse tensor with the entries' own order of axes."""
    return _laid_out(entries, *tile_places(entries.points, tiling))


def as_dense(entries: Entries, tiling: Tiling | None = None) -> Tensor:
    shape = entries.points.shape
    layout = default_layout(shape) if tiling is None else dense_layout(tiling)
    return _laid_out(entries, layout, entries.points.picks(tuple(range(len(shape)))))


def _laid_out(entries: Entries, layout: Layout, places: Indices) -> Tensor:
    flat = dense.scattered(entries.values, places, layout.elements)
    return Tensor(entries.backend, flat.buffer, layout, entries.dtype)


def from_tensor(tensor: Tensor) -> Entries:
    """The elements that are not zero."""
    shape, tensor = checked_shape(tensor.layout.shape), dense.whole(tensor)
    if tensor.shared and not dense.is_packed(tensor.layout):
        tensor = convert.converted(tensor)
    layout = tensor.layout
    stored = dense.as_vector(tensor).buffer
    flat = dense.shaped(tensor.backend, stored, (layout.elements,), tensor.dtype)
    keys = places = np.flatnonzero(convert.to_numpy(dense.typed(flat, BOOL)))
    if not dense.is_packed(tensor.layout):
        pattern, offsets = layout.blocks.pattern, layout.blocks.offsets
        block = np.searchsorted(offsets, places, side="right") - 1
        within = (places - offsets[block])[:, None] // layout.blocks.strides[block]
        elements = pattern.starts[block] + within % pattern.extents[block]
        keys = keys_of(list(elements.T), shape, len(places))
        order = np.argsort(keys, kind="stable")
        keys, places = keys[order], places[order]
    return Entries.of(Points(shape, keys), dense.gathered(flat, Indices(places, layout.elements)))
