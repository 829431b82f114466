"""Cuts the indices of generated operands into windows, so that their slabs fit in memory."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewise.errors import TooLargeError
from tilewise.structure.axis import Axis, cuts_of
from tilewise.structure.blocks import UNUSED
from tilewise.structure.layout import Layout
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints, sorted_union

# Larger slabs gain no speed, and the function's own temporaries are often several times its result.
_DEFAULT_SLAB_BYTES = 2**30

Window: TypeAlias = dict[int, range]


class Use(NamedTuple):
    """A generated operand in a statement."""

    layout: Layout  # of the tiles that are needed
    labels: tuple[int, ...]
    itemsize: int
    whole: frozenset[int]
    most_bytes: int | None

    def slab_bytes(self, cuts: Mapping[int, Ints]) -> int:
        """The size of its largest slab as a dense box, which is always made of whole tiles."""
        edges = []
        for label, tiles in zip(self.labels, map(cuts_of, self.layout.tiling), strict=True):
            own = cuts.get(label, tiles[[0, -1]])
            starts = tiles[np.searchsorted(tiles, own[:-1], side="right") - 1]
            edges.append(int((tiles[np.searchsorted(tiles, own[1:])] - starts).max(initial=0)))
        return prod(edges) * self.itemsize


@dataclass(frozen=True, eq=False)
class Slabs:
    axes: dict[int, Axis]  # of the indices that are cut
    cuts: dict[int, Ints]
    spare_bytes: int  # of the memory limit

    def windows(self, free: Collection[int], factors: Sequence[Use]) -> Iterator[Window]:
        """At least one, and only those in which all of ``factors`` store something. Windows with
        the same part of the ``free`` indices follow each other."""
        order = sorted(self.cuts, key=lambda index: index not in free)
        shape = {index: self.axes[index].extent for index in order}
        grid = Pattern.full(shape)
        for use in factors:
            stored = use.layout.blocks.labelled(use.labels).pattern
            shadow = stored.project(index for index in stored.indices if index in shape)[0]
            grid = grid.join(shadow.regrid(self.cuts)[0].project(shadow.indices)[0])[0]
        grid = grid.regrid(self.cuts)[0].project(order)[0]
        for row in grid.coords.tolist() or [[0] * len(order)]:
            yield {i: range(*self.cuts[i][n : n + 2]) for i, n in zip(order, row, strict=True)}


def cut(uses: Sequence[Use], free: Collection[int], limit: int) -> Slabs:
    """The fewest slabs, within a factor of two, that leave half of ``limit`` for scratch."""
    asked = [use.most_bytes for use in uses]
    budget = min(limit // 2, *(_DEFAULT_SLAB_BYTES if size is None else size for size in asked))
    axes: dict[int, Axis] = {}
    for use in reversed(uses):
        axes.update(zip(use.labels, use.layout.tiling, strict=True))
    uncut = {UNUSED, *(use.labels[axis] for use in uses for axis in use.whole)}
    cuts = {index: cuts_of(axis)[[0, -1]] for index, axis in axes.items() if index not in uncut}
    counts = dict.fromkeys(cuts, 1)
    while (nbytes := sum(use.slab_bytes(cuts) for use in uses)) > budget:
        # Long windows keep the products efficient, and those of a free index need no adding up.
        weights = {
            index: int(np.diff(own).max()) * (4 if index in free else 1)
            for index, own in cuts.items()
            if len(own) < len(cuts_of(axes[index]))
        }
        if not weights:
            break
        index = max(weights, key=weights.__getitem__)
        counts[index] *= 2
        cuts[index] = _even_cuts(cuts_of(axes[index]), counts[index])
    if nbytes > limit:
        raise TooLargeError(
            f"the smallest slabs of the generated operands take {nbytes:,} bytes, but memory_limit "
            f"is {limit:,}; give them smaller tiles, or fewer axes in `whole`"
        )
    cuts = {index: own for index, own in cuts.items() if len(own) > 2}
    return Slabs({index: axes[index] for index in cuts}, cuts, limit - nbytes)


def _even_cuts(tiles: Ints, count: int) -> Ints:
    if count >= len(tiles) - 1:
        return tiles
    return sorted_union(tiles[np.searchsorted(tiles, np.linspace(0, tiles[-1], count + 1))])
