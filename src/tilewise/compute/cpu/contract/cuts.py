"""The rows, columns and terms of a dense contraction, each cut into blocks, as offset tables."""

from collections.abc import Sequence
from math import ceil, prod
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewise.compute.cpu.contract.forms import A, B, C
from tilewise.compute.cpu.contract.micro import Shape
from tilewise.compute.cpu.runs import Axis
from tilewise.structure.rows import Ints, box_offsets
from tilewise.tables import Contraction, Dim

Chunks: TypeAlias = tuple[list[int], ...]  # for each index of m, n and k, its extent in a block


class Kind(NamedTuple):
    """The indices of one shape of block, fastest first. The first ``run`` are padded as one."""

    dims: list[Dim]
    run: int = 0
    width: int = 1  # of its vectors or strips
    overlaps: bool = False  # whether the last vector of a run steps back, rather than being padded

    @property
    def size(self) -> int:
        return prod(dim.extent for dim in self.dims)

    @property
    def run_length(self) -> int:
        return prod(dim.extent for dim in self.dims[: self.run])

    @property
    def vectors(self) -> int:
        return ceil(self.run_length / self.width) * (self.size // self.run_length)

    def axes(self, tensor: int) -> list[Axis]:
        return [Axis(dim.extent, dim[tensor]) for dim in self.dims]

    def offsets(self, tensor: int) -> Ints:
        """As (vectors, width). Padding repeats the last element of a run."""
        axes, length = self.axes(tensor), self.run_length
        if self.width == 1:
            return box_offsets(axes)[:, None]
        places = np.minimum(np.arange(length + -length % self.width), length - 1)
        if self.overlaps:
            places[-self.width :] = np.arange(length - self.width, length)
        inner = box_offsets(axes[: self.run])[places]
        return (box_offsets(axes[self.run :])[:, None] + inner).reshape(-1, self.width)

    def counts(self) -> Ints:
        """The new elements in each vector; negative if they are its last lanes."""
        counts = np.full(
            (self.size // self.run_length, ceil(self.run_length / self.width)), self.width
        )
        if rest := self.run_length % self.width:
            counts[:, -1] = -rest if self.overlaps else rest
        return counts.ravel()


class Cut(NamedTuple):
    """One group of indices in blocks. The first kind is that of a whole block."""

    offsets: Ints  # (blocks, 3): in A, B and C
    kind_of: Ints
    kinds: list[Kind]


def cut_groups(
    table: Contraction, shape: Shape, chunks: Chunks, scatters: bool
) -> tuple[Cut, Cut, Cut]:
    """Indices are ordered as in the tensor with the most traffic, where reads count for more."""
    _, m, n, k = table.sizes
    rows = cut_group(table.m, chunks[0], A if k > 2 * n else C)
    columns = cut_group(table.n, chunks[1], B if 2 * k > m else C)
    rows.kinds[:] = [_unpadded(kind.dims, A, shape.rows) for kind in rows.kinds]
    columns.kinds[:] = [
        _unpadded(kind.dims, B, shape.lanes) if scatters else _padded(kind.dims, shape.lanes)
        for kind in columns.kinds
    ]
    return rows, columns, cut_group(table.k, chunks[2], A if m > n else B)


def cut_group(dims: Sequence[Dim], chunks: Sequence[int], tensor: int) -> Cut:
    boxes: list[list[Dim]] = [[]]
    offsets, kinds = np.zeros((1, 3), np.int64), np.zeros(1, np.int64)
    for dim, chunk in sorted(zip(dims, chunks, strict=True), key=lambda pair: abs(pair[0][tensor])):
        if chunk < dim.extent:
            starts = np.arange(0, dim.extent, chunk)
            offsets = (starts[:, None, None] * dim[1:] + offsets).reshape(-1, 3)
            kinds = ((starts + chunk > dim.extent)[:, None] * len(boxes) + kinds).ravel()
        extents = (chunk, dim.extent % chunk) if dim.extent % chunk else (chunk,)
        boxes = [box + [Dim(e, *dim[1:])] * (e > 1) for e in extents for box in boxes]
    return Cut(offsets, kinds, [Kind(box) for box in boxes])


def _unpadded(dims: list[Dim], tensor: int, width: int) -> Kind:
    """Only the end is padded. A contiguous index after whole vectors can be transposed."""
    length = 1
    for position, dim in enumerate(dims):
        if dim[tensor] == 1 and length % width == 0:
            return Kind(dims, position, width)
        length *= dim.extent
    return Kind(dims, len(dims), width)


def _padded(dims: list[Dim], width: int) -> Kind:
    """Each contiguous run of C is made into whole vectors."""
    dims, run, length = sorted(dims, key=lambda dim: abs(dim.c)), 0, 1
    for dim in dims:
        # Ending the run before B's contiguous index lets packing transpose instead of gather.
        if dim.c != length or (dim.b == 1 and run and -length % width <= length // 8):
            break
        run, length = run + 1, length * dim.extent
    return Kind(dims, run, width, overlaps=length > width)
