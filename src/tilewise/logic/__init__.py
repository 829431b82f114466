"""Two level-parallel tasks of logic synthesis, and a technology mapper built on them."""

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
