"""Two level-parallel tasks of logic synthesis, and a technology mapper built on them.

Attributes:
    EARLY: The position of the earliest time, on the last axis but one of a timing array.
    LATE: The position of the latest time.
    RISE: The position of the rising edge, on the last axis.
    FALL: The position of the falling edge.
    WIRE: The kind of an arc that hands on its edge and its transition.
    POSITIVE: The kind of a cell's arc whose output has the edge of its input.
    NEGATIVE: The kind of a cell's arc whose output has the opposite edge.
    NON_UNATE: The kind of a cell's arc whose output may have either edge.
    INPUT: The match of a literal that is an input.
    INVERTED: The match of a literal that inverts its node's other polarity.
    NONE: The match of a literal that nothing computes, and a required time that is no limit.
"""

from tilewise.logic.arrays import NONE
from tilewise.logic.cuts.problem import CutProblem
from tilewise.logic.cuts.state import INPUT, INVERTED
from tilewise.logic.cuts.task import CutPasses, open_cuts
from tilewise.logic.mapping.aiger import read_aiger
from tilewise.logic.mapping.genlib import read_genlib
from tilewise.logic.mapping.mapper import Mapping, map_circuit
from tilewise.logic.timing.problem import (
    EARLY,
    FALL,
    LATE,
    NEGATIVE,
    NON_UNATE,
    POSITIVE,
    RISE,
    WIRE,
    Arcs,
    TimingProblem,
)
from tilewise.logic.timing.tables import Carry, Table
from tilewise.logic.timing.task import Timing, open_timing

__all__ = [
    "EARLY",
    "FALL",
    "INPUT",
    "INVERTED",
    "LATE",
    "NEGATIVE",
    "NONE",
    "NON_UNATE",
    "POSITIVE",
    "RISE",
    "WIRE",
    "Arcs",
    "Carry",
    "CutPasses",
    "CutProblem",
    "Mapping",
    "Table",
    "Timing",
    "TimingProblem",
    "map_circuit",
    "open_cuts",
    "open_timing",
    "read_aiger",
    "read_genlib",
]
