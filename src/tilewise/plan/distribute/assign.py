"""Chooses by cost which rank multiplies each pair of boxes.

One tensor, the *pivot*, is dealt out; a pair goes to the rank that has its box of the pivot, and
the other two tensors stream past. C as the pivot is SUMMA. A pivot that stays with its owners
costs no traffic. One that is dealt afresh is cut along the batch and its two directions, and if it
is cut along one direction only, the tensor that lacks that direction is replicated.

Where memory allows, the grid has a third dimension. The direction that the pivot lacks is cut into
c *layers*, each with a grid of its own and a copy of the pivot, or partial sums of it. The streamed
traffic of a rank falls by √c, as in Solomonik and Demmel's 2.5D algorithm.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from math import prod
from typing import NamedTuple

import numpy as np

from tilewise.plan.distribute.meeting import DIRECTIONS, LACKED, ROLES, C, Layers, Meeting
from tilewise.structure.distribution import Distribution
from tilewise.structure.owners import EVERYONE
from tilewise.structure.partition import Weights, divided, nearest
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints, distinct, find_keys, sorted_union

# What the messages and copies of dealing the pivot afresh cost at the least, in bytes sent.
_LATENCY = 2**17
# A new deal is tried only if it could save this share of the time.
_WORTHWHILE = 0.05
_HOPELESS = 4
# Layers cost memory and a sum that hides behind nothing, so they must cut traffic to this share.
_LAYERED_TRAFFIC = 0.75
# A pivot that moves is packed, received and merged in one go.
_PIVOT_COPIES = 3
# A cut between layers moves by up to this share of one to meet the edge of a tile.
_SNAP = 0.02


@dataclass(frozen=True)
class Ranks:
    """What a plan knows of the ranks."""

    rank: int
    size: int
    distribution: Distribution = None  # of a new result
    scratch_limit: int = 2**62
    flops_per_byte: float = 32.0  # that a rank computes in the time in which it sends a byte
    most_turns: int = 1024  # rounds of a map, or panels of a product, in one slice

    def turns(self, wanted: int) -> int:
        """If far more are wanted than allowed, the plan will not fit, and one shows that sooner."""
        return 1 if wanted > _HOPELESS * self.most_turns else min(wanted, self.most_turns)


class Assignment(NamedTuple):
    pivot: int
    boxes: Pattern  # those of the pivot that have work
    workers: Ints  # of each box in the first layer; in each further one, the next rank
    layers: Layers
    name: str
    cost: float  # of the slowest rank, in flops
    streamed: float  # the most bytes of the other two tensors that pass through a rank's scratch
    depth: float  # the mean length of a rank's work behind an element of the pivot, in flops


class _Grid(NamedTuple):
    traffic: float  # the bytes that a rank would move if all were dense
    pivot: int
    counts: tuple[int, int, int]  # of the parts along the batch and the pivot's two directions
    layers: int


def assign(meeting: Meeting, ranks: Ranks) -> Assignment:
    flops = [meeting.flops(role) for role in ROLES]
    options = [
        _costed(meeting, role, flops[role][None], meeting.holders[role], Layers(), ranks)
        for role in reversed(ROLES)
        if meeting.holders[role][0] != EVERYONE
    ]
    best = min(options, key=lambda option: option.cost)
    for grid in _promising_grids(meeting, ranks):
        share = flops[C].sum() / (prod(grid.counts) * grid.layers)
        if (
            share + ranks.flops_per_byte * (grid.traffic + _LATENCY)
            <= (1 - _WORTHWHILE) * best.cost
        ):
            best = min(best, _afresh(meeting, grid, flops, ranks), key=lambda option: option.cost)
    return best


def _promising_grids(meeting: Meeting, ranks: Ranks) -> list[_Grid]:
    """The flat grid with the least traffic, and a layered one with much less, if they fit."""
    totals = [nbytes.sum() for nbytes in meeting.nbytes]

    def fits(grid: _Grid) -> bool:
        return bool(
            _PIVOT_COPIES * totals[grid.pivot] / prod(grid.counts) <= ranks.scratch_limit / 2
        )

    grids = sorted(_grids(meeting, ranks.size), key=lambda grid: grid.traffic)
    flat = next(grid for grid in grids if grid.layers == 1)
    layered = (g for g in grids if g.traffic < _LAYERED_TRAFFIC * flat.traffic and fits(g))
    return [*filter(fits, [flat]), *islice(layered, 1)]


def _groups_of(meeting: Meeting, role: int) -> list[tuple[int, ...]]:
    return [meeting.groups.batch, *(meeting.groups[1 + d] for d in DIRECTIONS[role])]


def _grids(meeting: Meeting, size: int) -> Iterator[_Grid]:
    shape = meeting.job.a.shape | meeting.job.b.shape
    totals = [
        0.0 if owners[0] == EVERYONE else float(nbytes.sum())
        for owners, nbytes in zip(meeting.holders, meeting.nbytes, strict=True)
    ]
    divisors = [n for n in range(1, size + 1) if size % n == 0]
    for role in reversed(ROLES):
        extents = [prod(shape[i] for i in group) for group in _groups_of(meeting, role)]
        first, second = (totals[_sharing(role, direction)] for direction in DIRECTIONS[role])
        longest = max((shape[i] for i in meeting.groups[1 + LACKED[role]]), default=1)
        for layers in (n for n in divisors if n <= longest):
            for batch in (n for n in divisors if size // layers % n == 0):
                plane = size // layers // batch
                for down in (n for n in divisors if plane % n == 0):
                    b, d, a = map(min, (batch, down, plane // down), extents)
                    # Ranks that are left idle weigh more than any saving in traffic.
                    idle = (size / (b * d * a * layers) - 1) * sum(totals)
                    traffic = (totals[role] / (d * a) + (first / d + second / a) / layers) / b
                    yield _Grid(traffic + idle, role, (b, d, a), layers)


def _sharing(role: int, direction: int) -> int:
    """The other tensor that lies along a direction."""
    return next(other for other in ROLES if other != role and direction in DIRECTIONS[other])


def _afresh(meeting: Meeting, grid: _Grid, flops: list[Weights], ranks: Ranks) -> Assignment:
    role, layers = grid.pivot, _layers(meeting, grid, flops)
    pattern, busy = meeting.patterns[role], flops[role] > 0
    sections = list(zip(_groups_of(meeting, role), grid.counts, strict=True))
    own_cuts = dict(zip(pattern.indices, pattern.cuts, strict=True))
    boxes, workers = divided(pattern.take(busy), flops[role][busy], sections, own_cuts)
    finer = Meeting.of(meeting.job, layers.cuts | dict(zip(boxes.indices, boxes.cuts, strict=True)))
    workers = workers[boxes.find(finer.patterns[role])] * layers.count
    return _costed(finer, role, finer.flops_by_layer(role, layers), workers, layers, ranks)


def _layers(meeting: Meeting, grid: _Grid, flops: list[Weights]) -> Layers:
    """Of equal work, along the longest index that the pivot lacks."""
    if grid.layers == 1:
        return Layers()
    streamed = _sharing(grid.pivot, DIRECTIONS[grid.pivot][0])
    pattern = meeting.patterns[streamed]
    index = max(meeting.groups[1 + LACKED[grid.pivot]], key=pattern.shape.__getitem__)
    (column,) = pattern.columns([index])
    cuts = pattern.cuts[column]
    work = np.bincount(pattern.coords[:, column], flops[streamed], len(cuts) - 1).cumsum()
    marks = np.interp(np.arange(1, grid.layers) * work[-1] / grid.layers, np.append(0, work), cuts)
    near = nearest(cuts, marks)
    marks = np.where(abs(near - marks) <= _SNAP * cuts[-1] / grid.layers, near, marks.round())
    return Layers({index: sorted_union(cuts[[0, -1]], marks.astype(np.int64))})


def _costed(
    meeting: Meeting, pivot: int, flops: Weights, firsts: Ints, layers: Layers, ranks: Ranks
) -> Assignment:
    """``flops`` has a row for each layer, and ``firsts`` are the workers in the first.

    Traffic is an upper bound: a rank is taken to need whole rows of the streamed tensors.
    """
    size, (layer, busy) = ranks.size, np.nonzero(flops)
    workers, owners = firsts[busy] + layer, meeting.holders[pivot][busy]
    moves = meeting.nbytes[pivot][busy] * ((owners != workers) & (owners != EVERYONE))
    at_workers = np.bincount(workers, moves, size)
    at_owners = np.bincount(owners.clip(min=0), moves, size)
    streamed, fan_out = np.zeros(size), {}
    for direction in DIRECTIONS[pivot]:
        other = _sharing(pivot, direction)
        owners, nbytes = meeting.holders[other], meeting.nbytes[other]
        count = len(meeting.lengths[direction]) * layers.count
        segments = meeting.segments[other][direction] * layers.count
        segments += layers.of(meeting.patterns[other])
        needs = (meeting.segments[pivot][direction][busy] * layers.count + layer) * size + workers
        needs = needs[distinct(needs)[0]]
        rows, users = np.divmod(needs, size)
        copies = np.bincount(rows, minlength=count)[segments]
        fan_out[other] = round(float(np.average(copies[copies > 0], weights=nbytes[copies > 0])))
        if owners[0] == EVERYONE:
            continue
        read = np.bincount(users, np.bincount(segments, nbytes, count)[rows], size)
        at_home = find_keys(needs, segments * size + owners) >= 0
        stays = np.bincount(owners, nbytes * at_home, size)
        at_workers += read - stays
        at_owners += np.bincount(owners, nbytes * copies, size) - stays
        streamed += read * (read > stays)
    traffic = max(at_workers.max(), at_owners.max()) + _LATENCY * moves.any()
    loads = np.bincount(workers, flops[layer, busy])
    cost = float(loads.max() + ranks.flops_per_byte * traffic)
    worked = np.asarray(flops.any(axis=0))
    boxes = meeting.patterns[pivot].take(worked)
    name = _name(pivot, fan_out, int(np.count_nonzero(loads)) // layers.count, bool(moves.any()))
    name += f" of {layers.count} layers" * (layers.count > 1)
    depth = float(flops.sum() / boxes.elements / layers.count)
    return Assignment(pivot, boxes, firsts[worked], layers, name, cost, streamed.max(), depth)


def _name(pivot: int, fan_out: dict[int, int], workers: int, moves: bool) -> str:
    """``fan_out`` tells to how many ranks a box of each streamed tensor matters."""
    factor, to_all = (
        ("the first factor", "the second factor"),
        max(fan_out, key=fan_out.__getitem__),
    )
    if fan_out[to_all] == 1:
        name = "the batch is split" if workers > 1 else "one rank multiplies"
    elif fan_out[to_all] == workers:
        name = "the sum is split" if to_all == C else f"{factor[to_all]} is replicated"
    else:
        name = "SUMMA" if pivot == C else f"{factor[pivot]} stays in place"
    return f"{name}, on a new grid" if moves else name
