"""Axes that carry spin and irrep as charges, and arrays of the tiles that conserve them.

A *label* is a number: 8 for each β electron, plus the three bits of the irrep.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import product
from typing import TypeVar

import numpy as np

import tilewise as tw
from tilewise.chem.hamiltonian import Floats, Indices
from tilewise.chem.host import in_threads

BETA = 8
_SHARES = 16
SPATIAL, WITH_SPIN = "Z2xZ2xZ2", "U1xZ2xZ2xZ2"
_Labels = TypeVar("_Labels", int, Indices)


def pair_labels(p: _Labels, q: _Labels) -> _Labels:
    return (p // BETA + q // BETA) * BETA + (p ^ q) % BETA


def negated(labels: Indices) -> Indices:
    return labels % BETA - labels // BETA * BETA


def counted(labels: Indices) -> dict[int, int]:
    """How many have each label."""
    return dict(zip(*(x.tolist() for x in np.unique(labels, return_counts=True)), strict=True))


def combined(first: dict[int, int], second: dict[int, int]) -> dict[int, int]:
    """The same for the pairs of one of each."""
    counts: Counter[int] = Counter()
    for x, y in product(first, second):
        counts[pair_labels(x, y)] += first[x] * second[y]
    return counts


def runs(values: Indices) -> Indices:
    """Where each run of equal values starts, and then their number."""
    return np.append(np.flatnonzero(np.diff(values, prepend=-1)), len(values))


def axis_of(labels: Indices, edge: int, group: str | None) -> tw.Axis:
    """For sorted labels: each run of them in even tiles of at most ``edge``."""
    parts = np.split(labels, runs(labels)[1:-1])
    tiles = [tile for part in parts for tile in np.array_split(part, -(-len(part) // edge) or 1)]
    if not len(labels):
        return tw.Axis(map(len, tiles))
    return labelled_axis(list(map(len, tiles)), [int(tile[0]) for tile in tiles], group)


def labelled_axis(sizes: Sequence[int], labels: Sequence[int], group: str | None) -> tw.Axis:
    charges = [_charge(label, group) for label in labels] if group else None
    return tw.Axis(sizes, charges=charges, group=group)


def shared_axis(labels: Indices, edge: int, group: str | None) -> tw.Axis:
    """As ``axis_of``, in enough tiles for ranks to share evenly if that costs nothing.

    Without charges it does not, since all the tiles of a rank are one block.
    """
    if not group and tw.world().size > 1:
        edge = min(edge, -(-len(labels) // _SHARES) or 1)
    return axis_of(labels, edge, group)


def rule_of(axes: Sequence[tw.Axis], signs: Sequence[int], label: int) -> tw.Rule | None:
    group = axes[-1].group
    return tw.Rule(signs, _charge(label, group)) if group else None


def sampled(
    values: Callable[..., Floats], axes: Sequence[tw.Axis], signs: Sequence[int], irrep: int = 0
) -> tw.Array:
    """The array of ``values(i, j, …)`` where its charges add up, with ``signs``, to ``irrep``.

    The positions are arrays that broadcast together, so that look-ups in them cost little.
    """

    def box(*positions: Indices) -> Floats:
        out = np.empty(positions[0].shape)
        longest = int(np.argmax(out.shape))

        def fill(rows: range) -> None:
            where = (*[slice(None)] * longest, slice(rows.start, rows.stop))
            out[where] = values(*(_unbroadcast(p[where]) for p in positions))

        in_threads(fill, out.shape[longest], out.size // max(1, out.shape[longest]))
        return out

    shape = [axis.extent for axis in axes]
    rule = rule_of(axes, signs, irrep)
    return tw.from_function(box, shape, float, tiles=axes, rule=rule, local=True)


def from_matrix(matrix: Floats, rows: tw.Axis, columns: tw.Axis, irrep: int = 0) -> tw.Array:
    """The part of a one-body operator that has this irrep."""
    return sampled(lambda p, q: matrix[p, q], (rows, columns), (1, -1), irrep)


def _charge(label: int, group: str) -> tuple[int, ...]:
    bits = (label & 1, label >> 1 & 1, label >> 2 & 1)
    return bits if group == SPATIAL else (label // BETA, *bits)


def _unbroadcast(positions: Indices) -> Indices:
    return positions[tuple(slice(None if stride else 1) for stride in positions.strides)]
