"""A sparse tensor with an index on each axis, and the algebra of such tensors."""

from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.backend import Backend
from tilewise.dtypes import BOOL, DType
from tilewise.runtime.tensor import Tensor
from tilewise.storage.compressed import values as dense
from tilewise.storage.compressed.indices import Indices, Runs
from tilewise.storage.compressed.points import (
    ROWS_PER_ENTRY,
    Axes,
    Picked,
    Points,
    grouped,
    keys_of,
)
from tilewise.structure.blocks import UNUSED
from tilewise.structure.rows import Ints
from tilewise.tensors import convert


class Entries(NamedTuple):
    points: Points
    indices: tuple[int, ...]
    values: Tensor  # a packed vector, which nobody writes to

    @staticmethod
    def of(points: Points, values: Tensor) -> "Entries":
        """With the axes' numbers as indices."""
        return Entries(points, tuple(range(len(points.shape))), values)

    @property
    def backend(self) -> Backend:
        return self.values.backend

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """If the indices are the numbers of the axes."""
        return tuple(
            [extent for _, extent in sorted(zip(self.indices, self.points.shape, strict=True))]
        )

    def axes(self, indices: Sequence[int]) -> Axes:
        return tuple(map(self.indices.index, indices))

    def typed(self, dtype: DType) -> "Entries":
        return Entries(self.points, self.indices, dense.typed(self.values, dtype))

    def ordered(self, indices: Sequence[int]) -> "Entries":
        if (order := tuple(indices)) == self.indices:
            return self
        return self._picked(self.points.permuted(self.axes(order)), order)

    def order_with(self, front: Collection[int]) -> tuple[int, ...]:
        return tuple(sorted(self.indices, key=lambda index: index not in front))

    def leading(self, indices: Collection[int]) -> "Entries":
        """With those of these indices that it has in front."""
        return self.ordered(self.order_with(indices))

    def extended(self, extents: Mapping[int, int]) -> "Entries":
        """Broadcast along those of these indices that it lacks."""
        if not (new := tuple(index for index in extents if index not in self.indices)):
            return self
        repeated = self.points.extended(tuple(extents[index] for index in new))
        return self._picked(repeated, self.indices + new)

    def where(self, chosen: NDArray[np.bool_]) -> "Entries":
        if chosen.all():
            return self
        picks = np.flatnonzero(chosen)
        points = Points(self.points.shape, self.points.keys[picks])
        return self._picked(Picked(points, Indices(picks, len(chosen))), self.indices)

    def pruned(self) -> "Entries":
        """Without the entries that are zero."""
        return self.where(convert.to_numpy(dense.typed(self.values, BOOL)))

    def labelled(self, labels: Sequence[int]) -> "Entries":
        """With ``labels[n]`` for index ``n``. A repeated label takes a diagonal."""
        names, points = [labels[index] for index in self.indices], self.points
        if UNUSED not in names and len(set(names)) == len(names):
            return Entries(points, tuple(names), self.values)
        firsts = tuple(map(names.index, names))
        kept = tuple(n for n, first in enumerate(firsts) if n == first and names[n] != UNUSED)

        def diagonal() -> Picked:
            agree = [points.coordinates(n) == points.coordinates(m) for n, m in enumerate(firsts)]
            picks = np.flatnonzero(np.all(agree, axis=0))
            keys = points.keys_over(kept)[picks]
            return Picked(Points(points.extents(kept), keys), Indices(picks, len(points)))

        picked = points.remember(("diagonal", firsts, kept), diagonal)
        return self._picked(picked, tuple(names[n] for n in kept))

    def at(self, points: Points, indices: Sequence[int]) -> Tensor:
        """The values, or zeros, at points whose indices include all of this tensor's."""
        own = self.ordered([index for index in indices if index in self.indices])
        _, hits, found = points.joined(own.points, tuple(map(indices.index, own.indices)))
        return dense.scattered(dense.gathered(own.values, found), hits, len(points))

    def summed(self, indices: Collection[int]) -> "Entries":
        kept = tuple(index for index in self.indices if index not in indices)
        if kept == self.indices:
            return self
        size = prod(self.points.extents(axes := self.axes(kept)))
        is_wide = size > ROWS_PER_ENTRY * len(self.points)
        if kept != self.indices[: len(kept)] and not is_wide and dense.adds_by_columns(self.values):
            columns = self.points.picks(axes)
            matrix = dense.as_csr(self.points.rows(0, columns.bound), columns, self.values, size)
            sums = self._replace(values=dense.by_columns(matrix, self.values, None))
            return sums._picked(self.points.met(axes), kept)
        own = self.leading(kept)
        points, runs = own.points.groups(len(kept))
        return Entries(points, kept, dense.reduced(own.values, runs, "sum"))

    def times(self, other: "Entries") -> "Entries":
        """The product, with no index summed."""
        shared = [index for index in self.indices if index in other.indices]
        rest = tuple(index for index in other.indices if index not in shared)
        other = other.ordered((*shared, *rest))
        points, left, right = self.points.joined(other.points, self.axes(shared))
        factors = dense.gathered(self.values, left), dense.gathered(other.values, right)
        return Entries(points or self.points, self.indices + rest, dense.multiplied(*factors))

    def times_dense(self, packed: Tensor, shared: Sequence[int], kept: Sequence[int]) -> Tensor:
        """Times a tensor whose first axes are ``shared``; over ``kept`` and its other axes."""
        rest = packed.layout.shape[len(shared) :]
        is_transposed = not rest and bool(kept) and self.indices == (*shared, *kept)
        if is_transposed and dense.adds_by_columns(self.values):
            shape = self.points.shape[len(shared) :]
            matrix = dense.as_csr(*self.compressed(len(shared)), prod(shape))
            flat = dense.by_columns(matrix, self.values, packed)
        else:
            own = self.leading(kept)
            columns, shape = own.points.picks(own.axes(shared)), own.points.shape[: len(kept)]
            rows = own.points.rows(len(kept), columns.bound)
            flat = dense.product(rows, columns, own.values, packed, prod(rest))
        return dense.shaped(self.backend, flat.buffer, (*shape, *rest), self.dtype)

    def compressed(self, leading: int) -> tuple[Runs, Indices, Tensor]:
        """As a matrix whose rows are the first ``leading`` indices."""
        columns = self.points.picks(tuple(range(leading, len(self.indices))))
        return self.points.rows(leading, columns.bound), columns, self.values

    def contracted(self, other: "Entries", inner: Sequence[int]) -> "Entries":
        """The product summed over ``inner``, which are all the indices that both have."""
        rows, columns = ([i for i in x.indices if i not in inner] for x in (self, other))
        a, b = self.ordered((*rows, *inner)), other.ordered((*inner, *columns))
        shape = (*a.points.shape[: len(rows)], *b.points.shape[len(inner) :])
        found = _by_kernel(a, b, len(rows), len(inner), shape) or _by_pairs(a, b, len(inner), shape)
        # Some kernels leave out zeros, so the others must, or patterns would differ by device.
        return Entries(found[0], (*rows, *columns), found[1]).pruned()

    def _picked(self, picked: Picked, indices: tuple[int, ...]) -> "Entries":
        values = dense.gathered(self.values, picked.picks)
        return Entries(picked.points or self.points, indices, values)


def _by_kernel(
    a: Entries, b: Entries, rows: int, inner: int, shape: tuple[int, ...]
) -> tuple[Points, Tensor] | None:
    counts = len(a.points), len(b.points)
    sides = prod(shape[:rows]), prod(b.points.shape[:inner]), prod(shape[rows:])
    if not all(counts) or max(sides) > ROWS_PER_ENTRY * sum(counts):
        return None
    found = dense.sparse_product(*a.compressed(rows), *b.compressed(inner), sides[2])
    return found and (Points.in_rows(shape, rows, *found[:2]), found[2])


def _by_pairs(a: Entries, b: Entries, inner: int, shape: tuple[int, ...]) -> tuple[Points, Tensor]:
    def plan() -> tuple[Points, Runs, Indices, Indices]:
        rows, rank = len(a.indices) - inner, len(b.indices)
        left, right = a.points.pairs(b.points, tuple(range(rows, rows + inner)))
        sides: tuple[Ints, Ints] = (
            a.points.keys_over(range(rows))[left],
            b.points.keys_over(range(inner, rank))[right],
        )
        keys = keys_of(sides, (prod(shape[:rows]), prod(shape[rows:])), len(left))
        order = np.argsort(keys, kind="stable")
        picks = Indices(left[order], len(a.points)), Indices(right[order], len(b.points))
        return (*grouped(shape, keys[order]), *picks)

    points, runs, left, right = a.points.remember(("product", inner), plan, b.points)
    terms = dense.multiplied(dense.gathered(a.values, left), dense.gathered(b.values, right))
    return points, dense.reduced(terms, runs, "sum")
