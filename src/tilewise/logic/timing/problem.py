"""What timing propagation works on, and its validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tilewise import InvalidError
from tilewise.logic.arrays import (
    Floats,
    Ints,
    Longs,
    as_count,
    as_floats,
    as_integers,
    as_levels,
    at_most,
    require,
)
from tilewise.logic.timing.tables import (
    VARIABLES,
    Carry,
    FlatCarries,
    FlatTables,
    Table,
    flatten_carries,
    flatten_tables,
)

WIRE, POSITIVE, NEGATIVE, NON_UNATE = range(4)
EARLY, LATE = range(2)
RISE, FALL = range(2)
MAX_TAGS, MAX_ARC_TAGS = 64, 1 << 30
SOURCE, KIND, CARRIES, RELATED, TABLES, ARC_WORDS = 0, 1, 2, 3, 4, 8  # the columns of an arc
NO_ARRIVAL = np.array([[np.inf], [-np.inf]])  # for each bound


@dataclass(frozen=True, eq=False)
class Arcs:
    """The arcs of a ``TimingProblem``. Each field has a row for each arc, or one number for all.

    Args:
        sources: A node of an earlier level than the arc's target.
        kinds: ``WIRE``, which hands on its edge and its transition, or for a cell ``POSITIVE``,
            ``NEGATIVE`` or ``NON_UNATE``.
        tables: The numbers of a cell's four tables: the delay of a rising and of a falling output,
            and then their transitions. A wire has none.
        delays: A wire's delay. For a cell it is added to the table's.
        carries: Which of the problem's lists of carries applies. With -1 every tag passes
            unchanged, and with a list only those that it names.
        related: The node whose load a ``"related_load"`` axis reads, or -1.

    Examples:
        >>> wires = tw.logic.Arcs(sources=[0, 1], delays=[0.25, 0.5])
    """

    sources: ArrayLike
    kinds: ArrayLike = WIRE
    tables: ArrayLike = -1
    delays: ArrayLike = 0.0
    carries: ArrayLike = -1
    related: ArrayLike = -1


@dataclass(frozen=True, eq=False)
class TimingProblem:
    """A levelised timing graph, for ``open_timing``.

    Times end in two axes: ``EARLY`` or ``LATE``, and then ``RISE`` or ``FALL``. A single number may
    stand for a whole array of known shape.

    Args:
        levels: The first node of each level, and then the number of nodes, which is at most 2²⁵.
            Level 0 is the start nodes.
        targets: The node that each arc leads to, in ascending order. Every node past level 0 has an
            arc.
        arcs: The other fields of the arcs.
        tables: The tables that the arcs name.
        carries: The lists of carries that the arcs name.
        tags: The number of tags, from 1 to 64. Arcs times tags is at most 2³⁰.
        loads: The load of each node for a rising and a falling edge, of shape (nodes, 2).
        arrivals: The times of the start nodes, of shape (starts, tags, 2, 2). Where a tag does not
            arrive, the early time is ``inf`` and the late one ``-inf``.
        transitions: The transitions of the start nodes, of shape (starts, 2, 2).

    Examples:
        >>> chain = tw.logic.TimingProblem([0, 1, 2, 3], [1, 2], tw.logic.Arcs([0, 1], delays=0.5))
    """

    levels: ArrayLike
    targets: ArrayLike
    arcs: Arcs
    tables: Sequence[Table] = ()
    carries: Sequence[Sequence[Carry]] = ()
    tags: int = 1
    loads: ArrayLike = 0.0
    arrivals: ArrayLike = 0.0
    transitions: ArrayLike = 0.0


class Frame(NamedTuple):
    """The parts of a problem that never change."""

    levels: Longs
    targets: Longs
    tags: int
    tables: FlatTables
    carries: FlatCarries


class CheckedTiming(NamedTuple):
    frame: Frame
    arcs: Ints
    delays: Floats
    loads: Floats
    arrivals: Floats
    transitions: Floats


def check_timing(problem: TimingProblem) -> CheckedTiming:
    if not isinstance(problem, TimingProblem):
        raise InvalidError(f"expected a TimingProblem, not {type(problem).__name__}")
    levels, tags = as_levels(problem.levels), as_count(problem.tags, "tags", 1, MAX_TAGS)
    starts, nodes = int(levels[1]), int(levels[-1])
    targets = as_integers(problem.targets, "targets", (None,), starts, nodes)
    at_most(len(targets) * tags, MAX_ARC_TAGS, "arcs times tags")
    require(np.diff(targets) >= 0, lambda arc: f"targets[{arc + 1}] is less than the one before")
    require(
        np.bincount(targets, minlength=nodes)[starts:] > 0,
        lambda row: f"no arc leads to node {starts + row}, so it belongs in level 0",
    )
    tables, carries = flatten_tables(problem.tables), flatten_carries(problem.carries, tags)
    frame = Frame(levels, targets, tags, tables, carries)
    return CheckedTiming(
        frame,
        *check_arcs(frame, problem.arcs, targets),
        as_floats(problem.loads, "loads", (nodes, 2)),
        check_arrivals(problem.arrivals, starts, tags),
        as_floats(problem.transitions, "transitions", (starts, 2, 2)),
    )


def check_arcs(frame: Frame, arcs: Arcs, targets: Longs) -> tuple[Ints, Floats]:
    if not isinstance(arcs, Arcs):
        raise InvalidError(f"expected Arcs, not {type(arcs).__name__}")
    count, nodes, headers = len(targets), int(frame.levels[-1]), frame.tables.headers
    rows = np.empty((count, ARC_WORDS), np.int32)
    rows[:, SOURCE] = as_integers(arcs.sources, "sources", (count,), 0, nodes)
    rows[:, KIND] = as_integers(arcs.kinds, "kinds", (count,), WIRE, NON_UNATE + 1)
    sets = len(frame.carries.starts) - 1
    rows[:, CARRIES] = as_integers(arcs.carries, "carries", (count,), -1, sets)
    rows[:, RELATED] = as_integers(arcs.related, "related", (count,), -1, nodes)
    rows[:, TABLES:] = tables = as_integers(arcs.tables, "tables", (count, 4), -1, len(headers))
    require(
        rows[:, SOURCE] < frame.levels[np.searchsorted(frame.levels, targets, side="right") - 1],
        lambda row: (
            f"sources[{row}] is node {rows[row, SOURCE]}, which is not of an earlier level than "
            f"the arc's target, node {targets[row]}"
        ),
    )
    wires = rows[:, KIND, None] == WIRE
    require(wires | (tables >= 0), lambda row: f"tables[{row}] lacks a table that a cell needs")
    reads_related = (headers[:, 3::2] == VARIABLES.index("related_load")).any(axis=1)
    if reads_related.any():
        require(
            wires | (rows[:, RELATED, None] >= 0) | ~reads_related[tables],
            lambda row: f"related[{row}] names no node, but the arc's table has a related load",
        )
    return rows, as_floats(arcs.delays, "delays", (count,))


def check_arrivals(values: ArrayLike, count: int, tags: int) -> Floats:
    arrivals = as_floats(values, "arrivals", (count, tags, 2, 2), finite=False)
    require(
        np.isfinite(arrivals) | (arrivals == NO_ARRIVAL),
        lambda row: f"arrivals[{row}] must be finite, or else inf if early and -inf if late",
    )
    return arrivals
