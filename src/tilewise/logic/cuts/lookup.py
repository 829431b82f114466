"""The table from functions to cells, arranged so that one probe finds both polarities."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.logic.arrays import NONE, Longs, Words

MAX_LEAVES = 6
# The truth table of each leaf: bit ``m`` of a table is its value where the leaves spell ``m``.
VARIABLES = np.array(
    [sum(1 << m for m in range(64) if m >> leaf & 1) for leaf in range(MAX_LEAVES)], np.uint64
)
# The columns of a match. Delays are in the order of the leaves, and bit ``k`` of the shape says
# that leaf ``k`` is inverted; the number of leaves stands above those bits.
AREA, SHAPE, DELAYS, MATCH_WORDS = 0, 1, 2, 8


class Lookup(NamedTuple):
    buckets: Words  # where each hash's keys begin
    mask: int  # the number of buckets, less one
    keys: Longs  # functions or their complements, whichever has its lowest bit clear
    spans: Words  # for each key, the begin and end of its matches, then of its complement's
    matches: Words
    variables: Longs
    inverter_area: int
    inverter_delay: int  # NONE without an inverter


def support(functions: NDArray[np.uint64]) -> Longs:
    """A bit for each leaf that a function depends on."""
    bits = np.zeros(len(functions), np.int64)
    for leaf, variable in enumerate(VARIABLES):
        bits |= ((functions >> np.uint64(1 << leaf) ^ functions) & ~variable != 0) << leaf
    return bits


def build_lookup(
    functions: NDArray[np.uint64],
    wiring: Words,
    widths: Longs,
    areas: Words,
    delays: Words,
    inverter: tuple[int, int] | None,
) -> Lookup:
    """All but ``inverter``, which is an area and a delay, have a row for each match."""
    matches = np.zeros((len(functions), MATCH_WORDS), np.uint32)
    shapes = widths << MAX_LEAVES
    for pin in range(MAX_LEAVES):
        rows = np.flatnonzero(widths > pin)
        leaves, inverted = np.divmod(wiring[rows] >> 4 * pin & 15, 2)
        matches[rows, DELAYS + leaves] = delays[rows, pin]
        shapes[rows] |= inverted << leaves
    matches[:, AREA], matches[:, SHAPE] = areas, shapes

    distinct, begins, counts = np.unique(functions, return_index=True, return_counts=True)
    flipped = distinct.view(np.int64) & 1
    keys, slots = np.unique(distinct.view(np.int64) ^ -flipped, return_inverse=True)
    spans = np.zeros((len(keys), 2, 2), np.uint32)
    spans[slots, flipped] = np.stack([begins, begins + counts], axis=1)
    mask = (2 << len(keys).bit_length()) - 1
    untyped: Any = hash_of
    hashes = untyped(keys) & mask
    order = np.argsort(hashes, kind="stable")
    buckets = np.searchsorted(hashes[order], np.arange(mask + 2)).astype(np.uint32)
    variables = VARIABLES.view(np.int64)
    return Lookup(
        buckets, mask, keys[order], spans[order], matches, variables, *(inverter or (0, NONE))
    )


def hash_of(key: int) -> int:
    """The products stay below 2**63."""
    mixed = (key & NONE) * 0x2545F491 + (key >> 32 & NONE) * 0x1B873593
    return ((mixed ^ mixed >> 32) & NONE) * 0x61C88647 >> 24


def find_span(lookup: Lookup, function: int) -> int:
    """Where the function's matches are given in ``spans``, or -1. Its complement's are at ^ 2."""
    flipped = function & 1
    key = function ^ -flipped
    bucket = hash_of(key) & lookup.mask
    slot: int = lookup.buckets[bucket]
    while slot < lookup.buckets[bucket + 1]:
        if lookup.keys[slot] == key:
            return 4 * slot + 2 * flipped
        slot += 1
    return -1
