"""Chooses the tile with which ``tiles.cu`` covers boxes."""

from dataclasses import dataclass, replace
from math import prod

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.cuda.boxes import Boxes, enumerate_pieces, power_above, power_below
from tilewise.compute.cuda.formula import THREADS, Schedule
from tilewise.compute.cuda.grouping import (
    RUN_BYTES,
    SECTOR_BYTES,
    group_axes,
    interleave_axes,
    staged_inputs,
)
from tilewise.tables.elementwise import Ints

_TILE_BYTES = 16 << 10  # of all inputs together
_LEAST_AREA, _MOST_AREA = 512, 4096
_STATIC_SHARED_BYTES = 44 << 10
_SAMPLE = 256  # boxes by which the shape of a tile is chosen
_LEAST_FILL, _LEAST_SIZE = 0.3, 1024  # of a box that is worth tiling
_WORTH_A_KERNEL = 1.9  # times fewer blocks
_WIDEST_EDGE, _SKEWED_ROW_BYTES = 128, 512
_MOST_SKEW_GROWTH = (1.5, 1.15)  # in the number of tiles: of one box, and of many


@dataclass(frozen=True)
class Tiling:
    boxes: Boxes
    shape: tuple[int, int]
    staged: tuple[int, ...]
    skew: int = 0  # elements by which tiles overlap along X, as ``tiles.cu`` explains
    common: bool = False  # whether it is one of the few variants that serve most boxes well

    @property
    def counts(self) -> Ints:
        """Tiles in each box."""
        edge_x, edge_y = self.shape
        across = -(-(self.boxes.sizes_x + self.skew) // (edge_x - self.skew))
        return across * -(-self.boxes.sizes_y // edge_y)

    @property
    def shared_bytes(self) -> int:
        (edge_x, edge_y), sizes = self.shape, self.boxes.itemsizes
        stages = sum(edge_y * (edge_x * sizes[k] + max(sizes[k], 4)) for k in self.staged)
        return stages + 8 * len(sizes) * (edge_x + edge_y)

    def fills(self, sizes: Ints) -> NDArray[np.bool_]:
        """Which boxes, given their sizes without padding, keep enough threads busy."""
        return (sizes >= _LEAST_FILL * prod(self.shape) * self.counts) & (sizes >= _LEAST_SIZE)

    def take(self, rows: NDArray[np.bool_]) -> "Tiling":
        return replace(self, boxes=self.boxes.take(rows))

    def schedule(self, **more: str) -> Schedule:
        boxes, (edge_x, edge_y), counts = self.boxes, self.shape, self.counts
        direct = [k for k in range(len(boxes.itemsizes)) if k not in self.staged]
        most = edge_x * edge_y // THREADS
        width = 1 if self.skew else min(boxes.pack_width(0, direct), edge_x, most)
        width_y = 1
        if self.staged and not boxes.guards and not self.common:
            width_y = min(boxes.pack_width(boxes.rank_x, self.staged), edge_y, most)
        macros: dict[str, str | int] = {
            "TILE_X": edge_x,
            "TILE_Y": edge_y,
            "WIDTH_Y": width_y,
            "SKEW": self.skew,
            # Frees enough registers to keep all the loads of a transposition in flight.
            "LEAST_BLOCKS": 4 if len(self.staged) == 1 else 0,
            **more,
        }
        kind = "skewed " if self.skew else ""
        detail = f"{kind}{edge_x}×{edge_y} tiles, {len(self.staged)} turned in shared memory"
        return Schedule(
            "tiles",
            detail,
            int(counts.sum()),
            lambda: enumerate_pieces(counts),
            width,
            macros,
            staged=self.staged,
        )


def plan_tiling(boxes: Boxes, common: bool = False) -> Tiling | None:
    """A tiling of boxes of rank 2 or more, or None if its operands overfill shared memory."""
    staged = staged_inputs(boxes)
    lead = staged[0] if staged else max(boxes.inputs, key=boxes.footprint, default=0)
    typical = power_above(np.average(boxes.sizes, weights=boxes.sizes))
    area = min(power_below(_TILE_BYTES / boxes.loaded_bytes), typical, _MOST_AREA)
    fastest = list(dict.fromkeys(boxes.axes_by_speed(k)[0] for k in staged))
    if len(fastest) > 1:
        shape = (max(area // 64, 16), 64)
        options = [Tiling(interleave_axes(boxes, lead, fastest[:3]), shape, staged)]
    else:
        boxes = group_axes(boxes, lead, fastest)
        area = max(area, _LEAST_AREA)
        if common:
            plain = _common_tiling(boxes, area, staged)
        else:
            shape = _choose_shape(boxes, area, boxes.itemsizes[lead], bool(staged))
            plain = Tiling(boxes, shape, staged)
        options = [_on_sectors(plain), plain]
    return next((t for t in options if t.shared_bytes <= _STATIC_SHARED_BYTES), None)


def _common_tiling(boxes: Boxes, area: int, staged: tuple[int, ...]) -> Tiling:
    """The usual tile. Short elements keep all lanes busy, so idle ones call for another shape."""
    edges = (_sector_edge(boxes), *(32, area // 16) * (boxes.itemsizes[0] < 8))
    best, *others = (Tiling(boxes, (x, area // x), staged, common=True) for x in edges)
    for other in others:
        if _WORTH_A_KERNEL * other.counts.sum() <= best.counts.sum():
            best = other
    return best


def _choose_shape(boxes: Boxes, area: int, itemsize: int, turned: bool) -> tuple[int, int]:
    sample = np.append(np.arange(0, len(boxes), -(-len(boxes) // _SAMPLE)), boxes.largest)
    size_x, size_y = boxes.sizes_x[sample], boxes.sizes_y[sample]
    # Runs that are long in every operand gain nothing from a tile that is deep along Y.
    deep = turned or boxes.extents[boxes.largest, 0] * itemsize < RUN_BYTES

    def cost(shape: tuple[int, int]) -> float:
        edge_x, edge_y = shape
        tiles = -(-size_x // edge_x) * -(-size_y // edge_y)
        # Cutting a run costs about one more sector, and decoding a tile grows with its edges.
        cuts = (edge_x < size_x) / edge_x + deep * (edge_y < size_y) / edge_y
        return float(tiles @ (1 + cuts * SECTOR_BYTES / itemsize + sum(shape) / area))

    edges = sorted({4, 16, 32, 64, area // 16, area // 4}, reverse=True)
    return min(((edge, area // edge) for edge in edges), key=cost)


def _sector_edge(boxes: Boxes) -> int:
    """An edge along X beside which one sector is little."""
    return min(_SKEWED_ROW_BYTES // boxes.itemsizes[0], _WIDEST_EDGE)


def _on_sectors(plain: Tiling) -> Tiling:
    """A tiling that writes whole sectors where ``plain`` would not, if there is a good one."""
    boxes, area = plain.boxes, prod(plain.shape)
    sector, rank_x = SECTOR_BYTES // boxes.itemsizes[0], boxes.rank_x
    extents, strides = boxes.extents[boxes.largest], boxes.strides[0, boxes.largest]
    contiguous = (strides == np.cumprod(extents) // extents)[:rank_x].all()
    straddles = (boxes.starts[0] % sector).any() or (strides[rank_x:] % sector).any()
    if (boxes.aligned and not straddles) or not contiguous:
        return plain
    most = plain.counts.sum() * _MOST_SKEW_GROWTH[len(boxes) > 1]
    edge_x = _sector_edge(boxes)
    for edge in (max(edge_x, plain.shape[0]), edge_x // 2)[: 2 - plain.common]:
        skewed = replace(plain, shape=(edge, area // edge), skew=sector)
        if skewed.counts.sum() <= most:
            return skewed
    return plain
