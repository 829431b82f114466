"""Cuts the streamed tensors of a product into panels, and staggers the ranks' turns with them."""

from itertools import pairwise
from math import ceil, prod
from typing import NamedTuple

import numpy as np

from tilewise.plan.distribute.assign import Assignment, Ranks
from tilewise.plan.distribute.meeting import LACKED, ROLES, Meeting
from tilewise.structure.partition import grid_cells, nearest
from tilewise.structure.pattern import common_cuts
from tilewise.structure.rows import Ints, sorted_union, spread

_MOST_PANELS = 256
# Two panels are being sent and received while one of them is merged.
_BUFFERS = 5
# Smaller panels are not worth their messages, nor shallower ones their passes over the pivot.
_LEAST_BYTES, _LEAST_DEPTH = 4 << 20, 1024
# The pairs of a sparse product make a pass each in any case, if they are at least this deep.
_DEEP_PAIR = 64
_FOR_OVERLAP = 8
_GOLDEN_RATIO = 0.6180339887


class Timetable(NamedTuple):
    turns: int
    panels: dict[int, Ints]  # of each box of the streamed tensors, counted within its layer
    lags: Ints  # the panel with which each rank begins


def panel_cuts(meeting: Meeting, assignment: Assignment, ranks: Ranks) -> dict[int, Ints]:
    """A grid, each cell of which is a panel of one layer, on the indices that the pivot lacks."""
    wanted = max(_to_fit(meeting, assignment, ranks), _to_overlap(meeting, assignment))
    wanted, layers = min(ranks.turns(wanted), _MOST_PANELS), assignment.layers
    cuts = {}
    for index, bounds in layers.cuts.items():
        cuts[index] = _cuts_within(meeting, index, bounds, wanted)
        wanted = ceil(wanted * layers.count / (len(cuts[index]) - 1))
    for index in meeting.groups[1 + LACKED[assignment.pivot]]:
        if wanted > 1 and index not in cuts:
            cuts[index] = _cuts_along(meeting, index, wanted)
            wanted = ceil(wanted / (len(cuts[index]) - 1))
    return cuts


def _to_fit(meeting: Meeting, assignment: Assignment, ranks: Ranks) -> int:
    """Scratch stays under the limit, and under twice a rank's share of the three tensors."""
    share = sum(nbytes.sum() for nbytes in meeting.nbytes) / ranks.size
    limit = ranks.scratch_limit / min(assignment.layers.count, 2)  # layers take the other half
    room = min(limit, max(2 * share, _BUFFERS * _LEAST_BYTES))
    # What arrives of a dense tensor is copied once more, to make one block of it; of a sparse
    # one, kernels pack a part into their workspace.
    copies = 3 if any(pattern.is_full for pattern in meeting.patterns[:2]) else 1.8
    if copies * assignment.streamed <= room:
        return 1
    return ceil(_BUFFERS * assignment.streamed / room)


def _to_overlap(meeting: Meeting, assignment: Assignment) -> int:
    by_size, by_depth = assignment.streamed // _LEAST_BYTES, assignment.depth // _LEAST_DEPTH
    lengths = meeting.lengths[LACKED[assignment.pivot]]
    if (
        not any(pattern.is_full for pattern in meeting.patterns[:2])
        and lengths.mean() >= _DEEP_PAIR
    ):
        by_depth = max(by_depth, len(lengths) // (2 * assignment.layers.count))
    return int(min(by_size, by_depth, _FOR_OVERLAP))


def _cuts_within(meeting: Meeting, index: int, layers: Ints, wanted: int) -> Ints:
    """Even panels of each layer, which end at the edges of tiles if there are many."""
    marks = np.concatenate(
        [np.linspace(*ends, wanted, endpoint=False) for ends in pairwise(layers)]
    )
    edges = common_cuts(meeting.patterns)[index]
    marks = nearest(edges, marks) if len(edges) > 2 * len(marks) else marks.astype(np.int64)
    return sorted_union(layers, marks)


def _cuts_along(meeting: Meeting, index: int, wanted: int) -> Ints:
    weights = np.zeros(1)
    for pattern, nbytes in zip(meeting.patterns, meeting.nbytes, strict=True):
        if index in pattern.indices:
            column = pattern.indices.index(index)
            cuts = pattern.cuts[column]
            weights = weights + np.bincount(pattern.coords[:, column], nbytes, len(cuts) - 1)
    shares = weights / np.sum(weights) * wanted
    if shares.max() <= 0.5:
        marks = np.interp(np.arange(1, wanted), np.append(0, shares.cumsum()), cuts)
        return sorted_union(cuts[[0, -1]], nearest(cuts, marks))
    # Long segments are kept apart, so that a panel of a dense tensor comes from one owner.
    pieces = np.ceil(shares - 0.01).astype(np.int64).clip(1, np.diff(cuts))
    segment, piece = spread(np.zeros_like(pieces), pieces)
    return sorted_union(
        cuts[segment] + np.diff(cuts)[segment] * piece // pieces[segment], cuts[-1:]
    )


def timetable(
    meeting: Meeting, assignment: Assignment, cuts: dict[int, Ints], size: int
) -> Timetable:
    """As in Cannon's algorithm, ranks that need the same boxes take them at different turns.

    So in each turn every owner sends about as much.
    """
    layers, cells = assignment.layers, prod(len(bounds) - 1 for bounds in cuts.values())
    panels = {
        role: grid_cells(meeting.patterns[role], cuts)[1]
        for role in ROLES
        if role != assignment.pivot
    }
    for index, bounds in layers.cuts.items():
        # The layers' index is the outermost, so each layer has a run of cells.
        starts = np.searchsorted(cuts[index], bounds) * (cells // (len(cuts[index]) - 1))
        panels = {role: p - starts[layers.of(meeting.patterns[role])] for role, p in panels.items()}
        # What a rank holds lies in any layer. These lags are even along any line of the grid.
        turns = int(np.diff(starts).max())
        lags = np.arange(size) // layers.count * _GOLDEN_RATIO % 1 * turns
        return Timetable(turns, panels, lags.astype(np.int64))
    numbers, held = _interleaved(meeting, panels, cells), np.zeros(size, np.int64)
    panels = {role: numbers[panel] for role, panel in panels.items()}
    for role, panel in panels.items():
        # The spare entry takes the boxes of a replicated tensor.
        first = np.full(size + 1, panel.max() + 1)
        np.minimum.at(first, meeting.holders[role], panel)
        held += first[:size]
    return Timetable(cells, panels, held)


def _interleaved(meeting: Meeting, panels: dict[int, Ints], cells: int) -> Ints:
    """Numbers under which panels from different owners alternate, so that traffic has no bursts."""
    owners = np.full((len(ROLES), cells), np.iinfo(np.int64).max)
    for role, panel in panels.items():
        np.minimum.at(owners[role], panel, meeting.holders[role])
    starts_run = np.append(True, (owners[:, 1:] != owners[:, :-1]).any(axis=0))
    place_in_run = np.arange(cells) - np.maximum.accumulate(np.arange(cells) * starts_run)
    return np.argsort(np.argsort(place_in_run, kind="stable"))
