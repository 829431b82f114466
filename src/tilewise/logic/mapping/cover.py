"""The cells that the outputs need: their readers, their required times, and their area."""

from typing import NamedTuple

from tilewise.compute import HostKernel
from tilewise.logic.arrays import Longs, Words
from tilewise.logic.cuts.lookup import AREA, DELAYS, MATCH_WORDS, MAX_LEAVES, SHAPE, Lookup
from tilewise.logic.cuts.state import INPUT, INVERTED


class Cover(NamedTuple):
    """Arrays have a row for each node and a column for each polarity."""

    lookup: Lookup
    inputs: int  # nodes of level 0
    nodes: int
    matches: Words
    operands: Words
    arrivals: Words
    readers: Longs
    required: Words  # by readers other than the node's own inverter


def width_of(cover: Cover, literal: int) -> int:
    match = cover.matches[literal]
    if match >= INPUT:
        return int(match == INVERTED)
    return int(cover.lookup.matches[match * MATCH_WORDS + SHAPE] >> MAX_LEAVES)


def area_of(cover: Cover, literal: int) -> int:
    match = cover.matches[literal]
    if match >= INPUT:
        return cover.lookup.inverter_area if match == INVERTED else 0
    return int(cover.lookup.matches[match * MATCH_WORDS + AREA])


@HostKernel
def trace_back(cover: Cover) -> None:
    """Spread readers and required times from the outputs, which alone have them on entry."""
    for literal in range(2 * cover.nodes - 1, -1, -1):
        match, other = cover.matches[literal], literal ^ 1
        time = cover.required[literal]
        if cover.matches[other] == INVERTED and cover.readers[other]:
            cover.readers[literal] += 1
            time = min(time, cover.required[other] - cover.lookup.inverter_delay)
        if match >= INPUT or not cover.readers[literal]:
            continue
        row = cover.lookup.matches[match * MATCH_WORDS :]
        for k in range(row[SHAPE] >> MAX_LEAVES):
            operand = cover.operands[literal * MAX_LEAVES + k]
            cover.readers[operand] += 1
            cover.required[operand] = min(cover.required[operand], time - row[DELAYS + k])
