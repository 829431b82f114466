"""The tiles of one operand of a block-sparse product: which to pack, once each, and where.

Tiles that the micro-kernel can read well where they lie are not packed.
"""

from functools import cache
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.cpu.contract.micro import Shape
from tilewise.compute.cpu.contract.pairs import Factor
from tilewise.compute.cpu.elementwise.boxes import Boxes
from tilewise.compute.cpu.machine import LINE
from tilewise.structure.rows import Ints
from tilewise.tables import Matrices

_NEAR = 256  # bytes along k, beyond which a tile that is used often is worth packing
_OFTEN = 64  # rows or columns of the other operand
_SMALL = 128 << 10  # bytes of a tile that is fetched whole while earlier ones are multiplied
_ONES = np.ones(3, np.int64)  # a product with it is the quickest sum along so short an axis


class Factors(NamedTuple):
    records: Factor
    packing: list[Boxes]  # copies into the workspace
    compact: bool  # whether most tiles are small, and read from contiguous memory
    end: int  # elements of workspace taken so far


def has_gaps(matrices: Matrices, axis: int) -> NDArray[np.bool_]:
    """Which stacks are not contiguous along an axis."""
    gaps: NDArray[np.bool_] = (matrices.strides[:, axis] != 1) & (matrices.extents[:, axis] > 1)
    return gaps


def panel_width(columns: Ints, shape: Shape) -> Ints:
    """Four vectors run faster as two and two than as three and one."""
    return np.where(-(-columns // shape.lanes) == 4, 2 * shape.lanes, shape.columns)


def strip_height(rows: Ints, shape: Shape) -> Ints:
    """A few rows are shared evenly among their strips, so that none is too low to be fast."""
    return _even_strips(shape.rows).take(rows, mode="clip")


@cache
def _even_strips(most: int) -> Ints:
    return np.array([1, *(ceil(rows / ceil(rows / most)) for rows in range(1, 4 * most + 1))])


def place_factors(
    tiles: Matrices,
    size: int,
    shape: Shape,
    uses: NDArray[Any],
    start: int,
    room: int,
    *,
    is_b: bool,
) -> Factors:
    """``tiles`` are (batch, rows of A or columns of B, k); each meets ``uses`` of the other's.

    Tiles that could be read in place are packed only while they fit in ``room`` elements.
    """
    batch, width, depth = tiles.extents.T
    strides = tiles.strides * (tiles.extents > 1)
    if is_b:
        strides[width == 1, 1] = 1
    packed = (strides[:, 1] != 1) & is_b
    by_lane, by_k = abs(strides[:, 1:].T) * size
    scattered = (by_k > _NEAR) | ((by_lane > 4 * _NEAR) & (depth * size <= _NEAR))
    wanted = scattered & (uses >= _OFTEN) & ~packed
    sizes = batch * width * depth
    packed |= wanted & ((sizes * wanted).cumsum() <= room - sizes @ packed)
    panel = panel_width(width, shape) if is_b else strip_height(width, shape)

    elements = sizes * packed
    # Large tiles start on a cache line; for small ones the gaps would outweigh the tiles.
    large, grain = elements * size >= 16 * LINE, LINE // size
    places = 0 * elements
    for chosen, taken in ((large, elements + -elements % grain), (~large, elements)):
        start, taken = start + -start % grain, taken * chosen
        ends = taken.cumsum()
        places += (ends - taken + start) * chosen
        start += int(ends[-1])
    records = Factor(
        packed=packed,
        offset=np.where(packed, places, tiles.offsets) * size,
        batch=np.where(packed & (batch > 1), width * depth, strides[:, 0]) * size,
        depth=depth,
        advance=np.where(packed, depth, strides[:, 1]) * size,
        step=np.where(packed, panel, strides[:, 2]) * size,
        last_step=np.where(packed, (width - 1) % panel + 1, strides[:, 2]) * size,
        lane=np.where(packed, 1, strides[:, 1]) * size,
    )
    # One copy for each direction in which tiles are contiguous, so that each is vectorised.
    direction = has_gaps(tiles, 1) * (1 + has_gaps(tiles, 2))
    packing = [
        _panels(Matrices(*(field[chosen] for field in tiles)), places[chosen], panel[chosen])
        for chosen in (packed & (direction == each) for each in range(3))
        if np.count_nonzero(chosen)
    ]
    whole = (batch == 1) & (packed | (abs(strides) * (tiles.extents - 1) @ _ONES < width * depth))
    weights = width * depth * uses.astype(float)
    compact = weights[whole & (width * depth * size <= _SMALL)].sum() > weights.sum() / 2
    return Factors(records, packing, bool(compact), start)


def _panels(tiles: Matrices, places: Ints, panel: Ints) -> Boxes:
    """The copy of each tile into whole panels and one shorter one, as (batch, panel, k, lane)."""
    (batch, width, depth), (by_batch, by_lane, by_k) = tiles.extents.T, tiles.strides.T
    whole, rest = np.divmod(width, panel)
    one, zero, area = 0 * width + 1, 0 * width, width * depth
    parts = [
        [
            *(batch, count, depth, lanes),
            *(places + before * depth, tiles.offsets + before * by_lane),
            *(area, by_batch, lanes * depth, lanes * by_lane, lanes, by_k, one, by_lane),
        ]
        for count, lanes, before in ((whole, panel, zero), (one, rest, whole * panel))
    ]
    table = np.concatenate(np.array(parts), axis=1).T[np.concatenate([whole, rest]) > 0]
    boxes = Boxes(table[:, :4], table[:, 4:6], table[:, 6:].reshape(-1, 4, 2))
    if not boxes.has_stride(3, 1, 1):
        return boxes
    # A few source rows at a time, so that each is read as one stream.
    chunks = boxes.extents.copy()
    chunks[:, 2] = np.where(boxes.sizes > 2048, 16, chunks[:, 2])
    return boxes.cut(chunks)[0]
