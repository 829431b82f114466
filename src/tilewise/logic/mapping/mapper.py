"""Mapping a circuit to a library, and what comes of it."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise import InvalidError
from tilewise.errors import within_limits
from tilewise.logic.cuts.lookup import MAX_LEAVES
from tilewise.logic.mapping.blif import blif_parts
from tilewise.logic.mapping.circuit import Circuit
from tilewise.logic.mapping.delay import critical_path
from tilewise.logic.mapping.files import FileName, write_text
from tilewise.logic.mapping.genlib import Library
from tilewise.logic.mapping.matches import Matches, build_matches
from tilewise.logic.mapping.names import name_nets, name_ports
from tilewise.logic.mapping.netlist import Netlist, build_netlist
from tilewise.logic.mapping.search import UncoveredError, choose_cells
from tilewise.text import quoted


@dataclass(frozen=True)
class Step:
    """A net on the critical path.

    Attributes:
        net: Its name.
        cell: The cell that drives it, or None at an input or a latch.
        edge: ``"rise"`` or ``"fall"``.
        arrival: When that edge arrives.
    """

    net: str
    cell: str | None
    edge: str
    arrival: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Mapping:
    """A mapped circuit, as ``map_circuit`` returns it.

    Attributes:
        area: The area of its cells, in the library's units. Latches add none.
        delay: The delay of its longest path, in the library's units. Latches add none.
        cells: The number of its cells.
        latches: The number of its latches.
        critical_path: The nets on the longest path, from its start.
    """

    area: float
    delay: float
    cells: int
    latches: int
    critical_path: tuple[Step, ...] = field(repr=False)
    _model: str = field(repr=False)
    _initial_values: tuple[int, ...] = field(repr=False)
    _netlist: Netlist = field(repr=False)
    _names: NDArray[Any] = field(repr=False)

    def write_blif(self, path: FileName) -> None:
        """Write the mapped circuit as BLIF.

        Args:
            path: The file, which is replaced whole or not at all.
        """
        write_text(path, blif_parts(self._model, self._netlist, self._names, self._initial_values))


@within_limits("map_circuit")
def map_circuit(
    circuit: Circuit, library: Library, *, device: str | None = None, max_cuts: int | None = None
) -> Mapping:
    r"""Map a circuit to cells for the least delay, and then recover area within that delay.

    The result is the same on every device and for any number of threads.

    Args:
        circuit: What ``read_aiger`` returned.
        library: What ``read_genlib`` returned.
        device: The device; by default the ``device`` option decides.
        max_cuts: How many cuts each node keeps. By default it is 8, or 16 if the library has cells
            of more than four inputs.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("and.aag").write_text("aag 3 2 0 1 1\n2\n4\n6\n6 2 4\n")
        >>> _ = Path("cells.genlib").write_text("GATE and2 3 O=a*b; PIN * NONINV 1 999 2 0 2 0")
        >>> circuit, library = tw.logic.read_aiger("and.aag"), tw.logic.read_genlib("cells.genlib")
        >>> mapping = tw.logic.map_circuit(circuit, library)
        >>> mapping.area, mapping.delay
        (3.0, 2.0)
    """
    if not isinstance(circuit, Circuit) or not isinstance(library, Library):
        raise InvalidError(
            "map_circuit takes what read_aiger and read_genlib return, in that order"
        )
    table = build_matches(library.cells, len(circuit.levels) - 1)
    ports = name_ports(circuit)
    try:
        cover = choose_cells(circuit, table, max_cuts, device)
    except UncoveredError as error:
        raise InvalidError(_why_uncovered(ports.outputs[error.args[0]], table, library)) from None
    netlist = build_netlist(circuit, cover, table, library.cells, ports.aliases)
    names = name_nets(netlist, ports)
    counts = np.bincount(netlist.cells, minlength=len(library.cells)).tolist()
    area = math.fsum(cell.area * count for cell, count in zip(library.cells, counts, strict=True))
    path = _steps(netlist, names, device) if len(netlist.outputs) else ()
    delay = path[-1].arrival if path else 0.0
    return Mapping(
        area=_tidy(area),
        delay=delay,
        cells=len(netlist.cells),
        latches=len(circuit.latches),
        critical_path=path,
        _initial_values=circuit.latches,
        _model=circuit.name,
        _netlist=netlist,
        _names=names,
    )


def _steps(netlist: Netlist, names: NDArray[Any], device: str | None) -> tuple[Step, ...]:
    path = critical_path(netlist, device)
    cells = np.append(np.full(netlist.inputs, -1), netlist.cells)[path.nodes]
    cell_names = [*(cell.name for cell in netlist.library), None]
    columns = (names[path.nodes], cells, path.edges, path.arrivals)
    return tuple(
        Step(net, cell_names[cell], ("rise", "fall")[edge], _tidy(arrival))
        for net, cell, edge, arrival in zip(*(each.tolist() for each in columns), strict=True)
    )


def _tidy(total: float) -> float:
    """Without the last digits, which only show that decimals were summed in binary."""
    return float(f"{total:.11g}")


def _why_uncovered(output: str, table: Matches, library: Library) -> str:
    message = f"the library cannot cover the circuit: no cells were found for {quoted(output)}"
    functions = table.functions[table.pins[table.cells] == 2, 0] & 15
    lacks = [
        *["an inverter"] * (table.inverter is None),
        *["a two-input AND, NAND, OR or NOR"] * (not (np.bitwise_count(functions) & 1).any()),
    ]
    if lacks:
        message += f"; it lacks {' and '.join(lacks)}"
    if library.ignored:
        message += (
            f" (latches, and cells with several outputs or over {MAX_LEAVES} inputs such as "
            f"{quoted(library.ignored[0])}, are not used)"
        )
    return message
