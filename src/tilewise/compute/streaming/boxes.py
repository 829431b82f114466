"""Cuts maps and reductions into jobs: large boxes are divided, and small ones go together."""

from typing import NamedTuple

import numpy as np

from tilewise.compute.samples import copying
from tilewise.compute.streaming.jobs import (
    MAX_PIECES,
    Job,
    Piece,
    TooFineError,
    packed,
    region,
    runs,
)
from tilewise.structure.rows import Ints, spread, volumes
from tilewise.tables import Map, Placement, Reduction
from tilewise.tables.build import make_map, make_reduction
from tilewise.tables.program import slot_types

# The bus sets the pace here, and small pieces keep it busy both ways.
_LARGEST_PIECE = 256 << 20


class _Boxes(NamedTuple):
    extents: Ints
    places: list[Placement]  # the output's, then the inputs'
    sizes: Ints  # bytes on the device

    def take(self, rows: Ints) -> "_Boxes":
        return _Boxes(self.extents[rows], [p.take(rows) for p in self.places], self.sizes[rows])


def map_jobs(table: Map, budget: int) -> list[Job]:
    budget = min(budget, _LARGEST_PIECE)
    boxes, jobs = _divided(table, budget), []
    for run in runs(boxes.sizes, budget):
        extents, places, _ = boxes.take(np.arange(run.start, run.stop))
        out, *inputs = (region(t, extents, p) for t, p in zip(_types(table), places, strict=True))
        piece = make_map(table.program, extents, out[1], [place for _, place in inputs])
        jobs.append(Job(out[0], [Piece(piece, tuple(part for part, _ in inputs))]))
    return jobs


def reduction_jobs(table: Reduction, budget: int) -> tuple[list[Job], Reduction | None]:
    """If some output spans several jobs, all write to a workspace, which the table then reduces."""
    budget = min(budget, _LARGEST_PIECE)
    boxes, kept, (dtype, *types) = _divided(table, budget), table.kept, _types(table)
    boxes = boxes.take(np.argsort(boxes.places[0].offsets, kind="stable"))
    cuts = list(runs(boxes.sizes, budget))
    starts_group = np.append(True, np.diff(boxes.places[0].offsets) != 0)
    starts_share = starts_group.copy()  # a share is the part of a group in one job
    starts_share[[run.start for run in cuts]] = True
    share_of, firsts = np.cumsum(starts_share) - 1, np.flatnonzero(starts_share)
    shapes, outs, last = boxes.extents[firsts], boxes.places[0].take(firsts), None
    shapes[:, kept:] = 1
    if len(firsts) > starts_group.sum():
        partial = packed(shapes)
        partial.strides[:, kept:] = 0
        last = make_reduction(table.op, copying(dtype), shapes, outs, [partial], kept)
        outs = partial
    jobs = []
    for run in cuts:
        extents, places, _ = boxes.take(np.arange(run.start, run.stop))
        shares, share = np.unique(share_of[run], return_inverse=True)
        out, there = region(dtype, shapes[shares], outs.take(shares))
        inputs = [region(t, extents, p) for t, p in zip(types, places[1:], strict=True)]
        piece = make_reduction(
            table.op, table.program, extents, there.take(share), [p for _, p in inputs], kept
        )
        jobs.append(Job(out, [Piece(piece, tuple(part for part, _ in inputs))]))
    return jobs, last


def _types(table: Map | Reduction) -> list[np.dtype[np.generic]]:
    return [table.program[-1].dtype, *slot_types(table.program, "input")]


def _sizes(table: Map | Reduction, extents: Ints, places: list[Placement]) -> Ints:
    sizes = np.zeros(len(extents), np.int64)
    for dtype, place in zip(_types(table), places, strict=True):
        sizes += volumes(np.where(place.strides != 0, extents, 1)) * dtype.itemsize
    return sizes


def _divided(table: Map | Reduction, budget: int) -> _Boxes:
    """The same elements in boxes that each fit the budget."""
    extents, places = table.extents, [table.out, *table.inputs]
    edges = extents.max(axis=0)
    while _sizes(table, np.minimum(extents, edges), places).max() > budget:
        if edges.max() == 1:
            raise TooFineError
        edges[edges.argmax()] -= edges.max() // 2
    counts = -(-extents // edges)
    if (totals := volumes(counts)).sum() > len(extents) + 4 * MAX_PIECES:
        raise TooFineError
    rows, number = spread(np.zeros_like(totals), totals)
    starts = number[:, None] // packed(counts).strides[rows] % counts[rows] * edges
    extents = np.minimum(edges, extents[rows] - starts)
    places = [
        Placement(offsets[rows] + (starts * strides[rows]).sum(axis=1), strides[rows])
        for offsets, strides in places
    ]
    return _Boxes(extents, places, _sizes(table, extents, places))
