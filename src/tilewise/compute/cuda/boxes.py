"""A table's boxes in the form that ``boxes.cuh`` reads, and what their strides allow."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tilewise.structure.lazy import cached_property
from tilewise.structure.rows import spread
from tilewise.tables import Map, Reduction
from tilewise.tables.elementwise import Ints
from tilewise.tables.program import slot_types

PACK_BYTES = 16
# Kernels count a little past the end of a box before they compare.
_NARROW_LIMIT = 2**31 - 2**24


@dataclass(frozen=True, eq=False)
class Boxes:
    """Axes are listed fastest first; the first ``rank_x`` form the group X, the others Y.

    A column is an operand, the output being the first, or after those a guard.
    """

    extents: Ints  # (boxes, rank)
    starts: Ints  # (columns, boxes)
    strides: Ints  # (columns, boxes, rank)
    itemsizes: tuple[int, ...]  # of the operands
    rank_x: int
    aligned: bool = True  # whether every buffer starts at a multiple of 16 bytes

    @classmethod
    def of(cls, table: Map | Reduction) -> "Boxes":
        """All axes in X, in the table's order of speed."""
        places = (table.out, *table.inputs)
        types = (table.program[-1].dtype, *slot_types(table.program, "input"))
        return cls(
            table.extents[:, ::-1],
            np.stack([place.offsets for place in places]),
            np.stack([place.strides[:, ::-1] for place in places]),
            tuple(dtype.itemsize for dtype in types),
            table.extents.shape[1],
        )

    def __len__(self) -> int:
        return len(self.extents)

    @property
    def rank(self) -> int:
        return int(self.extents.shape[1])

    @property
    def inputs(self) -> range:
        return range(1, len(self.itemsizes))

    @property
    def guards(self) -> int:
        return len(self.starts) - len(self.itemsizes)

    @property
    def loaded_bytes(self) -> int:
        """What a thread holds for each element."""
        return max(sum(self.itemsizes[1:]), self.itemsizes[0])

    @cached_property
    def sizes_x(self) -> Ints:
        sizes: Ints = self.extents[:, : self.rank_x].prod(axis=1)
        return sizes

    @cached_property
    def sizes_y(self) -> Ints:
        sizes: Ints = self.extents[:, self.rank_x :].prod(axis=1)
        return sizes

    @cached_property
    def sizes(self) -> Ints:
        return self.sizes_x * self.sizes_y

    @cached_property
    def largest(self) -> int:
        """The box that stands for all where one layout has to be chosen."""
        return int(self.sizes.argmax())

    @property
    def is_narrow(self) -> bool:
        """Whether every count and offset fits 32 bits."""
        reaches = np.einsum("cbr,br->cb", np.abs(self.strides), self.extents - 1)
        return bool(max(self.sizes.sum(), (np.abs(self.starts) + reaches).max()) < _NARROW_LIMIT)

    def regroup(self, x: Sequence[int], y: Sequence[int]) -> "Boxes":
        axes = [*x, *y]
        extents, strides = self.extents[:, axes], self.strides[:, :, axes]
        return replace(self, extents=extents, strides=strides, rank_x=len(x))

    def take(self, rows: NDArray[np.bool_]) -> "Boxes":
        if rows.all():
            return self
        starts, strides = self.starts[:, rows], self.strides[:, rows]
        return replace(self, extents=self.extents[rows], starts=starts, strides=strides)

    def axes_by_speed(self, operand: int) -> list[int]:
        """The axes along which an operand moves, fastest first."""
        extents = self.extents[self.largest].tolist()
        strides = np.abs(self.strides[operand, self.largest]).tolist()
        moving = (axis for axis in range(self.rank) if extents[axis] > 1 and strides[axis])
        return sorted(moving, key=strides.__getitem__)

    def footprint(self, operand: int) -> int:
        """Bytes of an operand in the largest box."""
        extents = self.extents[self.largest, self.axes_by_speed(operand)]
        return int(extents.prod()) * self.itemsizes[operand]

    def is_spread(self, operand: int, axis: int) -> bool:
        return not self.strides[operand, :, axis].any()

    def pack_width(self, axis: int, operands: Iterable[int], *, whole: bool = True) -> int:
        """Elements along ``axis`` that fill 16 bytes, if all these operands can move so; else 1.

        With ``whole``, the packs have to divide the axis.
        """
        width = PACK_BYTES // max(self.itemsizes)
        if not self.aligned or (whole and (self.extents[:, axis] % width).any()):
            return 1
        for operand in operands:
            if self.is_spread(operand, axis):
                continue
            strides = self.strides[operand]
            if (
                (strides[:, axis] != 1).any()
                or (self.starts[operand] % width).any()
                or (np.delete(strides, axis, axis=1) % width).any()
            ):
                return 1
        return width

    def records(self, index: type[np.integer]) -> NDArray[np.integer]:
        """A row for each box: its ``Box``, then an ``Axis`` for each axis."""
        columns = len(self.starts)
        rows = np.empty((len(self), 2 + columns + self.rank * (1 + columns)), index)
        rows[:, 0], rows[:, 1], rows[:, 2 : 2 + columns] = self.sizes_x, self.sizes_y, self.starts.T
        rows[:, 2 + columns :: 1 + columns] = self.extents
        for column, strides in enumerate(self.strides):
            rows[:, 3 + columns + column :: 1 + columns] = strides
        return rows


def enumerate_pieces(counts: Ints) -> tuple[Ints, Ints]:
    """For owners with ``counts`` pieces each: every piece's owner, and its number within that."""
    return spread(np.zeros_like(counts), counts)


def power_above(value: float) -> int:
    """The least power of two that is at least ``value``, and at least 1."""
    return 1 << max(int(np.ceil(value)) - 1, 0).bit_length()


def power_below(value: float) -> int:
    """The greatest power of two that is at most ``value``, or else 1."""
    return 1 << max(int(value), 1).bit_length() - 1
