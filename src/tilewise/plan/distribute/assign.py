"""Chooses by cost which rank multiplies each pair of boxes.

One tensor, the *pivot*, is dealt out; a pair goes to the rank that has its box of the pivot, and
the other two tensors stream past. C as the pivot is SUMMA. A pivot that stays with its owners
costs no traffic. One that is dealt afresh is cut along the batch and its two directions, and if it
is cut along one direction only, the tensor that lacks that direction is replicated.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from tilewise.plan.distribute.meeting import DIRECTIONS, ROLES, C, Meeting
from tilewise.structure.distribution import Distribution
from tilewise.structure.owners import EVERYONE
from tilewise.structure.partition import Weights, divided
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints, distinct, find_keys

# What the messages and copies of dealing the pivot afresh cost at the least, in bytes sent.
_LATENCY = 2**17
# A new deal is tried only if it could save this share of the time.
_WORTHWHILE = 0.05
_HOPELESS = 4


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
    workers: Ints
    name: str
    cost: float  # of the slowest rank, in flops
    streamed: float  # the most bytes of the other two tensors that pass through a rank's scratch
    depth: float  # the mean length of the work behind an element of the pivot, in flops


def assign(meeting: Meeting, ranks: Ranks) -> Assignment:
    flops = [meeting.flops(role) for role in ROLES]
    options = [
        _costed(meeting, role, flops[role], meeting.holders[role], ranks)
        for role in reversed(ROLES)
        if meeting.holders[role][0] != EVERYONE
    ]
    best = min(options, key=lambda option: option.cost)
    traffic, role, counts = min(_grids(meeting, ranks.size), key=lambda grid: grid[0])
    least = flops[C].sum() / prod(counts) + ranks.flops_per_byte * (traffic + _LATENCY)
    # A pivot that moves is packed, received and merged in one go.
    too_large = 3 * meeting.nbytes[role].sum() / prod(counts) > ranks.scratch_limit / 2
    if too_large or least > (1 - _WORTHWHILE) * best.cost:
        return best
    return min(best, _afresh(meeting, role, counts, flops[role], ranks), key=lambda o: o.cost)


def _groups_of(meeting: Meeting, role: int) -> list[tuple[int, ...]]:
    return [meeting.groups.batch, *(meeting.groups[1 + d] for d in DIRECTIONS[role])]


def _grids(meeting: Meeting, size: int) -> Iterator[tuple[float, int, tuple[int, int, int]]]:
    """Each pivot and process grid, after the bytes that a rank would move if all were dense."""
    shape = meeting.job.a.shape | meeting.job.b.shape
    totals = [
        0.0 if owners[0] == EVERYONE else float(nbytes.sum())
        for owners, nbytes in zip(meeting.holders, meeting.nbytes, strict=True)
    ]
    divisors = [n for n in range(1, size + 1) if size % n == 0]
    for role in reversed(ROLES):
        extents = [prod(shape[i] for i in group) for group in _groups_of(meeting, role)]
        first, second = (totals[_sharing(role, direction)] for direction in DIRECTIONS[role])
        for batch in divisors:
            for down in (n for n in divisors if size // batch % n == 0):
                wanted = (batch, down, size // batch // down)
                b, d, a = map(min, wanted, extents)
                # Ranks that are left idle weigh more than any saving in traffic.
                idle = (size / (b * d * a) - 1) * sum(totals)
                yield (totals[role] / (d * a) + first / d + second / a) / b + idle, role, (b, d, a)


def _sharing(role: int, direction: int) -> int:
    """The other tensor that lies along a direction."""
    return next(other for other in ROLES if other != role and direction in DIRECTIONS[other])


def _afresh(
    meeting: Meeting, role: int, counts: tuple[int, int, int], flops: Weights, ranks: Ranks
) -> Assignment:
    pattern, busy = meeting.patterns[role], flops > 0
    sections = list(zip(_groups_of(meeting, role), counts, strict=True))
    own_cuts = dict(zip(pattern.indices, pattern.cuts, strict=True))
    boxes, workers = divided(pattern.take(busy), flops[busy], sections, own_cuts)
    finer = Meeting.of(meeting.job, dict(zip(boxes.indices, boxes.cuts, strict=True)))
    workers = workers[boxes.find(finer.patterns[role])]
    return _costed(finer, role, finer.flops(role), workers, ranks)


def _costed(
    meeting: Meeting, pivot: int, flops: Weights, workers: Ints, ranks: Ranks
) -> Assignment:
    """Traffic is an upper bound: a rank is taken to need whole rows of the streamed tensors."""
    size, busy = ranks.size, flops > 0
    workers, owners = workers[busy], meeting.holders[pivot][busy]
    moves = meeting.nbytes[pivot][busy] * ((owners != workers) & (owners != EVERYONE))
    at_workers = np.bincount(workers, moves, size)
    at_owners = np.bincount(owners.clip(min=0), moves, size)
    streamed, fan_out = np.zeros(size), {}
    for direction in DIRECTIONS[pivot]:
        other = _sharing(pivot, direction)
        owners, nbytes = meeting.holders[other], meeting.nbytes[other]
        segments, count = meeting.segments[other][direction], len(meeting.lengths[direction])
        needs = meeting.segments[pivot][direction][busy] * size + workers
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
    loads = np.bincount(workers, flops[busy])
    cost = float(loads.max() + ranks.flops_per_byte * traffic)
    boxes = meeting.patterns[pivot].take(busy)
    name = _name(pivot, fan_out, int(np.count_nonzero(loads)), bool(moves.any()))
    depth = float(flops.sum() / boxes.elements)
    return Assignment(pivot, boxes, workers, name, cost, streamed.max(), depth)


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
