"""From a library to the cut task's table: every cell under each order and polarity of its pins."""

import math
from functools import cache
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.logic.arrays import NONE, Floats, Longs, at_most
from tilewise.logic.cuts.lookup import MAX_LEAVES, VARIABLES, support
from tilewise.logic.cuts.problem import MAX_MATCHES, longest_delay
from tilewise.logic.mapping.formula import TRUE
from tilewise.logic.mapping.genlib import Cell

BUFFER = int(VARIABLES[0])
INVERTER = BUFFER ^ TRUE
_AREA_UNITS = 1 << 24  # for the largest cell, at most
_OUTLIER = 1000  # times the median
_RIVALS = 256  # twins that a cell is compared with, or many would take quadratic time


class Matches(NamedTuple):
    """The library's part of a ``CutProblem``, in the order of its fields."""

    functions: NDArray[np.uint32]
    cells: Longs
    wiring: Longs
    pins: Longs
    areas: Longs
    delays: Longs
    inverter: int | None


def build_matches(cells: tuple[Cell, ...], depth: int) -> Matches:
    """Costs become integers that are exact if ``depth`` levels leave room for all their digits."""
    pins = np.array([len(cell.pins) for cell in cells], np.int64)
    times = np.zeros((len(cells), MAX_LEAVES))
    for row, cell in zip(times, cells, strict=True):
        row[: len(cell.pins)] = [max(pin.rise, pin.fall) for pin in cell.pins]
    delays = _as_integers(times, longest_delay(depth))
    areas = _as_integers(np.array([cell.area for cell in cells]), _AREA_UNITS)

    parts: list[tuple[Any, Any, Any]] = [(np.zeros(0, np.uint64), pins[:0], pins[:0])]
    total = 0
    for number in _worth_matching(cells, areas, delays):
        functions, wiring = _variants(cells[number].function, delays[number, : pins[number]])
        parts.append((functions, np.full(len(wiring), number), wiring))
        at_most(total := total + len(wiring), MAX_MATCHES, "ways to wire the library's cells")
    functions, numbers, wiring = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(functions, kind="stable")
    words = np.stack([functions & np.uint64(NONE), functions >> np.uint64(32)], axis=1)[order]
    inverter = best_cell(cells, INVERTER, 1)
    return Matches(
        words.astype(np.uint32), numbers[order], wiring[order], pins, areas, delays, inverter
    )


def best_cell(cells: tuple[Cell, ...], function: int, pins: int) -> int | None:
    """Of the cells with this function, the one with the least product of area and delay."""

    def cost(number: int) -> tuple[float, float, float]:
        area = cells[number].area
        delay = max((max(pin.rise, pin.fall) for pin in cells[number].pins), default=0.0)
        return area * delay, area, delay

    fitting = (
        k for k, cell in enumerate(cells) if (cell.function, len(cell.pins)) == (function, pins)
    )
    return min(fitting, key=cost, default=None)


def _as_integers(values: Floats, limit: int) -> Longs:
    """Scaled by a power of ten, to within the limit.

    Libraries price cells out of use with huge numbers. Those are capped, and so cannot round all
    the others to zero.
    """
    positive = np.sort(values[values > 0])
    if not len(positive):
        return np.zeros(values.shape, np.int64)
    largest = max(min(positive[-1], _OUTLIER * positive[len(positive) // 2]), 1e-200)
    scaled = values * 10.0 ** math.floor(math.log10(limit / largest))
    return np.array(np.rint(np.minimum(scaled, limit)), np.int64)


def _worth_matching(cells: tuple[Cell, ...], areas: Longs, delays: Longs) -> list[int]:
    """Cells that read all their pins, and that no twin matches in both area and delays."""
    supports = support(np.array([cell.function for cell in cells], np.uint64))
    kept: dict[int, list[int]] = {}
    for number in np.lexsort((delays.sum(axis=1), areas)).tolist():
        if supports[number] == (1 << len(cells[number].pins)) - 1:
            twins = kept.setdefault(cells[number].function, [])
            if not (delays[twins[-_RIVALS:]] <= delays[number]).all(axis=1).any():
                twins.append(number)
    return sorted(number for twins in kept.values() for number in twins)


@cache
def _orders(pins: int) -> tuple[Longs, NDArray[np.uint64]]:
    """Each order of leaves for the pins, and which of the cell's rows each row of it reads."""
    leaves = np.array(list(permutations(range(pins))), np.int64)
    bits = np.arange(64)[:, None] >> leaves[:, None, :] & 1
    return leaves, (bits << np.arange(pins)).sum(axis=2).astype(np.uint64)


def _variants(function: int, delays: Longs) -> tuple[NDArray[np.uint64], Longs]:
    """Truth tables and wirings. Orders that no delay tells apart count once."""
    leaves, rows = _orders(len(delays))
    bits = (np.uint64(function) >> rows & np.uint64(1)) << np.arange(64, dtype=np.uint64)
    functions = bits.sum(axis=1, dtype=np.uint64)
    pin_of = np.argsort(leaves, axis=1)
    seen = zip(functions.tolist(), map(tuple, delays[pin_of].tolist()), strict=True)
    firsts: dict[object, int] = {}
    distinct = [row for row, key in enumerate(seen) if firsts.setdefault(key, row) == row]
    functions, shifts = functions[None, distinct], 4 * pin_of[distinct]
    wiring = (2 * np.arange(len(delays)) << shifts).sum(axis=1)[None]
    for leaf, variable in enumerate(VARIABLES[: len(delays)]):
        step = np.uint64(1 << leaf)
        flipped = (functions & variable) >> step | (functions & ~variable) << step
        functions = np.concatenate([functions, flipped])
        wiring = np.concatenate([wiring, wiring | 1 << shifts[:, leaf]])
    return functions.ravel(), wiring.ravel()
