"""What a cut pass works on, and its validation."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tilewise import InvalidError, TooLargeError
from tilewise.logic.arrays import (
    NONE,
    Longs,
    Words,
    as_count,
    as_integers,
    as_levels,
    as_words,
    at_most,
    level_starts,
    require,
)
from tilewise.logic.cuts.lookup import MAX_LEAVES, VARIABLES, Lookup, build_lookup, support

MAX_CUTS = 16
MAX_MATCHES = 1 << 22


@dataclass(frozen=True, eq=False)
class CutProblem:
    """An and-inverter graph, cells, and a table of the functions that they compute.

    A literal is twice a node's number, plus one if it is inverted. All numbers must fit ``uint32``.

    Args:
        levels: The first node of each level, and then the number of nodes, which is at most 2²⁵.
            Level 0 is the inputs.
        fanins: For each further node, the two literals of earlier levels whose conjunction it is.
        functions: For each row of the table, the low and high word of a truth table over six
            leaves, in ascending order. It depends on just the first k leaves if its cell has k
            pins.
        cells: For each row, the cell that computes its function.
        wiring: For each row, four bits for each pin, the first pin lowest. They hold twice the
            pin's leaf, plus one if it is inverted.
        pins: Each cell's number of inputs.
        areas: Each cell's area.
        delays: The delay from each pin, of shape (cells, 6). A delay times twice the graph's depth
            must fit 32 bits.
        inverter: The cell that inverts, if there is one.
        max_cuts: How many cuts each node keeps, from 1 to 16.
        max_leaves: How many leaves a cut may have, from 2 to 6.

    Examples:
        >>> nand = dict(functions=[[0x77777777] * 2], cells=[0], wiring=[0x20])
        >>> cells = dict(pins=[2], areas=[32], delays=[[10, 10, 0, 0, 0, 0]])
        >>> one_gate = tw.logic.CutProblem(levels=[0, 2, 3], fanins=[[0, 2]], **nand, **cells)
    """

    levels: ArrayLike
    fanins: ArrayLike
    functions: ArrayLike
    cells: ArrayLike
    wiring: ArrayLike
    pins: ArrayLike
    areas: ArrayLike
    delays: ArrayLike
    inverter: int | None = None
    max_cuts: int = 8
    max_leaves: int = MAX_LEAVES


class CheckedCuts(NamedTuple):
    levels: Longs
    fanins: Words  # a row for every node, the inputs included
    lookup: Lookup
    max_cuts: int
    max_leaves: int


def check_cuts(problem: CutProblem) -> CheckedCuts:
    if not isinstance(problem, CutProblem):
        raise InvalidError(f"expected a CutProblem, not {type(problem).__name__}")
    max_cuts = as_count(problem.max_cuts, "max_cuts", 1, MAX_CUTS)
    max_leaves = as_count(problem.max_leaves, "max_leaves", 2, MAX_LEAVES)
    levels = as_levels(problem.levels)
    fanins = _check_fanins(problem.fanins, levels)
    return CheckedCuts(levels, fanins, _check_table(problem, len(levels) - 1), max_cuts, max_leaves)


def longest_delay(depth: int) -> int:
    """A level adds at most a cell and an inverter, and arrivals stay below ``NONE``."""
    return (NONE - 1) // (2 * depth)


def _check_fanins(values: ArrayLike, levels: Longs) -> Words:
    inputs = int(levels[1])
    fanins = as_words(values, "fanins", (int(levels[-1]) - inputs, 2))
    require(
        fanins >> 1 < level_starts(levels)[inputs:, None],
        lambda row: (
            f"fanins[{row}], of node {inputs + row}, are the literals {fanins[row].tolist()}; "
            "both must be of earlier levels"
        ),
    )
    return np.concatenate([np.zeros((inputs, 2), np.uint32), fanins])


def _check_table(problem: CutProblem, depth: int) -> Lookup:
    pins = as_integers(problem.pins, "pins", (None,), below=MAX_LEAVES + 1)
    areas = as_words(problem.areas, "areas", (len(pins),))
    delays = as_words(problem.delays, "delays", (len(pins), MAX_LEAVES))
    delays[np.arange(MAX_LEAVES) >= pins[:, None]] = 0
    if delays.max(initial=0) > longest_delay(depth):
        raise TooLargeError(
            f"cell {delays.argmax() // MAX_LEAVES} has a delay of {delays.max()}; over {depth} "
            f"levels, arrivals fit 32 bits only with delays up to {longest_delay(depth)}"
        )
    inverter = None
    if problem.inverter is not None:
        cell = as_count(problem.inverter, "inverter", 0, len(pins) - 1)
        if pins[cell] != 1:
            raise InvalidError(f"the inverter, cell {cell}, has {pins[cell]} pins")
        inverter = int(areas[cell]), int(delays[cell, 0])

    words = as_words(problem.functions, "functions", (None, 2)).astype(np.uint64)
    at_most(len(words), MAX_MATCHES, "rows of the table")
    functions = words[:, 0] | words[:, 1] << np.uint64(32)
    require(
        functions[1:] >= functions[:-1],
        lambda row: f"functions[{row + 1}] is less than the one before it; sort the table",
    )
    cells = as_integers(problem.cells, "cells", (len(words),), below=len(pins))
    wiring = as_words(problem.wiring, "wiring", (len(words),))
    widths = pins[cells]
    every_leaf = (1 << widths) - 1
    wired = np.zeros_like(every_leaf)
    for pin in range(len(VARIABLES)):
        wired |= (pin < widths) << (wiring >> (4 * pin + 1) & 7).astype(np.int64)
    require(
        (wired == every_leaf) & (wiring >> 4 * widths == 0),
        lambda row: (
            f"wiring[{row}] is {wiring[row]:#x}; it must give each of the {widths[row]} pins of "
            f"cell {cells[row]} a different leaf below {widths[row]}"
        ),
    )
    require(
        support(functions) == every_leaf,
        lambda row: (
            f"functions[{row}] must depend on just the first {widths[row]} leaves, "
            f"since cell {cells[row]} has that many pins"
        ),
    )
    return build_lookup(functions, wiring, widths, areas[cells], delays[cells], inverter)
