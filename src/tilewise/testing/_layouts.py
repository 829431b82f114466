"""Seeded arrangements of strided boxes in a buffer.

Layouts come in four styles:

=============  ================================================================================
``packed``     row-major in the order given, with no gaps
``padded``     the same order, with gaps between rows and an offset
``permuted``   no gaps, but the axes in a random order
``wild``       random order, gaps, steps, reversed axes and, in inputs, zero strides
=============  ================================================================================

Tiles have two more: ``ragged``, where each has a wild layout of its own, and ``windows``, where
they are parts of one dense array.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tilewise.dtypes import DType
from tilewise.testing._data import Draw, Rng, Shape, Values, pick

STYLES = ("packed", "padded", "permuted", "wild")
TILE_STYLES = (*STYLES, "ragged", "windows")
# Extents on both sides of the usual vector widths and register blocks.
EDGES = (1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 23, 24, 25, 31, 32, 33, 48, 63, 64, 65)
POISON = 0xFF  # as bytes, a NaN in every floating type

Edges: TypeAlias = Sequence[Sequence[int]]  # for each axis, the sizes of its tiles


class Box(NamedTuple):
    offset: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Operand:
    """Strided boxes in a buffer of ``size`` elements."""

    dtype: DType
    size: int
    boxes: list[Box]

    def views(self, flat: Values) -> list[Values]:
        item = flat.itemsize
        return [
            np.ndarray(extents, flat.dtype, flat, offset * item, [s * item for s in strides])
            for offset, extents, strides in self.boxes
        ]

    def poisoned(self) -> Values:
        poison = 1 if self.dtype.kind == "b" else POISON
        return np.full(self.size * self.dtype.itemsize, poison, np.uint8).view(self.dtype)

    def filled(self, rng: Rng, values: Draw) -> Values:
        flat = self.poisoned()
        for view in self.views(flat):
            view[...] = values(rng, self.dtype, view.shape)
        return flat


def random_extents(rng: Rng, rank: int, most: int, edges: Sequence[int] = EDGES) -> tuple[int, ...]:
    """``rank`` extents whose product is at most ``most``."""
    extents: list[int] = []
    for left in range(rank, 0, -1):
        room = max(most / prod(extents) / 2 ** (left - 1), 1)
        extents.append(pick(rng, [edge for edge in edges if edge <= room]))
    return tuple(int(extent) for extent in rng.permutation(extents))


def lay_out(
    rng: Rng,
    dtype: DTypeLike,
    shapes: Sequence[Shape],
    style: str,
    *,
    output: bool = False,
    alike: bool = True,
) -> Operand:
    """Boxes one after another in a buffer; unless ``alike``, each has an arrangement of its own."""
    boxes, end = [], 0
    gaps = style in ("padded", "wild")
    arrangement = _arrangement(rng, len(shapes[0]), style, output)
    for shape in shapes:
        strides, span = [0] * len(shape), 1
        offset = end = end + (int(rng.integers(4)) if gaps else 0)
        for axis, step, gap in arrangement:
            strides[axis] = step * span
            offset += max(0, -step * span * (shape[axis] - 1))
            span = span * shape[axis] * abs(step) + gap if step else span
        boxes.append(Box(offset, tuple(shape), tuple(strides)))
        end += span
        if not alike:
            arrangement = _arrangement(rng, len(shape), style, output)
    return Operand(np.dtype(dtype), end, boxes)


def _arrangement(rng: Rng, rank: int, style: str, output: bool) -> list[tuple[int, int, int]]:
    """Each axis, fastest first, with its step and the gap that follows it."""
    order = rng.permutation(rank) if style in ("permuted", "wild") else range(rank)[::-1]
    steps = (1, 1, 1, 1, -1, -1, 2, 1 if output else 0) if style == "wild" else (1,)
    gaps = {"padded": (0, 1, 2, 4), "wild": (0, 0, 0, 1, 3)}.get(style, (0,))
    # Steps and gaps multiply, so at a high rank only the fastest axes have them.
    return [
        (axis, pick(rng, steps), pick(rng, gaps)) if n < 4 else (axis, pick(rng, steps[:6]), 0)
        for n, axis in enumerate(order)
    ]


def windows(whole: Operand, cuts: Sequence[Sequence[tuple[int, int]]]) -> Operand:
    """The boxes of a one-box operand between the given ``(start, extent)`` on each axis."""
    ((offset, _, strides),) = whole.boxes
    boxes = [
        Box(
            offset + sum(start * s for (start, _), s in zip(cut, strides, strict=True)),
            tuple(extent for _, extent in cut),
            strides,
        )
        for cut in cuts
    ]
    return Operand(whole.dtype, whole.size, boxes)


def spans(edges: Sequence[int]) -> list[tuple[int, int]]:
    """The ``(start, extent)`` of each tile on an axis."""
    return [(sum(edges[:n]), edge) for n, edge in enumerate(edges)]


def store_tiles(
    rng: Rng, dtype: DType, tiles: Values, edges: Edges, style: str, output: bool
) -> Operand:
    """Storage for the tiles at the given coordinates of a grid."""
    axes = [spans(list(axis)) for axis in edges]
    cuts = [[axis[n] for axis, n in zip(axes, tile, strict=True)] for tile in tiles]
    if style == "windows":
        shape = [sum(axis) for axis in edges]
        return windows(lay_out(rng, dtype, [shape], pick(rng, STYLES), output=output), cuts)
    shapes = [[extent for _, extent in cut] for cut in cuts]
    if style == "ragged":
        return lay_out(rng, dtype, shapes, "wild", output=output, alike=False)
    return lay_out(rng, dtype, shapes, style, output=output)
