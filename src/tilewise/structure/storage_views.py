"""Views that special storages take of their own tensors."""

from dataclasses import dataclass

import numpy as np

from tilewise.structure.axis import Axis
from tilewise.structure.blocks import Blocks
from tilewise.structure.layout import Layout, interned
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import offsets_of, volumes
from tilewise.structure.views import View


@dataclass(frozen=True)
class MainDiagonal(View):
    """The vector of the elements ``[i, i, …]``, of an array whose axes are all the same."""

    def of(self, parent: Layout) -> Layout:
        return interned(parent.tiling[:1], True, parent.blocks.labelled([0] * len(parent.tiling)))


@dataclass(frozen=True)
class Stored(View):
    """The vector of all stored elements, of an array whose blocks are each contiguous."""

    def of(self, parent: Layout) -> Layout:
        sizes = volumes(parent.blocks.pattern.extents)
        pattern = Pattern((0,), (offsets_of(sizes),), np.arange(len(sizes))[:, None])
        blocks = Blocks(pattern, parent.blocks.offsets, np.ones_like(pattern.coords))
        return interned((Axis(sizes),), False, blocks)


@dataclass(frozen=True)
class AsDense(View):
    """A sparse array that stores every tile, as a dense one."""

    def of(self, parent: Layout) -> Layout:
        return interned(parent.tiling, False, parent.blocks)


@dataclass(frozen=True)
class Within(View):
    """The tiles that ``other`` stores too, on its axes. No block may end inside a tile."""

    other: Layout

    def of(self, parent: Layout) -> Layout:
        other = self.other
        common = parent.blocks.pattern.join(other.blocks.pattern)[0]
        sparse = parent.sparse or other.sparse
        return interned(other.tiling, sparse, parent.blocks.locate(common), other.rule)
