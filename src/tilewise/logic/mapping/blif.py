"""Writing a netlist as mapped BLIF."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.logic.mapping.genlib import Cell
from tilewise.logic.mapping.names import as_word
from tilewise.logic.mapping.netlist import Netlist

_NAMES_A_LINE, _GATES_A_PART = 8, 1 << 16


def blif_parts(
    model: str, netlist: Netlist, names: NDArray[Any], latches: tuple[int, ...]
) -> Iterator[str]:
    yield f".model {as_word(model) or 'circuit'}\n"
    sources, sinks = names[: netlist.inputs].tolist(), names[netlist.outputs].tolist()
    inputs, outputs = len(sources) - len(latches), len(sinks) - len(latches)
    yield _listing(".inputs", sources[:inputs])
    yield _listing(".outputs", sinks[:outputs])
    for following, present, initial in zip(sinks[outputs:], sources[inputs:], latches, strict=True):
        yield f".latch {following} {present} {initial}\n"
    templates = np.array([_template(cell) for cell in netlist.library], object)
    nets = np.column_stack([netlist.pins, np.arange(netlist.inputs, len(names))])
    for start in range(0, len(nets), _GATES_A_PART):
        part = slice(start, start + _GATES_A_PART)
        template = "".join(templates[netlist.cells[part]].tolist())
        yield template % tuple(names[nets[part][nets[part] >= 0]].tolist())
    yield ".end\n"


def _listing(command: str, names: list[str]) -> str:
    lines = (" ".join(names[k : k + _NAMES_A_LINE]) for k in range(0, len(names), _NAMES_A_LINE))
    return f"{command} " + " \\\n ".join(lines) + "\n" if names else ""


def _template(cell: Cell) -> str:
    words = (cell.name, *(pin.name for pin in cell.pins), cell.output)
    name, *pins = (word.replace("%", "%%") for word in words)
    return f".gate {name} {' '.join(f'{pin}=%s' for pin in pins)}\n"
