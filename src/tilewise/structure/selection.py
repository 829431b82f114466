"""Which elements of an axis an index picks, as runs that each lie in one tile."""

from dataclasses import dataclass

import numpy as np

from tilewise.structure.axis import Axis, bounds_of, cuts_of, sub_axis
from tilewise.structure.blocks import Blocks
from tilewise.structure.lazy import cached_property
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints, match_keys, offsets_of


@dataclass(frozen=True, eq=False)
class Runs:
    """Run ``n`` is the elements ``starts[n] + step * arange(counts[n])`` of ``source``, and is one
    tile of the selection. None is empty."""

    source: Axis
    starts: Ints
    counts: Ints
    step: int = 1

    @staticmethod
    def of_range(axis: Axis, chosen: range) -> "Runs":
        step = chosen.step if len(chosen) > 1 else 1
        first = chosen[0] if chosen else 0
        # How many of the chosen elements come before each bound, in the direction of travel.
        ahead = cuts_of(axis) - first if step > 0 else first + 1 - cuts_of(axis)[::-1]
        before = np.clip(-(-ahead // abs(step)), 0, len(chosen))
        counts = np.diff(before)
        return Runs(axis, first + step * before[:-1][counts > 0], counts[counts > 0], step)

    @staticmethod
    def of_list(axis: Axis, chosen: Ints) -> "Runs":
        tiles = np.searchsorted(cuts_of(axis), chosen, side="right")
        begins = np.ones(len(chosen), bool)
        begins[1:] = (np.diff(chosen) != 1) | (np.diff(tiles) != 0)
        return Runs(axis, chosen[begins], np.diff(np.flatnonzero(begins), append=len(chosen)))

    @cached_property
    def tiles(self) -> Ints:
        """The number of the source's tile that holds each run."""
        return np.searchsorted(bounds_of(self.source), self.starts, side="right") - 1

    @cached_property
    def segments(self) -> Ints:
        """Like ``tiles``, but counting only the tiles that hold elements."""
        return np.searchsorted(cuts_of(self.source), self.starts, side="right") - 1

    @property
    def covered(self) -> Ints:
        """The segments of which one run picks every element."""
        whole = self.counts == np.diff(cuts_of(self.source))[self.segments]
        return np.asarray(self.segments[whole])

    @property
    def axis(self) -> Axis:
        source = self.source
        if self.counts.sum() == source.extent and np.array_equal(self.starts, cuts_of(source)[:-1]):
            return source
        if not len(self.counts):
            return sub_axis(source, [0], np.array([0]))
        return sub_axis(source, self.tiles, self.counts)

    def pick(self, blocks: Blocks, column: int) -> Blocks:
        """These elements along one axis. Runs that follow each other in a block stay one block."""
        pattern, starts = blocks.pattern, self.starts
        holder = np.searchsorted(pattern.cuts[column], starts, side="right") - 1
        begins = np.ones(len(starts), bool)
        follows = starts[1:] == (starts + self.step * self.counts)[:-1]
        begins[1:] = ~follows | (holder[1:] != holder[:-1])
        cuts = list(pattern.cuts)
        shift = (starts - cuts[column][holder])[begins]
        cuts[column] = offsets_of(self.counts)[np.append(begins, True)]
        rows, segments = match_keys(pattern.coords[:, column], holder[begins])
        coords, strides = pattern.coords[rows], blocks.strides[rows]
        offsets = blocks.offsets[rows] + shift[segments] * strides[:, column]
        coords[:, column] = segments
        strides[:, column] *= self.step
        return Blocks(Pattern(pattern.indices, tuple(cuts), coords), offsets, strides)
