"""A circuit as the mapper takes it: without constants, repeats or unused gates, and levelised."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewise.compute import HostKernel
from tilewise.logic.arrays import NONE, Bytes, Longs, Words
from tilewise.logic.cuts.lookup import hash_of

_UNSEEN, _OPEN = NONE, NONE - 1


@dataclass(frozen=True, eq=False)
class Circuit:
    """An and-inverter graph, as ``read_aiger`` returns it.

    Node 0 is constant false, which only outputs read, and the inputs follow it. The graph is the
    logic between the latches: their present values are its last inputs, and their next values its
    last outputs.

    Attributes:
        name: The circuit's name, from that of its file.
        levels: The first node of each level, as a ``CutProblem`` takes it.
        fanins: The two literals of each gate, as a ``CutProblem`` takes them.
        outputs: The literal of each output.
        input_names: The names of the inputs that have one, by their numbers.
        output_names: Likewise for the outputs.
        latches: The initial value of each latch: 0, 1, or 2 for none.
    """

    name: str
    levels: Longs
    fanins: Words
    outputs: Words
    input_names: dict[int, str]
    output_names: dict[int, str]
    latches: tuple[int, ...] = ()

    @property
    def inputs(self) -> int:
        """The number of inputs, with the latches."""
        return int(self.levels[1]) - 1


class CycleError(Exception):
    """Its argument is a gate that depends on itself."""


class _Rebuild(NamedTuple):
    gates: Words  # as given
    first: int  # the first node that is a gate
    nodes: int
    became: Words  # for each given node, its literal in the new graph
    stack: Words
    table: Words  # new nodes by the hash of their fanins
    mask: int
    fanins: Words
    depths: Words


def levelise(inputs: int, gates: Words, outputs: Words) -> tuple[Longs, Words, Words]:
    """Levels, fanins and outputs. Gate ``k`` is node ``1 + inputs + k``, in any order of use."""
    first, nodes = 1 + inputs, 1 + inputs + len(gates)
    became = np.full(nodes, _UNSEEN, np.uint32)
    became[:first] = 2 * np.arange(first)
    mask = (2 << len(gates).bit_length()) - 1
    stack, table, depths = (np.zeros(size, np.uint32) for size in (nodes, mask + 1, nodes))
    fanins, used = np.zeros((nodes, 2), np.uint32), np.zeros(nodes, np.uint8)
    work = _Rebuild(
        np.ascontiguousarray(gates), first, nodes, became, stack, table, mask, fanins, depths
    )
    outputs = outputs.copy()
    if looped := _rebuild(work, outputs, len(outputs), used):
        raise CycleError(looped - first)
    used[:first] = True
    order = np.flatnonzero(used)
    order = order[np.argsort(depths[order], kind="stable")]
    literal = np.zeros(nodes, np.uint32)
    literal[order] = 2 * np.arange(len(order))
    levels = np.append(0, np.cumsum(np.bincount(depths[order])))
    fanins = fanins[order[first:]]
    return levels, literal[fanins >> 1] | fanins & 1, literal[outputs >> 1] | outputs & 1


def _conjoin(work: _Rebuild, low: int, high: int, fresh: int) -> int:
    """The literal of ``low & high``, which is node ``fresh`` if the graph lacks it."""
    if low == 0 or low == high ^ 1:
        return 0
    if low == 1 or low == high:
        return high
    slot = hash_of(high << 32 | low) & work.mask
    while work.table[slot]:
        node: int = work.table[slot]
        if work.fanins[2 * node] == low and work.fanins[2 * node + 1] == high:
            return 2 * node
        slot = slot + 1 & work.mask
    work.table[slot], work.fanins[2 * fresh], work.fanins[2 * fresh + 1] = fresh, low, high
    work.depths[fresh] = 1 + max(work.depths[low >> 1], work.depths[high >> 1])
    return 2 * fresh


@HostKernel
def _rebuild(work: _Rebuild, outputs: Words, count: int, used: Bytes) -> int:
    """Returns a node on a cycle, or 0."""
    became, fresh = work.became, work.first
    for root in range(work.first, work.nodes):
        work.stack[0], height = root, int(became[root] == _UNSEEN)
        while height:
            node: int = work.stack[height - 1]
            became[node] = _OPEN
            a, b = work.gates[2 * (node - work.first)], work.gates[2 * (node - work.first) + 1]
            pending = a >> 1 if became[a >> 1] >= _OPEN else b >> 1
            if became[pending] == _OPEN:
                return node
            if became[pending] == _UNSEEN:
                work.stack[height], height = pending, height + 1
                continue
            a, b = became[a >> 1] ^ a & 1, became[b >> 1] ^ b & 1
            became[node] = _conjoin(work, min(a, b), max(a, b), fresh)
            fresh, height = fresh + (became[node] == 2 * fresh), height - 1
    for k in range(count):
        outputs[k] = became[outputs[k] >> 1] ^ outputs[k] & 1
        used[outputs[k] >> 1] = 1
    for node in range(fresh - 1, work.first - 1, -1):
        if used[node]:
            used[work.fanins[2 * node] >> 1] = used[work.fanins[2 * node + 1] >> 1] = 1
    return 0
