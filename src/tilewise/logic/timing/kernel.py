"""Timing propagation on the CPU. It is the authority: ``timing.cu`` must give the same bits."""

from math import inf, nan
from typing import NamedTuple

from tilewise.compute import HostKernel
from tilewise.logic.arrays import Bytes, Floats, Ints, Longs
from tilewise.logic.timing.problem import (
    ARC_WORDS,
    CARRIES,
    KIND,
    MAX_TAGS,
    NEGATIVE,
    NON_UNATE,
    RELATED,
    SOURCE,
    TABLES,
    WIRE,
)
from tilewise.logic.timing.tables import HEADER_WORDS, FlatCarries, FlatTables

# A thread's scratch holds the tallies, a time for each tag, and a cache line's distance.
RECOMPUTED, CHANGED, ARCS, OVERFLOWED, BEST = range(5)
SCRATCH = BEST + MAX_TAGS + 16


class Graph(NamedTuple):
    arc_starts: Ints
    arcs: Ints
    delays: Floats
    loads: Floats
    starts: int
    tags: int


class Times(NamedTuple):
    """A cause is ``(arc * tags + tag) * 2 + edge``, of the arc's source, or -1."""

    arrivals: Floats
    transitions: Floats
    arrival_causes: Ints
    transition_causes: Ints


class Cone(NamedTuple):
    """The nodes that are still to be recomputed, and whom they pass that on to."""

    stale: Bytes
    fanout_starts: Ints
    fanouts: Ints
    everything: int


class Pass(NamedTuple):
    graph: Graph
    tables: FlatTables
    carries: FlatCarries
    times: Times
    cone: Cone


class Trace(NamedTuple):
    graph: Graph
    times: Times
    place: int  # in the arrivals
    steps: Longs  # from the end backwards, each step's place and the arc into it, or -1
    arrivals: Floats


class Inputs(NamedTuple):
    transition: float
    load: float
    related_load: float


class Position(NamedTuple):
    interval: int
    fraction: float


def _locate(points: Floats, axis: Ints, inputs: Inputs) -> Position:
    x = inputs.transition if axis[1] == 0 else inputs.load if axis[1] == 1 else inputs.related_load
    interval, choices = 0, axis[0] - 1
    while choices > 1:  # a bisection without a branch to mispredict
        half = choices >> 1
        interval += half * (points[interval + half] <= x)
        choices -= half
    low = points[interval]
    return Position(interval, (x - low) / (points[interval + 1] - low))


def _mix(low: float, high: float, fraction: float) -> float:
    return low + fraction * (high - low)


def _plane(values: Floats, stride: int, u: float, v: float) -> float:
    return _mix(_mix(values[0], values[1], v), _mix(values[stride], values[stride + 1], v), u)


def _look_up(tables: FlatTables, table: int, inputs: Inputs) -> float:
    header = tables.headers[table * HEADER_WORDS :]
    data, axes, m, n = tables.data[header[0] :], header[1], header[4], header[6]
    if axes == 0:
        return float(data[0])
    i, u = _locate(data, header[2:], inputs)
    data = data[header[2] :]
    if axes == 1:
        return _mix(data[i], data[i + 1], u)
    j, v = _locate(data, header[4:], inputs)
    if axes == 2:
        return _plane(data[m + i * m + j :], m, u, v)
    k, w = _locate(data[m:], header[6:], inputs)
    corner = data[m + n + (i * m + j) * n + k :]
    return _mix(_plane(corner, n, v, w), _plane(corner[m * n :], n, v, w), u)


def _beats(time: float, best: float, late: int) -> bool:
    return time > best if late else time < best


def _propagate(p: Pass, node: int, late: int, edge: int, best: Floats) -> int:
    """Recompute one bound of one edge. Returns 1 if a time changed, and 2 if one overflowed."""
    graph, times, tags = p.graph, p.times, p.graph.tags
    causes = times.arrival_causes[4 * node * tags + 2 * late + edge :]
    absent = -inf if late else inf
    for tag in range(tags):
        best[tag], causes[4 * tag] = absent, -1
    transition, transition_cause, finite = absent, -1, True
    for number in range(graph.arc_starts[node], graph.arc_starts[node + 1]):
        arc = graph.arcs[number * ARC_WORDS :]
        kind, carries, first, last = arc[KIND], arc[CARRIES], 0, tags
        if carries >= 0:
            first, last = p.carries.starts[carries], p.carries.starts[carries + 1]
        for before in range(2):
            if kind != NON_UNATE and before != edge ^ (kind == NEGATIVE):
                continue
            delay, slew = (
                graph.delays[number],
                times.transitions[4 * arc[SOURCE] + 2 * late + before],
            )
            if kind != WIRE:
                related = graph.loads[2 * arc[RELATED] + edge] if arc[RELATED] >= 0 else 0.0
                inputs = Inputs(slew, graph.loads[2 * node + edge], related)
                delay += _look_up(p.tables, arc[TABLES + edge], inputs)
                slew = _look_up(p.tables, arc[TABLES + 2 + edge], inputs)
            finite &= abs(slew) < inf
            if _beats(slew, transition, late):
                transition, transition_cause = slew, number * tags * 2 + before
            arrivals = times.arrivals[4 * arc[SOURCE] * tags + 2 * late + before :]
            for carry in range(first, last):
                tag = into = carry
                if carries >= 0:
                    tag, into = p.carries.tags[2 * carry], p.carries.tags[2 * carry + 1]
                time = arrivals[4 * tag]
                if time == absent:
                    continue
                if carries >= 0:
                    window = p.carries.times[3 * carry :]
                    time = min(max(time + window[0], window[1]), window[2])
                time += delay
                finite &= abs(time) < inf
                if _beats(time, best[into], late):
                    best[into], causes[4 * into] = time, (number * tags + tag) * 2 + before
    place = 4 * node + 2 * late + edge
    changed = transition != times.transitions[place]
    times.transitions[place] = transition if finite else nan
    times.transition_causes[place] = transition_cause
    arrivals = times.arrivals[4 * node * tags + 2 * late + edge :]
    for tag in range(tags):
        changed |= best[tag] != arrivals[4 * tag]
        arrivals[4 * tag] = best[tag]
    return int(changed) if finite else 2


@HostKernel
def timing_pass(begin: int, end: int, thread: int, p: Pass, scratches: Floats) -> None:
    graph, cone, scratch = p.graph, p.cone, scratches[thread * SCRATCH :]
    for node in range(begin, end):
        if not cone.everything and not cone.stale[node]:
            continue
        cone.stale[node], outcome = 0, 1
        if node >= graph.starts:
            outcome = 0
            for corner in range(4):
                outcome |= _propagate(p, node, corner >> 1, corner & 1, scratch[BEST:])
            scratch[RECOMPUTED] += 1
            scratch[CHANGED] += outcome & 1
            scratch[ARCS] += graph.arc_starts[node + 1] - graph.arc_starts[node]
            scratch[OVERFLOWED] += outcome >> 1
        if outcome and not cone.everything:
            for fanout in range(cone.fanout_starts[node], cone.fanout_starts[node + 1]):
                cone.stale[cone.fanouts[fanout]] = 1


@HostKernel
def trace_path(trace: Trace) -> None:
    place, step, tags = trace.place, 0, trace.graph.tags
    while True:
        cause = trace.times.arrival_causes[place]
        arc = -1 if cause < 0 else (cause >> 1) // tags
        trace.steps[2 * step], trace.steps[2 * step + 1] = place, arc
        trace.arrivals[step] = trace.times.arrivals[place]
        if arc < 0:
            return
        source = trace.graph.arcs[arc * ARC_WORDS + SOURCE]
        place = 4 * (source * tags + (cause >> 1) % tags) + (place & 2) + (cause & 1)
        step += 1
