"""Constructors from the user's tiles, or from a function of the position."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, TypeAlias, Unpack

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewise.array import foreign
from tilewise.array.array import Array
from tilewise.array.asarray import asarray
from tilewise.array.creation import CHUNK, Shape
from tilewise.array.scatter import backend_for, from_blocks
from tilewise.array.symmetry.declare import Declared, Symmetry
from tilewise.dtypes import FLOAT64, as_dtype, promote
from tilewise.errors import InvalidError, within_limits
from tilewise.structure.axis import TileSpec, Tiling, as_shape, bounds_of, make_tiling, tile_number
from tilewise.structure.rows import Ints

Tiles: TypeAlias = dict[tuple[int, ...], NDArray[Any]]


@within_limits("from_tiles")
def from_tiles(
    blocks: Mapping[tuple[int, ...], Any],
    shape: Shape,
    tiles: TileSpec,
    dtype: DTypeLike | None = None,
    *,
    sparse: bool = True,
    device: str | None = None,
    **symmetry: Unpack[Symmetry],
) -> Array:
    """A sparse array from a mapping of tile numbers to those tiles' values.

    With groups of axes, only unique tiles are given.
    """
    if not isinstance(blocks, Mapping):
        raise InvalidError("from_tiles takes a mapping from tile numbers to values")
    tiling, backend = make_tiling(tiles, as_shape(shape), sparse), backend_for(device)
    given: Tiles = {}
    for key, values in blocks.items():
        numbers = key if isinstance(key, tuple) else (key,)
        if len(numbers) != len(tiling):
            raise InvalidError(f"tile {key!r} needs one number for each of {len(tiling)} axes")
        index = tuple(map(tile_number, numbers, tiling))
        if index in given:
            raise InvalidError(f"tile {index} is given twice")
        given[index] = _on_host(values)
        expected = tuple(axis.sizes[n] for axis, n in zip(tiling, index, strict=True))
        if given[index].shape != expected:
            raise InvalidError(f"tile {key!r} has shape {expected}, not {given[index].shape}")
    types = {as_dtype(tile.dtype) for tile in given.values()} or {FLOAT64}
    wanted = promote(types) if dtype is None else as_dtype(dtype)
    given = {index: tile.astype(wanted, copy=False) for index, tile in given.items()}
    declared = Declared.of(tiling, sparse, symmetry)
    return declared.from_stored(
        from_blocks(given, tiling, sparse or bool(declared), wanted, backend)
    )


@within_limits("from_function")
def from_function(
    function: Callable[..., Any],
    shape: Shape,
    dtype: DTypeLike | None = None,
    *,
    tiles: TileSpec = None,
    sparse: bool = False,
    device: str | None = None,
    **symmetry: Unpack[Symmetry],
) -> Array:
    """The array with ``function(i, j, …)`` at each position.

    The function gets NumPy arrays of integers, all of one shape. For a sparse array it is called on
    a few tiles at a time, so the whole is never held.
    """
    extents, device = as_shape(shape), backend_for(device).device
    tiling = make_tiling(tiles, extents, sparse)
    if declared := Declared.of(tiling, sparse, symmetry):
        boxes = declared.stored.tiles()
        chosen: Tiles = {}
        for start, stop in zip(boxes.starts, boxes.starts + boxes.extents, strict=True):
            pairs = zip(map(bounds_of, tiling), start, strict=True)
            numbers = tuple(int(cuts.searchsorted(n, "right")) - 1 for cuts, n in pairs)
            chosen[numbers] = _sample(function, list(map(range, start, stop)))
        return from_tiles(chosen, extents, tiling, dtype, device=device, **symmetry)
    if not sparse or prod(extents) <= CHUNK:
        values = _sample(function, [range(extent) for extent in extents])
        return asarray(values, dtype, tiles=tiling, sparse=sparse, device=device)
    given: Tiles = {}
    types = set()
    for box in _chunks(tiling, [range(len(axis)) for axis in tiling]):
        bounds = [bounds_of(a)[r.start : r.stop + 1] for a, r in zip(tiling, box, strict=True)]
        values = _sample(function, [range(b[0], b[-1]) for b in bounds])
        types.add(as_dtype(values.dtype))
        for index, tile in _nonzero_tiles(values, [b - b[0] for b in bounds]):
            given[tuple(r[n] for r, n in zip(box, index, strict=True))] = tile
    wanted = promote(types) if dtype is None else dtype
    return from_tiles(given, extents, tiling, wanted, device=device)


def _sample(function: Callable[..., Any], ranges: Sequence[range]) -> NDArray[Any]:
    axes = [np.arange(r.start, r.stop) for r in ranges]
    values = _on_host(function(*np.meshgrid(*axes, indexing="ij", copy=False)))
    shape = tuple(map(len, ranges))
    try:
        return np.broadcast_to(values, shape)
    except ValueError as error:
        raise InvalidError(
            f"the function gave shape {values.shape} for positions of shape {shape}"
        ) from error


def _chunks(tiling: Tiling, box: list[range]) -> Iterator[list[range]]:
    """Boxes of tile numbers that cover ``box``, each a single tile or of few enough elements."""
    ends = (bounds_of(axis)[[r.start, r.stop]] for axis, r in zip(tiling, box, strict=True))
    elements = prod(int(stop - start) for start, stop in ends)
    axis = max(range(len(box)), key=lambda n: len(box[n]))
    if elements > CHUNK and len(box[axis]) > 1:
        middle = len(box[axis]) // 2
        for half in (box[axis][:middle], box[axis][middle:]):
            yield from _chunks(tiling, [*box[:axis], half, *box[axis + 1 :]])
    elif elements:
        yield box


def _nonzero_tiles(
    values: NDArray[Any], bounds: Sequence[Ints]
) -> Iterator[tuple[Sequence[int], NDArray[Any]]]:
    numbers = [np.flatnonzero(np.diff(b)) for b in bounds]
    hits = values != 0
    for axis, (starts, holding_elements) in enumerate(zip(bounds, numbers, strict=True)):
        hits = np.logical_or.reduceat(hits, starts[holding_elements], axis)
    for hit in np.argwhere(hits):
        index = [int(choices[n]) for choices, n in zip(numbers, hit, strict=True)]
        where = tuple(slice(*b[n : n + 2]) for b, n in zip(bounds, index, strict=True))
        yield index, values[where].copy()


def _on_host(values: Any) -> NDArray[Any]:
    if isinstance(values, Array) or foreign.is_on_gpu(values):
        return asarray(values, copy=None).to_numpy()
    return foreign.host_array(values)
