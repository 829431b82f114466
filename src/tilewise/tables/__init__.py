"""The three primitives as tables of plain numbers: all that a back end sees of a statement.

Offsets and strides count elements from the start of a buffer. Strides of inputs may be zero or
negative; those of outputs may be negative. No table is empty, and no extent is zero. Every output
element has one writer. An output overlaps no input, except that a map may read the very element
that it writes.
"""

from typing import TypeAlias

from tilewise.tables.contract import Contraction, Dim, GroupedContraction, Matrices
from tilewise.tables.elementwise import Map, Placement, Reduction
from tilewise.tables.program import Instruction, Program

Table: TypeAlias = Contraction | GroupedContraction | Map | Reduction

__all__ = [
    "Contraction",
    "Dim",
    "GroupedContraction",
    "Instruction",
    "Map",
    "Matrices",
    "Placement",
    "Program",
    "Reduction",
    "Table",
]
