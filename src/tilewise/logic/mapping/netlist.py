"""The chosen cells as gates on nets, with a net of its own for every output."""

from dataclasses import dataclass

import numpy as np

from tilewise import InvalidError
from tilewise.logic.arrays import Longs
from tilewise.logic.cuts.lookup import MAX_LEAVES
from tilewise.logic.cuts.state import INPUT, INVERTED
from tilewise.logic.mapping.circuit import Circuit
from tilewise.logic.mapping.cover import Cover
from tilewise.logic.mapping.formula import TRUE
from tilewise.logic.mapping.genlib import Cell
from tilewise.logic.mapping.matches import BUFFER, Matches, best_cell


@dataclass(frozen=True, eq=False)
class Netlist:
    """The nets are the inputs and then one for each gate, in the order of their levels."""

    library: tuple[Cell, ...]
    inputs: int
    levels: Longs  # of the nets; level 0 is the inputs and the constants
    cells: Longs
    pins: Longs  # for each gate, the net at each of its pins, and then -1
    outputs: Longs


def build_netlist(
    circuit: Circuit, cover: Cover, table: Matches, library: tuple[Cell, ...], aliases: Longs
) -> Netlist:
    """``aliases`` are the outputs that have the name of the input that they pass on."""
    inputs, matches = circuit.inputs, cover.matches.ravel()
    literals = np.flatnonzero((cover.readers.ravel() > 0) & (matches != INPUT))
    net_of = np.full(len(matches), -1)
    net_of[2 : 2 * inputs + 2 : 2] = np.arange(inputs)
    net_of[literals] = inputs + np.arange(len(literals))

    inverts = matches[literals] == INVERTED
    rows = matches[literals[~inverts]]
    cells, wiring = np.full(len(literals), table.inverter or 0), np.zeros(len(literals), np.int64)
    cells[~inverts], wiring[~inverts] = table.cells[rows], table.wiring[rows]
    leaves = wiring[:, None] >> 4 * np.arange(MAX_LEAVES) + 1 & 7
    pins = net_of[cover.operands.ravel()[MAX_LEAVES * literals[:, None] + leaves]]
    pins[np.arange(MAX_LEAVES) >= table.pins[cells, None]] = -1
    depths = 2 * np.searchsorted(circuit.levels, literals >> 1, side="right") + inverts

    gates = _Gates(library, table, inputs, cells, pins, depths)
    outputs = net_of[circuit.outputs]
    # A net has one name, so an input or an earlier output cannot be this output too.
    needs_gate = np.ones(len(outputs), bool)
    needs_gate[np.unique(outputs, return_index=True)[1]] = False
    needs_gate |= outputs < inputs
    needs_gate[aliases] = False
    times = cover.arrivals.ravel()[circuit.outputs].astype(np.int64) * (circuit.outputs > 1)
    slacks = times.max(initial=0) - times
    for output in np.flatnonzero(needs_gate).tolist():
        if circuit.outputs[output] > 1:
            outputs[output] = gates.repeat(int(outputs[output]), int(slacks[output]), output)
        else:
            outputs[output] = gates.constant(bool(circuit.outputs[output]), output)
    return gates.in_order(outputs)


class _Gates:
    """The cover's gates, and those that the outputs add."""

    def __init__(
        self,
        library: tuple[Cell, ...],
        table: Matches,
        inputs: int,
        cells: Longs,
        pins: Longs,
        depths: Longs,
    ) -> None:
        self._library, self._table, self._inputs = library, table, inputs
        self._rows = np.column_stack([cells, depths, pins])
        self._added: list[list[int]] = []
        self._constants = [best_cell(library, function, 0) for function in (0, TRUE)]
        buffer, inverter = best_cell(library, BUFFER, 1), table.inverter
        self._buffer = (
            [buffer] if buffer is not None else [] if inverter is None else [inverter] * 2
        )
        self._buffer_area = int(table.areas[self._buffer].sum())
        self._buffer_delay = int(table.delays[self._buffer, 0].sum())

    def constant(self, value: bool, output: int) -> int:
        cell, opposite = self._constants[value], self._constants[not value]
        if cell is not None:
            return self._add(cell, 0, [])
        if opposite is None or self._table.inverter is None:
            raise InvalidError(
                f"the library cannot cover the circuit: output {output} is constant, "
                f"and no gate has the function CONST{int(value)}"
            )
        return self._add(self._table.inverter, 1, [self._add(opposite, 0, [])])

    def repeat(self, net: int, slack: int, output: int) -> int:
        """A buffer, or else a twin of the net's gate where that is smaller or time is short."""
        depth = 0
        if net >= self._inputs:
            cell, depth, *pins = self._rows[net - self._inputs].tolist()
            smaller = self._table.areas[cell] <= self._buffer_area
            if not self._buffer or smaller or self._buffer_delay > slack:
                return self._add(cell, depth, pins)
        if not self._buffer:
            raise InvalidError(
                f"the library cannot cover the circuit: output {output} is an input, "
                "and there is neither a buffer nor an inverter"
            )
        for step, cell in enumerate(self._buffer, 1):
            net = self._add(cell, depth + step, [net])
        return net

    def in_order(self, outputs: Longs) -> Netlist:
        rows = np.concatenate([self._rows, np.reshape(self._added, (-1, 2 + MAX_LEAVES))])
        rows = rows.astype(np.int64)
        depths = np.append(np.zeros(self._inputs, np.int64), rows[:, 1] * (rows[:, 2] >= 0))
        order = np.argsort(depths, kind="stable")
        renamed = np.full(len(order) + 1, -1)
        renamed[order] = np.arange(len(order))
        rows = rows[order[self._inputs :] - self._inputs]
        levels = np.cumsum([0, *(count for count in np.bincount(depths).tolist() if count)])
        return Netlist(
            self._library, self._inputs, levels, rows[:, 0], renamed[rows[:, 2:]], renamed[outputs]
        )

    def _add(self, cell: int, depth: int, pins: list[int]) -> int:
        self._added.append([cell, depth, *pins, *[-1] * (MAX_LEAVES - len(pins))])
        return self._inputs + len(self._rows) + len(self._added) - 1
