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
    """Where one operand keeps each box: element ``x`` of box ``n`` is at
    ``offsets[n] + strides[n] @ x``."""

    offsets: Ints  # (boxes,)
    strides: Ints  # (boxes, rank)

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
        """Bytes read and written, an element that is broadcast within a box counted once."""
        types = (self.program[-1].dtype, *slot_types(self.program, "input"))
        return sum(
            int(volumes(np.where(place.strides != 0, self.extents, 1)).sum()) * dtype.itemsize
            for place, dtype in zip((self.out, *self.inputs), types, strict=True)
        )

    @property
    def nbytes(self) -> int:
        """Size of the table itself."""
        return self.extents.nbytes + (1 + len(self.inputs)) * sum(a.nbytes for a in self.out)


@dataclass(frozen=True, eq=False)
class Map(_Boxes):
    """``out[x] = program(inputs[x], scalars)`` in every box.

    The last axis is the output's fastest. An update lists the output among the inputs.
    """

    @property
    def flops(self) -> int:
        return self.elements * operation_count(self.program)


@dataclass(frozen=True, eq=False)
class Reduction(_Boxes):
    """``out[x] = op over y and over a group of boxes of program(inputs[x, y], scalars)``.

    ``x`` runs over the first ``kept`` axes, which may be none, and ``y`` over the others, of which
    there is at least one; the output's strides along ``y`` are zero. Boxes ``first[j]`` to
    ``first[j + 1]`` form a group, which shares its kept extents and its place in the output.
    The output is overwritten. It has the program's type, which is never a 16-bit float, nor complex
    for ``min`` and ``max``; these two return NaN if they meet one.
    """

    op: ReduceOp
    kept: int
    first: Ints  # (groups + 1,)

    @property
    def flops(self) -> int:
        return self.elements * (operation_count(self.program) + 1)
