"""A timing problem on its site, and what has changed since the last pass."""

from dataclasses import replace
from typing import Any

import numpy as np

from tilewise import InvalidError
from tilewise.compute import Context
from tilewise.logic.arrays import Floats, Ints, Longs
from tilewise.logic.handle import OpenSite, Resident
from tilewise.logic.site import Kernel
from tilewise.logic.timing.kernel import (
    OVERFLOWED,
    SCRATCH,
    Cone,
    Graph,
    Pass,
    Times,
    Trace,
    timing_pass,
    trace_path,
)
from tilewise.logic.timing.problem import RELATED, SOURCE, CheckedTiming
from tilewise.logic.timing.tables import narrowed


def timing_kernel(tags: int, precision: str) -> Kernel:
    macros = (f"TAGS={tags}", f"REAL={'float' if precision == 'float32' else 'double'}")
    return Kernel(
        *(timing_pass, "timing/timing.cu", "timing_pass", macros, SCRATCH, np.float64),
        nanoseconds=200,
        block_threads=128,
        block_nodes=32,
    )


class ResidentTiming(Resident):
    def __init__(self, open_site: OpenSite, problem: CheckedTiming, context: Context) -> None:
        self.frame = frame = problem.frame
        tables = narrowed(frame.tables) if context.precision == "float32" else frame.tables
        self.kernel = timing_kernel(frame.tags, context.precision)
        self.site = site = open_site(context, frame.levels, self.kernel)
        self.starts, nodes = int(frame.levels[1]), self.nodes
        self._times = Times(
            site.full((nodes, frame.tags, 2, 2), np.nan, np.float64),
            site.full((nodes, 2, 2), np.nan, np.float64),
            site.full((nodes, frame.tags, 2, 2), -1, np.int32),
            site.full((nodes, 2, 2), -1, np.int32),
        )
        names = ("arrivals", "transitions", "arrival_predecessors", "transition_predecessors")
        self.outputs = dict(zip(names, self._times, strict=True))
        arrays = (_starts(frame.targets, nodes), problem.arcs, problem.delays, problem.loads)
        self._graph = site.hold_record(Graph(*arrays, self.starts, frame.tags))
        self._constants = site.hold_record(tables), site.hold_record(frame.carries)
        self._sources, self._related = (problem.arcs[:, k].copy() for k in (SOURCE, RELATED))
        self._has_related = bool((self._related >= 0).any())
        self._stale = site.full((nodes,), 0, np.uint8)
        self._fanouts: tuple[Any, Any] | None = None  # made by the first pass that needs them
        self._first_stale, self._all_stale = 0, True
        self.set_starts(np.arange(self.starts), problem.arrivals, problem.transitions)

    def set_starts(self, nodes: Longs, arrivals: Floats | None, transitions: Floats | None) -> None:
        self._mark(nodes)
        if arrivals is not None:
            self.site.write(self._times.arrivals, nodes, arrivals)
        if transitions is not None:
            self.site.write(self._times.transitions, nodes, transitions)

    def set_loads(self, nodes: Longs, loads: Floats) -> None:
        self._mark(nodes[nodes >= self.starts])
        if self._has_related:
            self._mark(self.frame.targets[np.isin(self._related, nodes)])
        self.site.write(self._graph.loads, nodes, loads)

    def set_arcs(self, numbers: Longs, arcs: Ints, delays: Floats) -> None:
        self._mark(self.frame.targets[numbers])
        if (self._sources[numbers] != arcs[:, SOURCE]).any():
            self._fanouts = None
        self._has_related |= bool((arcs[:, RELATED] >= 0).any())
        self._sources[numbers], self._related[numbers] = arcs[:, SOURCE], arcs[:, RELATED]
        self.site.write(self._graph.arcs, numbers, arcs)
        self.site.write(self._graph.delays, numbers, delays)

    def run(self, full: bool) -> list[int]:
        """Returns the tallies. If it does not end well, the next pass is a full one."""
        self.is_current = False
        if full:
            self._first_stale, self._all_stale = 0, True
        if not self._all_stale and self._fanouts is None:
            fanouts = self.frame.targets[np.argsort(self._sources)].astype(np.int32)
            self._fanouts = (
                self.site.hold(_starts(self._sources, self.nodes)),
                self.site.hold(fanouts),
            )
        starts, fanouts = self._fanouts or (self._graph.arc_starts,) * 2  # unread by a full pass
        cone = Cone(self._stale, starts, fanouts, self._all_stale)
        record = Pass(self._graph, *self._constants, self._times, cone)
        first, self._first_stale = self._first_stale, self.nodes
        try:
            tallies = self.site.sweep(self.kernel, record, first)
            if tallies[OVERFLOWED]:
                node = np.isnan(self.site.read(self._times.transitions)).argmax() // 4
                raise InvalidError(f"the times of node {node} overflow; check its tables and loads")
        except BaseException:
            self._first_stale, self._all_stale = 0, True
            raise
        self._all_stale, self.is_current = False, True
        return tallies

    def trace(self, place: int) -> tuple[Longs, Floats]:
        """The steps and arrivals that lead to a place in the arrivals, from the start node on."""
        site, depth = self.site, len(self.frame.levels) - 1
        steps, arrivals = site.hold(np.zeros((depth, 2), np.int64)), site.hold(np.zeros(depth))
        kernel = replace(self.kernel, host=trace_path, entry="trace_path")
        site.call(kernel, Trace(self._graph, self._times, place, steps, arrivals))
        found = site.read(steps)
        last = int(np.argmax(found[:, 1] < 0))
        return found[last::-1], site.read(arrivals)[last::-1]

    def _mark(self, nodes: Longs) -> None:
        self.is_current = False
        if len(nodes) and not self._all_stale:
            self._first_stale = min(self._first_stale, int(nodes.min()))
            nodes = np.unique(nodes)
            self.site.write(self._stale, nodes, np.ones(len(nodes), np.uint8))


def _starts(owners: Any, nodes: int) -> Ints:
    """Where each node's items begin, once they are sorted by node."""
    return np.append(0, np.cumsum(np.bincount(owners, minlength=nodes))).astype(np.int32)
