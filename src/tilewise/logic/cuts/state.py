"""The arrays of a cut pass. ``cuts.cu`` declares the same records."""

from typing import NamedTuple

from tilewise.logic.arrays import NONE, Bytes, Longs, Words
from tilewise.logic.cuts.lookup import Lookup

# What a literal's match is, when it is no row of the table. NONE means that nothing computes it.
INVERTED, INPUT = NONE - 1, NONE - 2
SIXTEENTHS = 16  # the unit of references
MAX_FLOW = 1 << 48
LATE, NO_MATCH = 1 << 56, 1 << 57  # primary costs above those of any match that is in time


class Cuts(NamedTuple):
    """The cuts that each node keeps, best first. Unused places are zero."""

    sizes: Bytes
    leaves: Words
    truths: Longs
    max_cuts: int


class Literals(NamedTuple):
    """The choice for each polarity of each node."""

    matches: Words
    operands: Words  # the literals that the match reads, in the order of its leaves
    arrivals: Words
    flows: Longs


class Goal(NamedTuple):
    required: Words
    references: Words
    area_first: int
    may_keep: int  # the last pass's choices can be fallen back on


class Pass(NamedTuple):
    fanins: Words
    inputs: int
    max_leaves: int
    lookup: Lookup
    cuts: Cuts
    literals: Literals
    goal: Goal
