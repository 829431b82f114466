"""Which lane of a warp takes which row, column and term of a box.

Any assignment gives the same sums, so the one with the fewest bank conflicts is taken. The lanes
that read together take four terms of a few rows. They meet no conflict if, in the offsets within a
line of shared memory, the terms differ in some bits and the rows in the others.
"""

from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from tilewise.compute.cuda.contract.route import LINE
from tilewise.tables.elementwise import Ints

_SAMPLED_STEPS = 4
_SCALE = 1000  # means are whole numbers, so that ties fall alike on every host


class Seating(NamedTuple):
    """Orders for the rows, the columns and the terms."""

    rows: Ints
    columns: Ints
    terms: Ints
    turns: tuple[float, float]  # that a read of A and a read of B take, 1 without conflicts


def seat(rows: Ints, columns: Ints, terms: Ints, itemsize: int) -> Seating:
    """All are given by their offsets in bytes; ``terms`` has a row for A and one for B."""
    unit = max(itemsize, 4)
    banks = LINE // unit
    of_terms = np.concatenate([_orders(each // unit, banks, 4) for each in terms])
    # Neighbouring 16-bit terms share a word, and a word that is read twice is no conflict.
    found = []
    for lines, offsets in zip((rows, columns), terms, strict=True):
        orders = _orders(lines // unit, banks, banks // 4)
        sample = _groups(offsets[of_terms], 4)[:, :: max(1, len(offsets) // 4 // _SAMPLED_STEPS)]
        turns = _turns(_groups(lines[orders], banks // 4), sample, unit, banks)
        found.append((orders[turns.argmin(axis=1)], turns.min(axis=1)))
    (of_rows, row_turns), (of_columns, column_turns) = found
    best = (2 * row_turns + column_turns).argmin()
    taken = row_turns[best] / _SCALE, column_turns[best] / _SCALE
    return Seating(of_rows[best], of_columns[best], of_terms[best], taken)


@cache
def _ranks(banks: int, together: int) -> Ints:
    """For each choice of bits, the banks' ranks when those that differ only there are adjacent."""
    bits = range(banks.bit_length() - 1)
    masks = [
        sum(1 << bit for bit in some) for some in combinations(bits, together.bit_length() - 1)
    ]
    ranks: Ints = (np.arange(banks) & ~np.array(masks)[:, None]).argsort(kind="stable").argsort()
    return ranks


def _orders(places: Ints, banks: int, together: int) -> Ints:
    """Some orders in which each ``together`` neighbours may lie in banks of their own."""
    bank, by_place = places % banks, places.argsort(kind="stable")
    by_bank = by_place[bank[by_place].argsort(kind="stable")]
    repeat = np.empty_like(bank)
    repeat[by_bank] = np.arange(len(bank)) - bank[by_bank].searchsorted(bank[by_bank])
    return np.vstack([by_place, (repeat * banks + _ranks(banks, together)[:, bank]).argsort()])


def _groups(offsets: Ints, size: int) -> Ints:
    """Rows cut into groups; the last element fills the last group."""
    count = offsets.shape[1]
    padded = np.minimum(np.arange(-(-count // size) * size), count - 1)
    return offsets[:, padded].reshape(len(offsets), -1, size)


def _turns(lines: Ints, terms: Ints, unit: int, banks: int) -> Ints:
    """The mean of the most words in one bank, by order of the terms and of the lines."""
    lines = lines[:, :: max(1, lines.shape[1] // 4)]
    sums = lines[None, :, None, :, :, None] + terms[:, None, :, None, None, :]
    words = np.sort(sums.reshape(-1, banks) // unit)
    places = words % banks + banks * np.arange(len(words))[:, None]
    distinct = np.diff(words, prepend=-1) > 0
    counts = np.bincount(places[distinct], minlength=words.size).reshape(-1, banks)
    turns: Ints = counts.max(axis=1).reshape(len(terms), len(lines), -1).sum(axis=2)
    return turns * _SCALE // (len(counts) // turns.size)
