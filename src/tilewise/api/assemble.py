"""Constructors from the user's tiles, or from a function of the position."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewise.api.asarray import on_host
from tilewise.api.creation import Shape, shape_from
from tilewise.api.declare import AxisGroups, Declared, Generators, Symmetry
from tilewise.arrays.array import Array
from tilewise.comm.functions import cross_checked
from tilewise.compute.backend import Backend
from tilewise.dtypes import BOOL, FLOAT64, DType, as_dtype, promote
from tilewise.errors import InvalidError, within_limits
from tilewise.runtime.tensor import Home, Tensor, allocate, check_room
from tilewise.structure.axis import TileSpec, Tiling, as_shape, bounds_of, make_tiling
from tilewise.structure.distribution import Distribution, spread_layout
from tilewise.structure.layout import Layout, dense_layout, packed_layout
from tilewise.structure.owners import held
from tilewise.structure.rows import Ints
from tilewise.structure.rule import Rule
from tilewise.tensors import convert
from tilewise.tensors.local import (
    Index,
    agreed_tiles,
    from_everyone,
    home_for,
    together,
)
from tilewise.tensors.scatter import (
    backend_for,
    filled,
    from_blocks,
    from_held_blocks,
    host_for,
    placed,
    positions_in,
    tile_index,
    tiling_for,
)

Tiles: TypeAlias = dict[tuple[int, ...], NDArray[Any]]
# A small box of tiles: their numbers, and their bounds, along each axis.
_Chunk: TypeAlias = tuple[list[range], list[Ints]]

# Elements that are sampled at a time, to bound the memory beyond the result's.
CHUNK = 2**22
# The mean size of blocks under which a call for each costs more than listing every position.
_SMALL_BLOCK = 2**10


@within_limits("from_tiles")
def from_tiles(
    blocks: Mapping[tuple[int, ...], Any],
    shape: Shape,
    tiles: TileSpec,
    dtype: DTypeLike | None = None,
    *,
    sparse: bool = True,
    device: str | None = None,
    distribution: Distribution = None,
    local: bool = False,
    rule: Rule | None = None,
    symmetric: AxisGroups = (),
    antisymmetric: AxisGroups = (),
    symmetries: Generators = (),
) -> Array:
    """Make a block-sparse array from the values of its tiles.

    Args:
        blocks: A mapping from each tile's index to its values. With a permutational symmetry, only
            the unique tiles are given.
        shape: The extent of each axis.
        tiles: The tile sizes, as in ``asarray``.
        dtype: The type of the elements; by default that of the values.
        sparse: If false, the array is dense, with zeros in the tiles that are not given.
        device: Where the array lives; by default the ``device`` option decides.
        distribution: Which rank holds each tile, as in ``asarray``.
        local: Whether each rank gives different tiles, which are then sent to their owners.
            Otherwise every rank gives all tiles.
        rule: A conservation rule. Only the tiles that it allows are stored.
        symmetric: Groups of axes that may be exchanged, as in ``asarray``.
        antisymmetric: Groups of axes whose exchange changes the sign.
        symmetries: Generators of any other permutational symmetry, as in ``asarray``.

    Examples:
        >>> tw.from_tiles({(0, 1): [[5.0, 6.0]]}, shape=(2, 4), tiles=(1, 2)).tolist()
        [[0.0, 0.0, 5.0, 6.0], [0.0, 0.0, 0.0, 0.0]]
    """
    home, backend = home_for(distribution), backend_for(device)
    givers = home_for("blocked") if local else None
    with together(givers, "from_tiles"):
        tiling = make_tiling(tiles, as_shape(shape), sparse)
        given = _checked_tiles(blocks, tiling, None if dtype is None else as_dtype(dtype))
    types = {as_dtype(tile.dtype) for tile in given.values()}
    wanted = _common_type(types, givers) if dtype is None else as_dtype(dtype)
    given = {index: tile.astype(wanted, copy=False) for index, tile in given.items()}
    declared = Declared.of(tiling, sparse, Symmetry(rule, symmetric, antisymmetric, symmetries))
    sparse = sparse or bool(declared)
    if givers is None:
        given = agreed_tiles(home if tiling else None, given)
        return declared.from_stored(from_blocks(given, tiling, sparse, wanted, backend, home))
    part = from_held_blocks(given, tiling, wanted, backend, givers)
    layout = packed_layout(part.layout) if sparse else dense_layout(tiling)
    return declared.from_stored(convert.write(allocate(backend, layout, wanted, home), part))


def _checked_tiles(
    blocks: Mapping[tuple[int, ...], Any], tiling: Tiling, dtype: DType | None
) -> Tiles:
    if not isinstance(blocks, Mapping):
        raise InvalidError("from_tiles takes a mapping from tile numbers to values")
    given: Tiles = {}
    for key, values in blocks.items():
        index = tile_index(key, tiling)
        if index in given:
            raise InvalidError(f"tile {index} is given twice")
        given[index] = on_host(values, dtype)
        expected = tuple(axis.sizes[n] for axis, n in zip(tiling, index, strict=True))
        if given[index].shape != expected:
            raise InvalidError(f"tile {key!r} has shape {expected}, not {given[index].shape}")
    return given


def _common_type(types: set[DType], home: Home | None) -> DType:
    return promote(set().union(*from_everyone(home, types)) or {FLOAT64})


@within_limits("from_function")
def from_function(
    function: Callable[..., Any],
    shape: Shape | None = None,
    dtype: DTypeLike | None = None,
    *,
    tiles: TileSpec = None,
    sparse: bool = False,
    device: str | None = None,
    distribution: Distribution = None,
    local: bool = False,
    rule: Rule | None = None,
    symmetric: AxisGroups = (),
    antisymmetric: AxisGroups = (),
    symmetries: Generators = (),
) -> Array:
    """Make the array that has ``function(i, j, …)`` at each position.

    Args:
        function: It gets NumPy arrays of integer positions, all of one shape, which need not have
            the array's rank. It is called on a few tiles at a time, and only on those that this
            rank stores.
        shape: The extent of each axis. It may be left out if ``tiles`` has an ``Axis`` for each.
        dtype: The type of the elements; by default that of the function's values.
        tiles: The tile sizes, as in ``asarray``.
        sparse: Whether tiles of zeros are left out.
        device: Where the array lives; by default the ``device`` option decides.
        distribution: Which rank holds each tile, as in ``asarray``.
        local: Whether each rank may give a function of its own. Otherwise each call is repeated on
            the next rank and compared, unless the functions' code and data show that they agree.
        rule: A conservation rule. Only the tiles that it allows are stored.
        symmetric: Groups of axes that may be exchanged, as in ``asarray``.
        antisymmetric: Groups of axes whose exchange changes the sign.
        symmetries: Generators of any other permutational symmetry, as in ``asarray``.

    Examples:
        >>> tw.from_function(lambda i, j: 10.0 * i + j, (2, 3)).tolist()
        [[0.0, 1.0, 2.0], [10.0, 11.0, 12.0]]
    """
    if not callable(function):
        raise InvalidError(f"from_function takes a function, not {type(function).__name__}")
    extents, backend, home = shape_from(shape, tiles), backend_for(device), home_for(distribution)
    symmetry, wanted = (
        Symmetry(rule, symmetric, antisymmetric, symmetries),
        None if dtype is None else as_dtype(dtype),
    )
    if not sparse:
        check_room(symmetry.least_elements(extents), wanted or BOOL, backend, home)
    tiling = tiling_for(tiles, extents, sparse, symmetry.for_tiles(home))
    declared = Declared.of(tiling, sparse, symmetry)
    if not prod(extents):
        wanted = wanted or as_dtype(_sample(function, list(map(range, extents))).dtype)
    comm = None if local or home is None or not extents else home.comm
    checked = cross_checked(comm, function, on_host, "from_function")
    if not sparse or declared.stored.elements <= CHUNK:
        blocks = len(declared.stored.blocks.pattern)
        are_small = blocks > 1 and declared.stored.elements < blocks * _SMALL_BLOCK
        sampled = _sampled_together if are_small else _sampled
        with checked as function:
            tensor = sampled(function, declared.stored, wanted, host_for(backend), home)
        tensor = convert.without_zeros(tensor, tiling) if sparse else tensor
        return declared.from_stored(placed(tensor, backend))
    given: Tiles = {}
    types = set()
    with checked as function, together(home, "from_function"):
        for box, bounds in _own_chunks(declared.stored, home):
            values = _sample(function, _span(bounds))
            types.add(as_dtype(values.dtype))
            for index, tile in _nonzero_tiles(values, [b - b[0] for b in bounds]):
                given[tuple(r[n] for r, n in zip(box, index, strict=True))] = tile
    return from_tiles(
        given,
        extents,
        tiling,
        wanted or _common_type(types, home),
        device=backend.device,
        distribution=distribution,
        local=home is not None,
        rule=rule,
        symmetric=symmetric,
        antisymmetric=antisymmetric,
        symmetries=symmetries,
    )


def _sampled(
    function: Callable[..., Any],
    layout: Layout,
    dtype: DType | None,
    host: Backend,
    home: Home | None,
) -> Tensor:
    """With no type given, the first values set it; if later ones need more, all is redone."""
    with together(home, "from_function"):
        first = [_sample(function, _span(b)) for _, b in islice(_own_chunks(layout, home), 1)]
    types = {as_dtype(values.dtype) for values in first}
    wanted = dtype or _common_type(types, home)

    def fill(corner: Index, block: NDArray[Any]) -> None:
        for _, bounds in _chunks_in(layout.tiling, corner, block.shape):
            values = first.pop() if first else _sample(function, _span(bounds))
            types.add(as_dtype(values.dtype))
            if dtype is not None or promote({wanted, *types}) == wanted:
                where = (slice(b[0] - n, b[-1] - n) for b, n in zip(bounds, corner, strict=True))
                block[tuple(where)] = values

    while True:
        tensor = filled(layout, wanted, host, home, fill)
        if dtype is not None or (wanted := _common_type(types, home)) == tensor.dtype:
            return tensor


def _sampled_together(
    function: Callable[..., Any],
    layout: Layout,
    dtype: DType | None,
    host: Backend,
    home: Home | None,
) -> Tensor:
    """On vectors of positions, each of which runs through many blocks."""
    tensor = allocate(host, layout, dtype or FLOAT64, home)
    with together(home, "from_function"):
        stretches = positions_in(tensor, CHUNK // 4)
        parts = [(span, _values(function, at, at[0].shape).copy()) for span, at in stretches]
    wanted = dtype or _common_type({as_dtype(values.dtype) for _, values in parts}, home)
    tensor = tensor if wanted == tensor.dtype else allocate(host, layout, wanted, home)
    for span, values in parts:
        tensor.buffer.memory.view(wanted)[span] = values
    return tensor


def _own_chunks(layout: Layout, home: Home | None) -> Iterator[_Chunk]:
    """Of the blocks that this rank would hold."""
    blocks = layout.blocks
    if home is not None and layout.shape:
        blocks = held(
            spread_layout(layout, home.distribution, home.comm.size).blocks, home.comm.rank
        )
    for corner, shape in zip(blocks.pattern.starts, blocks.pattern.extents, strict=True):
        yield from _chunks_in(layout.tiling, corner, shape)


def _chunks_in(tiling: Tiling, corner: Iterable[int], shape: Iterable[int]) -> Iterator[_Chunk]:
    ends = zip(map(bounds_of, tiling), corner, shape, strict=True)
    for box in _chunks(tiling, [range(*b.searchsorted([n, n + length])) for b, n, length in ends]):
        yield box, [bounds_of(a)[r.start : r.stop + 1] for a, r in zip(tiling, box, strict=True)]


def _span(bounds: Sequence[Ints]) -> list[range]:
    return [range(b[0], b[-1]) for b in bounds]


def _sample(function: Callable[..., Any], ranges: Sequence[range]) -> NDArray[Any]:
    shape, axes = tuple(map(len, ranges)), np.ix_(*(np.arange(r.start, r.stop) for r in ranges))
    # These are read-only, since a write to one element would show in many.
    return _values(function, [np.broadcast_to(axis, shape) for axis in axes], shape)


def _values(function: Callable[..., Any], at: Sequence[Ints], shape: Index) -> NDArray[Any]:
    values = on_host(function(*at))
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
    axis = max(range(len(box)), key=lambda n: len(box[n]), default=0)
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
