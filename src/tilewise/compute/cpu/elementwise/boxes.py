"""Lists of strided boxes, and how they are cut into pieces that suit caches and threads."""

from collections.abc import Sequence
from math import prod
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tilewise.compute.cpu.native.launch import Tables
from tilewise.compute.cpu.runs import Axis
from tilewise.errors import TooLargeError
from tilewise.structure.rows import Ints, box_offsets, spread, volumes
from tilewise.tables import Map, Matrices, Reduction

MAX_RANK = 256
# How an operand moves along the last axis. "across" is strided there, and unit on the axis before.
# "listed" follows a table of offsets, whose address stands in place of the stride.
# With "any" the kernel looks at the strides as it runs, and so serves every layout; "either"
# is what is left of that once the stride is known to be that of "unit" or of "fixed".
Access: TypeAlias = Literal["unit", "fixed", "across", "strided", "listed", "any", "either"]
ANY: Access = "any"


class Boxes(NamedTuple):
    """Operand 0 is the output. Offsets and strides count elements."""

    extents: Ints  # (boxes, rank)
    offsets: Ints  # (boxes, operands)
    strides: Ints  # (boxes, rank, operands)

    @classmethod
    def of(cls, table: Map | Reduction) -> "Boxes":
        places = (table.out, *table.inputs)
        offsets = np.empty((len(table.extents), len(places)), np.int64)
        strides = np.empty((*table.extents.shape, len(places)), np.int64)
        for operand, place in enumerate(places):
            offsets[:, operand], strides[:, :, operand] = place
        return cls(table.extents, offsets, strides)

    @classmethod
    def copy(cls, source: Matrices, target: Matrices) -> "Boxes":
        """From stacks of matrices to others of the same extents."""
        offsets = np.array([target.offsets, source.offsets]).T
        return cls(
            source.extents, offsets, np.array([target.strides, source.strides]).transpose(1, 2, 0)
        )

    @property
    def rank(self) -> int:
        return int(self.extents.shape[1])

    @property
    def sizes(self) -> Ints:
        return volumes(self.extents)

    def take(self, rows: Ints) -> "Boxes":
        return Boxes(self.extents[rows], self.offsets[rows], self.strides[rows])

    def with_axes(self, axes: Sequence[int | None]) -> "Boxes":
        """The given axes in the given order, with a unit axis for each None."""
        if list(axes) == list(range(self.rank)):
            return self
        if None not in axes:
            order = np.array(axes, np.intp)
            return Boxes(self.extents.take(order, 1), self.offsets, self.strides.take(order, 1))
        count, _, operands = self.strides.shape
        extents = np.ones((count, len(axes)), np.int64)
        strides = np.zeros((count, len(axes), operands), np.int64)
        for new, old in enumerate(axes):
            if old is not None:
                extents[:, new], strides[:, new] = self.extents[:, old], self.strides[:, old]
        return Boxes(extents, self.offsets, strides)

    def largest(self) -> tuple[list[int], list[list[int]]]:
        """The extents of the largest box, and for each of its axes the operands' strides."""
        box = self.sizes.argmax() if len(self.extents) > 1 else 0
        return self.extents[box].tolist(), self.strides[box].tolist()

    def has_stride(self, axis: int, operand: int, stride: int) -> bool:
        others = self.strides[:, axis, operand] != stride
        return not np.count_nonzero(others & (self.extents[:, axis] != 1))

    def unit_axis(self, operand: int) -> int | None:
        """The axis along which an operand is contiguous in every box, if there is one."""
        for axis in reversed(range(self.rank)):
            if self.has_stride(axis, operand, 1) and self.extents[:, axis].max() > 1:
                return axis
        return None

    def access(self, operand: int) -> Access:
        if self.has_stride(-1, operand, 1):
            return "unit"
        return "fixed" if self.has_stride(-1, operand, 0) else "strided"

    def continues(self, axis: int) -> bool:
        """Whether, in every box and operand, the axis after this one runs on into it."""
        after = self.strides[:, axis + 1] * self.extents[:, axis + 1, None]
        return not np.count_nonzero(self.strides[:, axis] != after)

    def joined(self, axis: int) -> "Boxes":
        """With an axis that ``continues`` the next one made part of it."""
        boxes = self.with_axes([other for other in range(self.rank) if other != axis])
        boxes.extents[:, axis] *= self.extents[:, axis]
        return boxes

    def cut(self, chunks: Ints) -> tuple["Boxes", Ints, Ints]:
        """Pieces of at most ``chunks``, the box that each came from, and its place among those."""
        counts = -(-self.extents // chunks)
        parent, number = spread(np.zeros(len(counts), np.int64), volumes(counts))
        if len(parent) == len(counts):
            return self, parent, number
        pieces, rest = self.take(parent), number
        for axis in np.flatnonzero((counts > 1).any(axis=0))[::-1]:
            rest, position = np.divmod(rest, counts[parent, axis])
            chunk = chunks[parent, axis]
            start = position * chunk
            pieces.offsets[:] += start[:, None] * pieces.strides[:, axis]
            pieces.extents[:, axis] = np.minimum(chunk, pieces.extents[:, axis] - start)
        return pieces, parent, number

    def listed(self, tables: Tables, itemsizes: Sequence[int]) -> int:
        """Like ``store``, but each box as one row with listed offsets; few shapes may differ."""
        rows = np.zeros((len(self.extents), 3, len(itemsizes) + 1), np.int64)
        rows[:, 0, 1:], rows[:, 1, 0], rows[:, 2, 0] = self.offsets * itemsizes, self.sizes, 1
        while not rows[:, 1, 1].all():
            box = rows[:, 1, 1].argmin()
            alike = (self.extents == self.extents[box]).all(axis=1)
            rows[alike, 1, 1:] = [
                tables.add(box_offsets([*map(Axis, self.extents[box], strides)][::-1]))
                for strides in (self.strides[box] * itemsizes).T
            ]
        return tables.add(rows)

    def store(self, tables: Tables, itemsizes: Sequence[int]) -> int:
        """Add the rows that ``walk`` reads: byte offsets, then each axis, fastest first.

        Unit axes are added up to a rank of 2.
        """
        count, rank, operands = self.strides.shape
        if rank > MAX_RANK:
            raise TooLargeError(
                f"a statement on the CPU has at most {MAX_RANK} indices, not {rank}"
            )
        rows = np.empty((count, max(rank, 2) + 1, operands + 1), np.int64)
        rows[:, 0, 1:] = self.offsets
        if rank < 2:
            rows[:, 1:] = (1, *[0] * operands)
        rows[:, rank:0:-1, 0], rows[:, rank:0:-1, 1:] = self.extents, self.strides
        rows *= (1, *itemsizes)
        return tables.add(rows)


def count_elements(extents: Ints) -> int:
    """In all boxes."""
    return prod(extents[0].tolist()) if len(extents) == 1 else sum(volumes(extents).tolist())


def fill_chunks(extents: Ints, room: Ints | int, last_at_most: int | None = None) -> Ints:
    """Even chunks of about ``room`` elements, given to the last axes first."""
    chunks = np.empty_like(extents)
    for axis in reversed(range(extents.shape[1])):
        extent = extents[:, axis]
        most = np.minimum(room, last_at_most) if last_at_most else room
        chunk = -(-extent // -(-extent // most))
        # Pieces that start on whole vectors leave no scalar remainders.
        chunks[:, axis] = np.where((chunk > 16) & (chunk < extent), chunk + -chunk % 16, chunk)
        room, last_at_most = np.maximum(room // chunks[:, axis], 1), None
    return chunks
