"""A netlist's critical path, from the timing task. Each pin has its block delays and no load."""

import numpy as np

from tilewise.logic.cuts.lookup import MAX_LEAVES
from tilewise.logic.mapping.netlist import Netlist
from tilewise.logic.timing.problem import LATE, Arcs, TimingProblem
from tilewise.logic.timing.tables import Table
from tilewise.logic.timing.task import Path, open_timing


def critical_path(netlist: Netlist, device: str | None) -> Path:
    """The path's nodes are nets. The netlist must have an output."""
    kinds = np.zeros((len(netlist.library), MAX_LEAVES), np.int64)
    tables = np.zeros((*kinds.shape, 4), np.int64)
    numbers = {0.0: 0}  # a table for each delay; the first also serves for transitions
    for cell in np.flatnonzero(np.bincount(netlist.cells)).tolist():
        for k, pin in enumerate(netlist.library[cell].pins):
            kinds[cell, k] = pin.kind
            tables[cell, k, :2] = [
                numbers.setdefault(t, len(numbers)) for t in (pin.rise, pin.fall)
            ]
    gates, pins = np.nonzero(netlist.pins >= 0)
    cells = netlist.cells[gates]
    arcs = Arcs(netlist.pins[gates, pins], kinds[cells, pins], tables[cells, pins])
    problem = TimingProblem(netlist.levels, netlist.inputs + gates, arcs, [*map(Table, numbers)])
    with open_timing(problem, device) as timing:
        timing.run()
        arrivals = timing.read("arrivals", netlist.outputs)[:, 0, LATE]
        output, edge = divmod(int(arrivals.argmax()), 2)
        return timing.path(netlist.outputs[output], edge)
