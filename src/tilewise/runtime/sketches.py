"""Rough stand-ins for layouts, on which a template is worked out once for many of them."""

from functools import lru_cache
from math import log2, prod
from typing import NamedTuple

import numpy as np

from tilewise.structure.axis import make_tiling
from tilewise.structure.blocks import Blocks
from tilewise.structure.layout import Layout, dense_layout
from tilewise.structure.pattern import Pattern

_MOST_SKETCHED = 1 << 14  # boxes


class Sketch(NamedTuple):
    """As much of a layout as the order of three or more factors is chosen by."""

    shape: tuple[int, ...]
    tiles: tuple[int, ...] | None  # None if it is dense
    halvings: int  # of its density

    @lru_cache(maxsize=512)  # noqa: B019
    def stand_in(self) -> Layout:
        tiling = make_tiling(max(self.shape, default=1), self.shape)
        if self.tiles is None:
            return dense_layout(tiling)
        grid = tuple(map(min, self.tiles, self.shape))
        cuts = tuple(
            np.arange(n + 1) * extent // n for n, extent in zip(grid, self.shape, strict=True)
        )
        count = min(max(prod(grid) >> self.halvings, 1), _MOST_SKETCHED)
        coords = np.empty((count, len(grid)), np.int64)
        rest = np.arange(count) * (min(prod(grid), 1 << 48) // count)
        for column in reversed(range(len(grid))):
            rest, coords[:, column] = np.divmod(rest, grid[column])
        return Layout(tiling, True, Blocks.packed(Pattern(tuple(range(len(grid))), cuts, coords)))


@lru_cache(maxsize=4096)
def _rounded(number: int) -> int:
    return round(2 ** (round(2 * log2(number)) / 2))


def sketch_of(layout: Layout) -> Sketch:
    shape = tuple(map(_rounded, layout.shape))
    if not layout.sparse:
        return Sketch(shape, None, 0)
    tiles = tuple([1 << len(axis).bit_length() - 1 for axis in layout.tiling])
    return Sketch(shape, tiles, (prod(layout.shape) // layout.elements).bit_length() - 1)


def sketch_of_target(layout: Layout) -> Sketch:
    return Sketch(
        tuple(map(_rounded, layout.shape)), (1,) * len(layout.tiling) if layout.sparse else None, 0
    )


def rough_sketch(layout: Layout) -> Sketch:
    """Only its rank, and whether it is sparse."""
    rank = len(layout.tiling)
    return Sketch((2,) * rank, (1,) * rank if layout.sparse else None, 0)
