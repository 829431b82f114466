"""What a table is cut into: jobs, each of which keeps one part of the output on the device."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilewise.dtypes import DType
from tilewise.structure.rows import Ints, volumes
from tilewise.tables import Placement, Table

MAX_PIECES = 4096
ALIGNMENT = 256  # of each region on the device


class TooFineError(Exception):
    """The table cannot be cut so finely."""


class Region(NamedTuple):
    """Boxes of a host buffer, which lie on the device one after another, each in C order."""

    dtype: DType
    extents: Ints  # (boxes, rank)
    place: Placement

    @property
    def nbytes(self) -> int:
        return int(volumes(self.extents).sum()) * self.dtype.itemsize


class Piece(NamedTuple):
    table: Table  # over the regions as they lie on the device
    inputs: tuple[Region, ...]


class Job(NamedTuple):
    """No two jobs of a table write the same element."""

    out: Region
    pieces: list[Piece]
    loads: bool = False  # whether the output's old values are needed


def region(dtype: DType, extents: Ints, place: Placement) -> tuple[Region, Placement]:
    """The elements of these boxes, and their places on the device.

    Axes keep the order that they have on the host, so that copies run along memory.
    """
    moves = (place.strides != 0) & (extents > 1)
    own, strides = np.where(moves, extents, 1), np.where(moves, place.strides, 0)
    order = np.argsort(-np.abs(strides).sum(axis=0), kind="stable")
    there = packed(own[:, order])
    steps = np.where(place.strides != 0, there.strides[:, np.argsort(order)], 0)
    here = Placement(place.offsets, strides[:, order])
    return Region(dtype, own[:, order], here), Placement(there.offsets, steps)


def packed(extents: Ints) -> Placement:
    spans = np.cumprod(extents[:, ::-1], axis=1)[:, ::-1]
    sizes = volumes(extents)
    return Placement(np.cumsum(sizes) - sizes, spans // extents)


def runs(sizes: Ints, budget: int) -> Iterator[slice]:
    """Consecutive items, as many at a time as fit the budget; each must fit alone."""
    ends, start = np.cumsum(sizes), 0
    if ends[-1] > budget * MAX_PIECES:
        raise TooFineError
    while start < len(sizes):
        stop = int(np.searchsorted(ends, ends[start] - sizes[start] + budget, side="right"))
        yield slice(start, stop)
        start = stop
