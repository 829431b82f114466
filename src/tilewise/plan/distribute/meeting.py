"""A product's three tensors as sparse matrices of boxes, with the rank that holds each box."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.plan.pair import Entries, list_pairs
from tilewise.plan.product import Multiplication
from tilewise.structure.lazy import cached_property
from tilewise.structure.owners import holders
from tilewise.structure.partition import Weights, grid_cells
from tilewise.structure.pattern import Pattern, common_cuts
from tilewise.structure.products import Groups, number_segments
from tilewise.structure.rows import Ints, find_keys, sorted_union, volumes

A, B, C = ROLES = range(3)
ROWS, COLUMNS, INNER = range(3)
# The two directions along which each tensor lies, and the third, which it lacks.
DIRECTIONS = ((ROWS, INNER), (INNER, COLUMNS), (ROWS, COLUMNS))
LACKED = (COLUMNS, ROWS, INNER)
# Up to this many along each direction, dense matrices of boxes are quicker than sparse ones.
_FEW_SEGMENTS = 256


@dataclass(frozen=True, eq=False)
class Layers:
    """The third dimension of a process grid: slabs along one index that the pivot lacks."""

    cuts: dict[int, Ints] = field(default_factory=dict)  # empty for a flat grid

    @property
    def count(self) -> int:
        return prod(len(cuts) - 1 for cuts in self.cuts.values())

    def of(self, pattern: Pattern) -> Ints:
        """The layer of each box of a streamed tensor."""
        return grid_cells(pattern, self.cuts)[1] if self.cuts else np.zeros(len(pattern), np.int64)


@dataclass(frozen=True, eq=False)
class Meeting:
    job: Multiplication
    groups: Groups
    patterns: list[Pattern]  # on one grid
    holders: list[Ints]
    segments: list[dict[int, Ints]]  # for each tensor and direction, the segment of each box
    lengths: list[Ints]  # of the segments of each direction, the batch apart
    survivors: Pattern | None  # the pairs that screening left

    @staticmethod
    def of(job: Multiplication, extra_cuts: Mapping[int, Ints]) -> "Meeting":
        node, tensors = job.product, (job.a, job.b, job.out)
        groups = Groups.of(tuple(job.a.shape), tuple(job.b.shape), node.summed)
        screened = [] if node.pairs is None else [node.pairs]
        cuts = common_cuts([*(tensor.pattern for tensor in tensors), node.pattern, *screened])
        cuts |= {index: sorted_union(cuts[index], new) for index, new in extra_cuts.items()}
        result = node.pattern.arranged(job.out.shape)
        patterns = [p.regrid(cuts)[0] for p in (job.a.pattern, job.b.pattern, result)]
        segments: list[dict[int, Ints]] = [{}, {}, {}]
        lengths = []
        for direction, group in enumerate(groups[1:]):
            roles = [role for role in ROLES if direction in DIRECTIONS[role]]
            found, ids = number_segments([patterns[role] for role in roles], groups.batch + group)
            lengths.append(volumes(found.extents[:, len(groups.batch) :]))
            for role, numbers in zip(roles, ids, strict=True):
                segments[role][direction] = numbers
        owners = [
            holders(t.blocks.locate(p).offsets) for t, p in zip(tensors, patterns, strict=True)
        ]
        survivors = screened[0].regrid(cuts)[0] if screened else None
        return Meeting(job, groups, patterns, owners, segments, lengths, survivors)

    @cached_property
    def nbytes(self) -> list[Weights]:
        """Of each box."""
        tensors = (self.job.a, self.job.b, self.job.out)
        return [
            volumes(pattern.extents).astype(float) * tensor.dtype.itemsize
            for pattern, tensor in zip(self.patterns, tensors, strict=True)
        ]

    def flops(self, role: int) -> Weights:
        """Of the pairs in which each box of one tensor takes part."""
        per_term = 8.0 if self.job.out.dtype.kind == "c" else 2.0
        return per_term * volumes(self.patterns[role].extents) * self._depths(role)

    def flops_by_layer(self, pivot: int, layers: Layers) -> Weights:
        """The same, with a row for each layer."""
        along = LACKED[pivot]
        layer = np.zeros_like(self.lengths[along])
        for role in (role for role in ROLES if role != pivot):
            layer[self.segments[role][along]] = layers.of(self.patterns[role])
        rows = []
        for number in range(layers.count):
            lengths = list(self.lengths)
            lengths[along] = lengths[along] * (layer == number)
            rows.append(replace(self, lengths=lengths).flops(pivot))
        return np.array(rows)

    def pairs(self, role: int, chosen: NDArray[np.bool_]) -> list[Ints]:
        """The boxes of A, B and C in each pair that has one of the chosen boxes of a tensor."""
        if self.survivors is not None:
            kept = chosen[self._surviving[role]]
            return [boxes[kept] for boxes in self._surviving]
        rows, entries = [], []
        for other in ROLES:
            kept = chosen
            if other != role:
                (shared,) = self.segments[role].keys() & self.segments[other].keys()
                used = np.zeros(len(self.lengths[shared]), bool)
                used[self.segments[role][shared][chosen]] = True
                kept = used[self.segments[other][shared]]
            order = self._orders[other]
            rows.append(order[kept[order]])
            entries.append(Entries(*(self.segments[other][d][rows[-1]] for d in DIRECTIONS[other])))
        if not all(map(len, rows)):
            return [np.zeros(0, np.int64)] * 3
        pairs = list_pairs(*entries)
        return [rows[A][pairs.a], rows[B][pairs.b], np.repeat(rows[C], np.diff(pairs.first))]

    @cached_property
    def _surviving(self) -> list[Ints]:
        assert self.survivors is not None
        return [pattern.find(self.survivors) for pattern in self.patterns]

    @cached_property
    def _orders(self) -> list[Ints]:
        return [np.argsort(self._keys(role), kind="stable") for role in ROLES]

    def _keys(self, role: int) -> Ints:
        first, second = DIRECTIONS[role]
        return self.segments[role][first] * len(self.lengths[second]) + self.segments[role][second]

    def _depths(self, role: int) -> Weights:
        """For each box, the length that its pairs have along the direction that it lacks."""
        along, count = LACKED[role], len(self.patterns[role])
        others = [other for other in ROLES if other != role]
        if self.survivors is not None:
            lengths = self.lengths[along][self.segments[others[0]][along]]
            pairs = self._surviving
            return np.bincount(pairs[role], lengths[pairs[others[0]]], count).astype(float)
        if role != C and not self.job.product.regions:
            # With no mask, a box meets every box of the other factor at its inner position.
            partner = self.segments[others[0]]
            lengths = self.lengths[along][partner[along]]
            totals = np.bincount(partner[INNER], lengths, len(self.lengths[INNER]))
            return totals[self.segments[role][INNER]].astype(float)
        left, right = (self._matrix(direction, along) for direction in DIRECTIONS[role])
        rows, columns = (self.segments[role][direction] for direction in DIRECTIONS[role])
        # The entries are whole numbers, so no order of summing changes a bit.
        met = (left * self.lengths[along]) @ right.T
        if isinstance(met, np.ndarray):
            return np.asarray(met[rows, columns])
        met = met.tocoo()
        found = find_keys(met.row.astype(np.int64) * met.shape[1] + met.col, self._keys(role))
        return np.append(met.data, 0.0)[found]

    def _matrix(self, down: int, across: int) -> Any:
        """Ones where a tensor has boxes."""
        (boxes,) = (s for s in self.segments if s.keys() == {down, across})
        shape, places = (
            (len(self.lengths[down]), len(self.lengths[across])),
            (boxes[down], boxes[across]),
        )
        if max(map(len, self.lengths)) <= _FEW_SEGMENTS:
            matrix = np.zeros(shape)
            matrix[places] = 1
            return matrix
        from scipy.sparse import csr_array

        return csr_array((np.ones(len(places[0])), places), shape)
