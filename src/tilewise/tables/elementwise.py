"""Tables of the *map* and *reduce* primitives: a program run over a list of strided boxes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.structure.rows import Ints as Ints
from tilewise.structure.rows import volumes
from tilewise.tables.program import Program, operation_count, slot_types

ReduceOp: TypeAlias = Literal["sum", "prod", "min", "max"]


class Placement(NamedTuple):
    """Where an operand keeps its boxes.

    Element ``x`` of box ``n`` is at ``offsets[n] + strides[n] @ x``.

    Attributes:
        offsets: The first element of each box.
        strides: The strides in elements, of shape (boxes, rank).
    """

    offsets: Ints
    strides: Ints

    def take(self, rows: Ints | NDArray[np.bool_]) -> "Placement":
        return Placement(self.offsets[rows], self.strides[rows])


@dataclass(frozen=True, eq=False)
class _Boxes:
    program: Program
    extents: Ints  # (boxes, rank); the rank is at least 1
    out: Placement
    inputs: tuple[Placement, ...]

    @property
    def elements(self) -> int:
        return int(volumes(self.extents).sum())

    @property
    def traffic(self) -> int:
        # Bytes read and written, an element that is broadcast within a box counted once.
        types = (self.program[-1].dtype, *slot_types(self.program, "input"))
        return sum(
            int(volumes(np.where(place.strides != 0, self.extents, 1)).sum()) * dtype.itemsize
            for place, dtype in zip((self.out, *self.inputs), types, strict=True)
        )

    @property
    def nbytes(self) -> int:
        # The size of the table itself.
        return self.extents.nbytes + (1 + len(self.inputs)) * sum(a.nbytes for a in self.out)


@dataclass(frozen=True, eq=False)
class Map(_Boxes):
    """The table of ``out[x] = program(inputs[x], scalars)`` in each of a list of strided boxes.

    Attributes:
        program: The formula, as a tuple of ``Instruction``. The last has the output's type.
        extents: An array of shape (boxes, rank). The rank is at least 1, and the last axis is the
            output's fastest.
        out: Where the output keeps the boxes.
        inputs: Where each input keeps them. An update lists the output here too, and a fill has no
            input.
    """

    @property
    def flops(self) -> int:
        return self.elements * operation_count(self.program)


@dataclass(frozen=True, eq=False)
class Reduction(_Boxes):
    """The table of ``out[x] = op over y and a group of boxes of program(inputs[x, y], scalars)``.

    The output is overwritten. It has the program's type, which is never a 16-bit float, nor complex
    for ``min`` and ``max``.

    Attributes:
        program: The formula, as in a ``Map``.
        extents: An array of shape (boxes, rank).
        out: Where the output keeps the boxes. Its strides along ``y`` are zero.
        inputs: Where each input keeps them.
        op: ``"sum"``, ``"prod"``, ``"min"`` or ``"max"``. The last two return NaN if they meet one.
        kept: How many leading axes ``x`` runs over, which may be none. ``y`` runs over the others,
            of which there is at least one.
        first: Boxes ``first[j]`` up to ``first[j + 1]`` form a group, which shares its kept extents
            and its place in the output.
    """

    op: ReduceOp
    kept: int
    first: Ints

    @property
    def flops(self) -> int:
        return self.elements * (operation_count(self.program) + 1)
