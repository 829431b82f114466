"""Which elements a nested array has, and their shapes.

That is a pattern too: along an inner index, an element of extent ``n`` is the box from ``n`` to
``n + 1``. The shapes of a product are then a join, and those of a sum a union.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewise.structure.axis import MAX_EXTENT, Axis, Tiling, cuts_of, make_tiling
from tilewise.structure.blocks import Blocks
from tilewise.structure.layout import Layout, interned, sparse_layout
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints, digest_of

# The length of an inner index in such a pattern.
EXTENTS = MAX_EXTENT + 1


@dataclass(frozen=True)
class Shapes:
    pattern: Pattern = field(compare=False)  # over the outer axes, then the inner
    outer: int  # how many axes are outer
    digest: bytes

    @staticmethod
    def of(pattern: Pattern, outer: int) -> "Shapes":
        own = Pattern(tuple(range(len(pattern.indices))), pattern.cuts, pattern.coords).coarsened()
        return Shapes(own, outer, digest_of([*own.cuts, own.coords]))

    @staticmethod
    def listed(table: Ints, shape: Sequence[int]) -> "Shapes":
        """From a row for each element: its position, then its extents."""
        lengths = [*shape, *[EXTENTS] * (table.shape[1] - len(shape))]
        return Shapes.of(points(table, dict(enumerate(lengths))), len(shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.pattern.shape.values())[: self.outer]

    @property
    def inner(self) -> int:
        return len(self.pattern.indices) - self.outer

    def table(self) -> Ints:
        """The inverse of ``listed``, sorted."""
        units = {n: np.arange(extent + 1) for n, extent in enumerate(self.shape)}
        return self.pattern.regrid(units)[0].project(self.pattern.indices)[0].starts

    def extents(self, axis: int) -> Ints:
        """Those that occur along an inner axis, rising."""
        column = self.outer + axis
        return self.pattern.cuts[column][np.unique(self.pattern.coords[:, column])]

    def at(self, position: Sequence[int]) -> tuple[int, ...] | None:
        found = self.pattern.inside({n: (i, i + 1) for n, i in enumerate(position)})
        return tuple(found.starts[0, self.outer :].tolist()) if len(found) else None

    def layout(self, inner: Tiling | None = None) -> Layout:
        """Of a packed tensor that holds these elements, on its own inner axes or on wider ones."""
        if inner is None:
            inner = tuple(Axis(self.extents(axis)) for axis in range(self.inner))
        tiles = as_tiles(self.pattern, dict(enumerate(inner, self.outer)))
        return sparse_layout((*make_tiling(1, self.shape), *inner), tiles)


def points(table: Ints, shape: Mapping[int, int]) -> Pattern:
    """A box of one element for each row."""
    columns = list(zip(table.T, shape.values(), strict=True))
    cuts = tuple(np.unique(np.concatenate([[0, n], column, column + 1])) for column, n in columns)
    coords = np.empty_like(table)
    for number, own in enumerate(cuts):
        coords[:, number] = np.searchsorted(own, table[:, number])
    return Pattern(tuple(shape), cuts, coords)


def as_tiles(shapes: Pattern, inner: Mapping[int, Axis]) -> Pattern:
    """The tiles that hold the elements of a pattern of shapes; an empty element has none."""
    return _on_axes(shapes, shapes.starts, inner)[0]


def regridded(layout: Layout, inner: Tiling) -> Layout:
    """A nested array's tensor, where it lies, on other inner axes that have all its extents."""
    blocks, outer = layout.blocks, len(layout.tiling) - len(inner)
    if layout.tiling[outer:] == inner:
        return layout
    pattern, rows = _on_axes(blocks.pattern, blocks.pattern.extents, dict(enumerate(inner, outer)))
    moved = Blocks(pattern, blocks.offsets[rows], blocks.strides[rows])
    return interned((*layout.tiling[:outer], *inner), True, moved)


def _on_axes(pattern: Pattern, extents: Ints, inner: Mapping[int, Axis]) -> tuple[Pattern, Ints]:
    columns = {n: inner[index] for n, index in enumerate(pattern.indices) if index in inner}
    rows = np.flatnonzero(extents[:, list(columns)].all(axis=1))
    cuts, coords = list(pattern.cuts), pattern.coords[rows]
    for column, axis in columns.items():
        cuts[column] = cuts_of(axis)
        coords[:, column] = np.searchsorted(np.diff(cuts[column]), extents[rows, column])
    return Pattern(pattern.indices, tuple(cuts), coords), rows
