"""All that a plan depends on, in a form that keys the cache: no values, norms or addresses."""

from typing import NamedTuple, TypeAlias

from tilewise.dtypes import DType, WeakType
from tilewise.notation.form import Form, Names
from tilewise.structure.layout import Layout

# How an operand's memory lies to the target's: apart, the same elements in the same places, or
# any other overlap.
APART, SAME, OVERLAPS = 0, 1, 2

# Buffers are numbered: the target, then the operands, then scratch.
TARGET = 0

OperandSpec: TypeAlias = tuple[Layout, DType, int]


class Request(NamedTuple):
    form: Form
    left: Names
    operands: tuple[OperandSpec, ...]
    scalars: tuple[DType | WeakType, ...]
    target: Layout | None = None  # None if the result chooses its own
    target_dtype: DType | None = None
    target_exists: bool = False  # if not, its layout only gives the result's tiling and kind
    # Scalars are applied where they stand, since folded into one α they gave 0, infinity or NaN.
    literal: bool = False

    @property
    def nbytes(self) -> int:
        """What it keeps alive as a key."""
        return sum(layout.nbytes for layout in {layout for layout, _, _ in self.operands})
