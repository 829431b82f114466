"""Cuts the streamed tensors of a product into panels, and staggers the ranks' turns with them."""

from math import ceil

import numpy as np

from tilewise.plan.distribute.assign import Assignment, Ranks
from tilewise.plan.distribute.meeting import LACKED, ROLES, Meeting
from tilewise.structure.partition import grid_cells, nearest
from tilewise.structure.rows import Ints, sorted_union, spread

_MOST_PANELS = 256
# Two panels are being sent and received while one of them is merged.
_BUFFERS = 5
# Smaller panels are not worth their messages, nor shallower ones their passes over the pivot.
_LEAST_BYTES, _LEAST_DEPTH = 4 << 20, 1024
_FOR_OVERLAP = 4


def panel_cuts(meeting: Meeting, assignment: Assignment, ranks: Ranks) -> dict[int, Ints]:
    """A grid, each cell of which is a panel, on the indices that the pivot lacks."""
    wanted = max(_to_fit(meeting, assignment, ranks), _to_overlap(assignment))
    wanted = min(ranks.turns(wanted), _MOST_PANELS)
    cuts = {}
    for index in meeting.groups[1 + LACKED[assignment.pivot]]:
        if wanted > 1:
            cuts[index] = _cuts_along(meeting, index, wanted)
            wanted = ceil(wanted / (len(cuts[index]) - 1))
    return cuts


def _to_fit(meeting: Meeting, assignment: Assignment, ranks: Ranks) -> int:
    """Scratch stays under the limit, and under twice a rank's share of the three tensors."""
    share = sum(nbytes.sum() for nbytes in meeting.nbytes) / ranks.size
    room = min(ranks.scratch_limit, max(2 * share, _BUFFERS * _LEAST_BYTES))
    # What arrives of a dense tensor is copied once more, to make one block of it; of a sparse
    # one, kernels pack a part into their workspace.
    copies = 3 if any(pattern.is_full for pattern in meeting.patterns[:2]) else 1.8
    if copies * assignment.streamed <= room:
        return 1
    return ceil(_BUFFERS * assignment.streamed / room)


def _to_overlap(assignment: Assignment) -> int:
    by_size, by_depth = assignment.streamed // _LEAST_BYTES, assignment.depth // _LEAST_DEPTH
    return int(min(by_size, by_depth, _FOR_OVERLAP))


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


def panels_and_lags(
    meeting: Meeting, pivot: int, cuts: dict[int, Ints], size: int
) -> tuple[dict[int, Ints], Ints]:
    """The panel of each box of the streamed tensors, and the panel with which each rank begins.

    As in Cannon's algorithm, ranks that need the same boxes take them at different turns, so that
    in each turn every owner sends about as much.
    """
    panels, lags = {}, np.zeros(size, np.int64)
    for role in (role for role in ROLES if role != pivot):
        panels[role] = grid_cells(meeting.patterns[role], cuts)[1]
        # The spare entry takes the boxes of a replicated tensor.
        first = np.full(size + 1, panels[role].max() + 1)
        np.minimum.at(first, meeting.holders[role], panels[role])
        lags += first[:size]
    return panels, lags
