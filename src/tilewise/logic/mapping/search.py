"""Choosing the cells: the least delay first, and then the least area that keeps it."""

import numpy as np

from tilewise.logic.arrays import NONE, Words
from tilewise.logic.cuts.problem import MAX_CUTS, CutProblem, check_cuts
from tilewise.logic.cuts.state import INVERTED, SIXTEENTHS, Cuts
from tilewise.logic.cuts.task import open_checked_cuts
from tilewise.logic.mapping.circuit import Circuit
from tilewise.logic.mapping.cover import Cover, trace_back
from tilewise.logic.mapping.matches import Matches
from tilewise.logic.mapping.recovery import recover_area

_EXACT_PASSES = 3


class UncoveredError(Exception):
    """Its argument is an output that the cells cannot compute."""


def choose_cells(
    circuit: Circuit, table: Matches, max_cuts: int | None, device: str | None
) -> Cover:
    widest = max(2, int(table.pins[table.cells].max(initial=0)))
    if max_cuts is None:
        max_cuts = 8 if widest <= 4 else MAX_CUTS
    problem = check_cuts(CutProblem(circuit.levels, circuit.fanins, *table, max_cuts, widest))
    inputs, nodes = int(circuit.levels[1]), int(circuit.levels[-1])
    outputs = circuit.outputs[circuit.outputs > 1]
    fanouts = np.bincount(np.append(circuit.fanins, outputs) >> 1, minlength=nodes)
    expected = np.repeat(np.maximum(fanouts, 1) * SIXTEENTHS, 2).reshape(-1, 2)

    with open_checked_cuts(problem, device) as passes:

        def read_cover() -> Cover:
            choices = (passes.read(name) for name in ("matches", "operands", "arrivals"))
            blank = np.zeros((nodes, 2), np.int64), np.zeros((nodes, 2), np.uint32)
            return Cover(problem.lookup, inputs, nodes, *choices, *blank)  # type: ignore

        passes.run("delay", references=expected)
        cover = read_cover()
        arrivals = np.where(circuit.outputs > 1, cover.arrivals.ravel()[circuit.outputs], 0)
        if (deadline := int(arrivals.max(initial=0))) == NONE:
            raise UncoveredError(int(arrivals.argmax()))
        _require(cover, outputs, deadline)
        # Trusting the last cover's readers alone would lock its choices in.
        expected = np.maximum((2 * expected + SIXTEENTHS * cover.readers) // 3, SIXTEENTHS)
        inverts = (cover.matches == INVERTED) & (cover.readers > 0)
        through = np.where(inverts, cover.required - cover.lookup.inverter_delay, NONE)
        required = np.minimum(cover.required, through[:, ::-1])
        passes.run("area", required=required, references=expected)
        cover = read_cover()
        truths = passes.read("cut_truths").view(np.int64)
        cuts = Cuts(passes.read("cut_sizes"), passes.read("cut_leaves"), truths, problem.max_cuts)
    for _ in range(_EXACT_PASSES):
        _require(cover, outputs, deadline)
        recover_area(cover, cuts)
    _require(cover, outputs, deadline)
    return cover


def _require(cover: Cover, outputs: Words, deadline: int) -> None:
    cover.readers.ravel()[:] = np.bincount(outputs, minlength=2 * cover.nodes)
    cover.required[:] = np.where(cover.readers, deadline, NONE)
    trace_back(cover)
