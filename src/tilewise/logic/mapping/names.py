"""Names that BLIF can hold: single words, each of one net."""

import re
import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.logic.arrays import Longs
from tilewise.logic.mapping.circuit import Circuit
from tilewise.logic.mapping.netlist import Netlist
from tilewise.text import quoted

# These would end a word, a line or a pin's name, or begin a comment or a command.
_UNSAFE = re.compile(r"[\s\x00-\x1f\x7f-\x9f#=]|\\\Z|\A\.")


class Ports(NamedTuple):
    """Each list ends with the nets of the latches."""

    inputs: list[str]
    outputs: list[str]
    aliases: Longs  # outputs that are an input and have its name, and so need no gate


def as_word(name: str) -> str:
    return _UNSAFE.sub("_", name)


def name_ports(circuit: Circuit) -> Ports:
    """Given names stay if they can, and ports without one are named as ABC names them."""
    inputs, outputs, latches = circuit.inputs, len(circuit.outputs), len(circuit.latches)
    given = circuit.input_names | {inputs + k: name for k, name in circuit.output_names.items()}
    wanted = [*_numbered("pi", inputs - latches), *_numbered("lo", latches)]
    wanted += [*_numbered("po", outputs - latches), *_numbered("li", latches)]
    for port, name in given.items():
        wanted[port] = as_word(name)
        if inputs - latches <= port < inputs:
            wanted[port + outputs] = f"{wanted[port]}_in"
    owners: dict[str, int] = {}
    intact = (port for port in sorted(given) if wanted[port] == given[port])
    for port in (*intact, *range(len(wanted))):
        owners.setdefault(wanted[port], port)
    aliases: dict[int, int] = {}
    for port, name in enumerate(wanted):
        if (owner := owners[name]) == port:
            continue
        passes_on = owner < inputs <= port and circuit.outputs[port - inputs] == 2 * owner + 2
        if passes_on and aliases.setdefault(owner, port) == port:
            continue
        wanted[port] = f"{name}_{port}"
        while owners.setdefault(wanted[port], port) != port:
            wanted[port] += "_"
    if changed := [port for port in sorted(given) if wanted[port] != given[port]]:
        warnings.warn(
            f"{len(changed)} of the circuit's names repeat or cannot stand in BLIF, and were "
            f"changed, as {quoted(given[changed[0]])} to {quoted(wanted[changed[0]])}",
            stacklevel=3,
        )
    return Ports(wanted[:inputs], wanted[inputs:], np.array([*aliases.values()], np.int64) - inputs)


def name_nets(netlist: Netlist, ports: Ports) -> NDArray[Any]:
    taken = re.findall(r"^n(_*)[0-9]+$", "\n".join(ports.inputs + ports.outputs), re.MULTILINE)
    lengths = set(map(len, taken))
    prefix = "n" + "_" * next(k for k in range(len(lengths) + 1) if k not in lengths)
    inner = [f"{prefix}{gate}" for gate in range(len(netlist.cells))]
    names = np.array(ports.inputs + inner, object)
    names[netlist.outputs] = np.array(ports.outputs, object)
    return names


def _numbered(prefix: str, count: int) -> list[str]:
    digits = len(str(count - 1))
    return [f"{prefix}{number:0{digits}}" for number in range(count)]
