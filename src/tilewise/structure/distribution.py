"""The rules by which the tiles of an array get their owners."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any, Literal, TypeAlias

import numpy as np

from tilewise.errors import InvalidError
from tilewise.structure.axis import Axis, Tiling, as_integer, bounds_of, cuts_of, default_tiling
from tilewise.structure.layout import Layout, dense_layout, tile_numbers, with_blocks
from tilewise.structure.owners import holders, spread_blocks
from tilewise.structure.partition import (
    by_weight,
    even_cuts,
    grid_cells,
    halves,
    nearest,
    process_grid,
)
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints, sorted_union, volumes

Named: TypeAlias = Literal["blocked", "cyclic", "balanced", "replicated"]
# None is "blocked" if every tile is stored, and else "balanced".
Distribution: TypeAlias = (
    Named | tuple[Literal["blocked", "cyclic"], Sequence[int]] | Callable[[Any], int] | None
)

_NAMES = ("blocked", "cyclic", "balanced", "replicated")


def as_distribution(value: Any) -> Distribution:
    if value is None or callable(value) or (isinstance(value, str) and value in _NAMES):
        return value  # type: ignore[no-any-return]
    if isinstance(value, tuple | list) and len(value) == 2 and np.iterable(value[1]):
        grid = tuple(as_integer(parts, "a side of a process grid") for parts in value[1])
        if isinstance(value[0], str) and value[0] in _NAMES[:2] and min(grid, default=1) > 0:
            return ("blocked" if value[0] == "blocked" else "cyclic", grid)
    raise InvalidError(
        f"unknown distribution {value!r}; give {', '.join(map(repr, _NAMES))}, a name with a "
        "process grid as in ('cyclic', (2, 3)), or a function from a tile's index to a rank"
    )


@lru_cache(maxsize=256)
def spread_tiling(shape: tuple[int, ...], size: int) -> Tiling:
    """Even tiles, no larger than one process would choose, that "blocked" shares out equally."""
    axes = []
    for axis, parts in zip(default_tiling(shape), process_grid(shape, shape, size), strict=True):
        count = min(-(-len(axis) // parts) * parts, axis.extent)
        axes.append(Axis(np.diff(even_cuts(axis.extent, count))) if parts > 1 else axis)
    return tuple(axes)


def spread_layout(layout: Layout, distribution: Distribution, size: int) -> Layout:
    """The same tiles, packed in the buffers of ``size`` ranks."""
    if not callable(distribution):
        return _by_name(layout, distribution, size)
    tiles = layout.tiles()
    indices = map(tuple, tile_numbers(tiles, layout.tiling).tolist())
    owners = [_checked_owner(distribution(index), index, size) for index in indices]
    return with_blocks(layout, spread_blocks(tiles, np.array(owners, np.int64)))


def owner_function(distribution: Distribution, tiling: Tiling, size: int) -> Callable[[Any], int]:
    """The rank that a distribution gives each tile of a dense array, by its index."""
    if callable(distribution):
        return distribution
    blocks = spread_layout(dense_layout(tiling), distribution, size).blocks

    def owner(index: Sequence[int]) -> int:
        starts = (int(bounds_of(axis)[n]) for axis, n in zip(tiling, index, strict=True))
        element = blocks.cropped({n: (at, at + 1) for n, at in enumerate(starts)})
        return int(holders(element.offsets)[0])

    return owner


@lru_cache(maxsize=64)
def _by_name(layout: Layout, distribution: Any, size: int) -> Layout:
    name, grid = distribution if isinstance(distribution, tuple) else (distribution, None)
    pattern = layout.blocks.pattern
    if grid is not None and (len(grid) != len(layout.shape) or prod(grid) > size):
        raise InvalidError(
            f"the process grid {grid} needs one side for each of {len(layout.shape)} axes, "
            f"and can have at most {size} ranks"
        )
    if not len(pattern):
        owners = np.zeros(0, np.int64)
    elif name == "balanced" or (name is None and not pattern.is_full):
        pattern = layout.tiles()
        owners = by_weight(pattern, volumes(pattern.extents).astype(float), halves(pattern, size))
    else:
        pieces = [len(cuts_of(axis)) - 1 for axis in layout.tiling]
        grid = grid or process_grid(layout.shape, pieces, size)
        pattern, owners = (_cyclic if name == "cyclic" else _blocked)(layout, grid)
    return with_blocks(layout, spread_blocks(pattern, owners))


def _blocked(layout: Layout, grid: Sequence[int]) -> tuple[Pattern, Ints]:
    cuts = [
        sorted_union(nearest(cuts_of(axis), np.linspace(0, axis.extent, parts + 1)))
        for axis, parts in zip(layout.tiling, grid, strict=True)
    ]
    return grid_cells(layout.blocks.pattern, dict(enumerate(cuts)))


def _cyclic(layout: Layout, grid: Sequence[int]) -> tuple[Pattern, Ints]:
    tiles = layout.tiles()
    owners = np.zeros(len(tiles), np.int64)
    for numbers, parts in zip(tile_numbers(tiles, layout.tiling).T, grid, strict=True):
        owners = owners * parts + numbers % parts
    return tiles, owners


def _checked_owner(owner: Any, index: tuple[int, ...], size: int) -> int:
    rank = as_integer(owner, f"the owner of tile {index}")
    if not 0 <= rank < size:
        raise InvalidError(f"the distribution gives tile {index} to rank {rank}, of {size} ranks")
    return rank
