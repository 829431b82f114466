"""The tiles of one operand of a block-sparse product: which to pack, once each, and where.

Tiles that the micro-kernel can read well where they lie are not packed. It then reads whole
vectors and strips, past a ragged edge too, provided that this stays within the operand's span.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.cpu.contract.micro import Shape
from tilewise.compute.cpu.contract.pairs import Factor
from tilewise.compute.cpu.elementwise.boxes import Boxes
from tilewise.compute.cpu.machine import LINE
from tilewise.structure.rows import Ints
from tilewise.tables import Matrices
from tilewise.tables.contract import Span

_NEAR = 256  # bytes along k, beyond which a tile that is used often is worth packing
_OFTEN = 64  # rows or columns of the other operand
_SMALL = 128 << 10  # bytes of a tile that is fetched whole while earlier ones are multiplied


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


def place_factors(
    tiles: Matrices,
    size: int,
    shape: Shape,
    uses: NDArray[Any],
    start: int,
    room: int,
    span: Span | None,
    *,
    is_b: bool,
) -> Factors:
    """``tiles`` are (batch, rows of A or columns of B, k); each meets ``uses`` of the other's.

    Tiles that could be read in place are packed only while they fit in ``room`` elements.
    """
    batch, width, depth = tiles.extents.T
    strides = np.where(tiles.extents > 1, tiles.strides, [0, is_b, 0])
    reach = strides * (tiles.extents - 1)
    low = tiles.offsets + np.minimum(reach, 0).sum(axis=1)
    high = tiles.offsets + np.maximum(reach, 0).sum(axis=1)
    lowest, highest = span or (low.min(), high.max())
    beyond = strides[:, 1] * (-width % (shape.lanes if is_b else shape.rows // 2))
    packed = (low + beyond < lowest) | (high + beyond > highest)
    if is_b:
        packed |= strides[:, 1] != 1
    by_lane, by_k = abs(strides[:, 1:].T) * size
    scattered = (by_k > _NEAR) | ((by_lane > 4 * _NEAR) & (depth * size <= _NEAR))
    wanted = scattered & (uses >= _OFTEN) & ~packed
    sizes = batch * width * depth
    packed |= wanted & (np.cumsum(sizes * wanted) <= room - sizes @ packed)
    panel = panel_width(width, shape) if is_b else np.full_like(width, shape.rows)

    elements = sizes * packed
    # Large tiles start on a cache line; for small ones the gaps would outweigh the tiles.
    large, grain = elements * size >= 16 * LINE, LINE // size
    places = np.zeros_like(elements)
    for chosen, taken in ((large, elements + -elements % grain), (~large, elements)):
        start += -start % grain
        places[chosen] = start + np.cumsum(taken[chosen]) - taken[chosen]
        start += int(taken[chosen].sum())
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
        if chosen.any()
    ]
    whole = (batch == 1) & (packed | (high - low < width * depth))
    compact = np.average(whole & (width * depth * size <= _SMALL), weights=width * depth * uses)
    return Factors(records, packing, bool(compact > 0.5), start)


def _panels(tiles: Matrices, places: Ints, panel: Ints) -> Boxes:
    """The copy of each tile into whole panels and one shorter one, as (batch, panel, k, lane)."""
    (batch, width, depth), (by_batch, by_lane, by_k) = tiles.extents.T, tiles.strides.T
    whole, rest = np.divmod(width, panel)
    one, parts = np.ones_like(width), []
    for count, lanes, before in ((whole, panel, 0), (one, rest, whole * panel)):
        target = np.stack([width * depth, lanes * depth, lanes, one], axis=-1)
        source = np.stack([by_batch, lanes * by_lane, by_k, by_lane], axis=-1)
        parts.append(
            (
                np.stack([batch, count, depth, lanes], axis=-1),
                np.stack([places + before * depth, tiles.offsets + before * by_lane], axis=-1),
                np.stack([target, source], axis=-1),
            )
        )
    boxes = Boxes(*(np.concatenate(fields) for fields in zip(*parts, strict=True)))
    boxes = boxes.take(np.flatnonzero(boxes.sizes))
    if not boxes.has_stride(3, 1, 1):
        return boxes
    # A few source rows at a time, so that each is read as one stream.
    chunks = boxes.extents.copy()
    chunks[:, 2] = np.where(boxes.sizes > 2048, 16, chunks[:, 2])
    return boxes.cut(chunks)[0]
