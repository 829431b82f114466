"""Exact area recovery: each node takes the cells that add the least area to the present cover.

A choice changes what the next one costs, so this runs on one thread of the host, whichever device
found the cuts. It looks only a bounded way back, or long chains would take quadratic time.
"""

from typing import NamedTuple

import numpy as np

from tilewise.compute import HostKernel
from tilewise.logic.arrays import NONE, Longs, Words
from tilewise.logic.cuts.lookup import AREA, DELAYS, MATCH_WORDS, MAX_LEAVES, SHAPE, find_span
from tilewise.logic.cuts.state import INPUT, INVERTED, Cuts
from tilewise.logic.mapping.cover import Cover, area_of, width_of

_RELEASED, _WEIGHED = 16, 48  # cells that are looked at, behind one node
_UNKNOWN, _IMPOSSIBLE = 1 << 50, 1 << 60  # areas


class _Work(NamedTuple):
    cover: Cover
    cuts: Cuts
    queue: Longs
    held: Longs  # a count, and then literals that stay in the cover until the node is done
    stamps: Longs  # for each literal, the last weighing that counted it
    clock: Longs
    old_leaves: Words


class _Option(NamedTuple):
    area: int
    arrival: int
    match: int
    leaves: Words


class _Options(NamedTuple):
    alone: _Option  # in time for the literal's readers
    inverted: _Option  # and through an inverter for its complement's too


def recover_area(cover: Cover, cuts: Cuts) -> None:
    literals, held = 2 * cover.nodes, 1 + 2 * MAX_LEAVES * (_RELEASED + 1)
    longs = (np.zeros(size, np.int64) for size in (literals + 1, held, literals, 1))
    _recover(_Work(cover, cuts, *longs, np.zeros(2 * MAX_LEAVES, np.uint32)))  # type: ignore


def _count_readers(work: _Work, literal: int, change: int, budget: int) -> None:
    """Add the literal's cell to the cover or take it out, with the cells that only it needs."""
    cover, queue, done, end = work.cover, work.queue, 0, 1
    queue[0] = literal
    while done < end:
        operands = cover.operands[queue[done] * MAX_LEAVES :]
        for k in range(width_of(cover, queue[done])):
            operand = operands[k]
            if cover.readers[operand] != (change < 0):
                cover.readers[operand] += change
            elif end < budget:
                cover.readers[operand] += change
                queue[end], end = operand, end + 1
            else:
                work.held[0] += 1
                work.held[work.held[0]] = operand
        done += 1


def _added_area(work: _Work, match: int, leaves: Words, enough: int) -> int:
    """Of a match and all that it needs, less what this weighing has counted already."""
    cover, queue, done, end = work.cover, work.queue, 0, 0
    row = cover.lookup.matches[match * MATCH_WORDS :]
    area: int = row[AREA]
    for k in range(row[SHAPE] >> MAX_LEAVES):
        queue[end] = 2 * leaves[k] + (row[SHAPE] >> k & 1)
        end += not cover.readers[queue[end]]
    while done < end and area <= enough:
        literal, done = queue[done], done + 1
        if work.stamps[literal] == work.clock[0]:
            continue
        if done > _WEIGHED:
            return _UNKNOWN
        work.stamps[literal] = work.clock[0]
        area += area_of(cover, literal)
        for k in range(width_of(cover, literal)):
            queue[end] = cover.operands[literal * MAX_LEAVES + k]
            end += not cover.readers[queue[end]]
    return area


def _better(area: int, arrival: int, best: _Option) -> bool:
    return area < best.area or (area == best.area and arrival < best.arrival)


def _options(work: _Work, literal: int) -> _Options:
    """The literal's present match is tried first, and then those of its node's cuts."""
    cover, cuts, lookup = work.cover, work.cuts, work.cover.lookup
    leaves = work.old_leaves[(literal & 1) * MAX_LEAVES :]
    for k in range(MAX_LEAVES):
        leaves[k] = cover.operands[literal * MAX_LEAVES + k] >> 1
    alone = inverted = _Option(_IMPOSSIBLE, NONE, NONE, leaves)
    in_time = min(cover.required[literal], NONE - 1)
    early = min(cover.required[literal ^ 1], NONE - 1) - lookup.inverter_delay
    begin = cover.matches[literal]
    end, first = begin + (begin < INPUT), (literal >> 1) * cuts.max_cuts
    for place in range(first, first + cuts.max_cuts + 1):
        for match in range(begin, end):
            row, arrival = lookup.matches[match * MATCH_WORDS :], 0
            for k in range(row[SHAPE] >> MAX_LEAVES):
                operand = 2 * leaves[k] + (row[SHAPE] >> k & 1)
                arrival = max(arrival, cover.arrivals[operand] + row[DELAYS + k])
            enough = inverted.area if arrival <= early else alone.area
            if arrival > in_time or row[AREA] > enough:
                continue
            work.clock[0] += 1
            area = _added_area(work, match, leaves, enough)
            if _better(area, arrival, alone):
                alone = _Option(area, arrival, match, leaves)
            if arrival <= early and _better(area, arrival, inverted):
                inverted = _Option(area, arrival, match, leaves)
        if place == first + cuts.max_cuts or not cuts.sizes[place]:
            break
        span = find_span(lookup, cuts.truths[place] ^ -(literal & 1))
        begin, end = (lookup.spans[span], lookup.spans[span + 1]) if span >= 0 else (0, 0)
        leaves = cuts.leaves[place * MAX_LEAVES :]
    return _Options(alone, inverted)


def _inverting(work: _Work, node: int, plain: _Options, negated: _Options) -> int:
    """The polarity that is best made by inverting the other, or -1."""
    cover, inverter = work.cover, work.cover.lookup.inverter_area
    needs_plain, needs_negated = cover.readers[2 * node] > 0, cover.readers[2 * node + 1] > 0
    from_plain, from_negated = plain.inverted.area + inverter, negated.inverted.area + inverter
    both = _IMPOSSIBLE
    if max(plain.alone.area, negated.alone.area) < _IMPOSSIBLE:
        work.clock[0] += 1
        both = 0
        for polarity in range(2):
            option = negated.alone if polarity else plain.alone
            both += _added_area(work, option.match, option.leaves, _UNKNOWN)
    if not needs_plain and not needs_negated:
        both = max(plain.alone.area, negated.alone.area)
    elif not needs_negated:
        if from_negated < plain.alone.area:
            return 0
        from_negated = _IMPOSSIBLE
    elif not needs_plain:
        if from_plain < negated.alone.area:
            return 1
        from_plain = _IMPOSSIBLE
    if both <= min(from_plain, from_negated):
        return -1
    return 1 if from_plain <= from_negated else 0


def _adopt(cover: Cover, literal: int, option: _Option) -> None:
    cover.matches[literal], cover.arrivals[literal] = option.match, option.arrival
    if option.match != NONE:
        shape = cover.lookup.matches[option.match * MATCH_WORDS + SHAPE]
        for k in range(shape >> MAX_LEAVES):
            cover.operands[literal * MAX_LEAVES + k] = 2 * option.leaves[k] + (shape >> k & 1)


def _count_node(work: _Work, node: int, change: int, budget: int) -> None:
    """Add the node's cells to the cover or take them out. Its outside readers stay."""
    cover = work.cover
    for literal in range(2 * node, 2 * node + 2):
        feeds_inverter = cover.matches[literal ^ 1] == INVERTED and cover.readers[literal ^ 1] > 0
        if cover.matches[literal] != INVERTED and (cover.readers[literal] or feeds_inverter):
            cover.readers[literal] += change * feeds_inverter
            _count_readers(work, literal, change, budget)


@HostKernel
def _recover(work: _Work) -> None:
    cover, unlimited = work.cover, 2 * work.cover.nodes + 1
    for node in range(cover.inputs, cover.nodes):
        work.held[0] = 0
        _count_node(work, node, -1, _RELEASED)
        plain, negated = _options(work, 2 * node), _options(work, 2 * node + 1)
        inverting = _inverting(work, node, plain, negated)
        for polarity in range(2):
            options = negated if polarity else plain
            _adopt(cover, 2 * node + polarity, options.alone if inverting < 0 else options.inverted)
        if inverting >= 0:
            literal = 2 * node + inverting
            cover.matches[literal], cover.operands[literal * MAX_LEAVES] = INVERTED, literal ^ 1
            cover.arrivals[literal] = cover.arrivals[literal ^ 1] + cover.lookup.inverter_delay
        _count_node(work, node, 1, unlimited)
        for k in range(work.held[0]):
            literal = work.held[k + 1]
            cover.readers[literal] -= 1
            if not cover.readers[literal]:
                _count_readers(work, literal, -1, unlimited)
