"""A cut pass on the CPU. It is the authority: ``cuts.cu`` must give the same bytes."""

from typing import NamedTuple

from tilewise.compute import HostKernel
from tilewise.logic.arrays import NONE, Longs
from tilewise.logic.cuts.lookup import AREA, DELAYS, MATCH_WORDS, MAX_LEAVES, SHAPE, find_span
from tilewise.logic.cuts.problem import MAX_CUTS
from tilewise.logic.cuts.state import (
    INPUT,
    INVERTED,
    LATE,
    MAX_FLOW,
    NO_MATCH,
    SIXTEENTHS,
    Cuts,
    Goal,
    Pass,
)

# A cut in scratch: its leaves, ended by NONE, and then these words. Each polarity has a Cost.
_SIZE, _SIGNATURE, _TRUTH, _PRIMARY, _SECONDARY, _COSTS, _CUT = 7, 8, 9, 10, 11, 12, 18
_OF_FANIN = (MAX_CUTS + 1) * _CUT
_CANDIDATES = (MAX_CUTS + 1) ** 2 + 1
SCRATCH = 2 * _OF_FANIN + _CANDIDATES * _CUT + MAX_CUTS + 16


class Signal(NamedTuple):
    arrival: int
    flow: int


class Cost(NamedTuple):
    primary: int
    secondary: int
    match: int


def _signal(p: Pass, match: int, leaves: Longs) -> Signal:
    row = p.lookup.matches[match * MATCH_WORDS :]
    arrival, flow, shape = 0, row[AREA], row[SHAPE]
    for k in range(shape >> MAX_LEAVES):
        operand = 2 * leaves[k] + (shape >> k & 1)
        arrival = max(arrival, p.literals.arrivals[operand] + row[DELAYS + k])
        flow += p.literals.flows[operand]
    return Signal(arrival, flow)


def _cost(goal: Goal, literal: int, signal: Signal, match: int) -> Cost:
    arrival, flow = signal
    if arrival >= NONE:
        return Cost(NO_MATCH, 0, NONE)
    primary, secondary = (flow, arrival) if goal.area_first else (arrival, flow)
    late = arrival - goal.required[literal]
    return Cost(LATE + late if late > 0 else primary, secondary, match)


def _cheaper(a: Cost, b: Cost) -> bool:
    return a.primary < b.primary or (a.primary == b.primary and a.secondary < b.secondary)


def _load_cuts(cuts: Cuts, literal: int, out: Longs) -> int:
    """The fanin itself, then the cuts that it kept. Returns how many that makes."""
    node, invert = literal >> 1, -(literal & 1)
    out[0], out[1], out[_SIZE], out[_SIGNATURE] = node, NONE, 1, 1 << (node & 31)
    out[_TRUTH] = ~0x5555555555555555 ^ invert
    count, place = 1, node * cuts.max_cuts
    while count <= cuts.max_cuts and cuts.sizes[place]:
        cut, size, signature = out[count * _CUT :], cuts.sizes[place], 0
        for k in range(size):
            cut[k] = cuts.leaves[place * MAX_LEAVES + k]
            signature |= 1 << (cut[k] & 31)
        cut[size], cut[_SIZE], cut[_SIGNATURE] = NONE, size, signature
        cut[_TRUTH] = cuts.truths[place] ^ invert
        count, place = count + 1, place + 1
    return count


def _count_bits(word: int) -> int:
    word -= word >> 1 & 0x55555555
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    return (word + (word >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24 & 0xFF


def _unite(a: Longs, b: Longs, out: Longs, max_leaves: int) -> int:
    """Merge the leaves. Returns a byte each for the places of a's and b's, or 0 if too many."""
    i = j = size = places = 0
    while True:
        leaf = min(a[i], b[j])
        out[size] = leaf
        if leaf == NONE:
            out[_SIZE] = size
            return places
        if size == max_leaves:
            return 0
        in_a, in_b = int(a[i] == leaf), int(b[j] == leaf)
        places |= (in_a | in_b << 8) << size
        i, j, size = i + in_a, j + in_b, size + 1


def _is_new(candidates: Longs, count: int) -> bool:
    cut = candidates[count * _CUT :]
    for earlier in range(count):
        other = candidates[earlier * _CUT :]
        if other[_SIGNATURE] == cut[_SIGNATURE]:
            k = 0
            while cut[k] == other[k]:
                if cut[k] == NONE:
                    return False
                k += 1
    return True


def _stretch(cut: Longs, places: int, size: int, variables: Longs) -> int:
    """The cut's truth table, with each leaf moved up to its place among ``size`` leaves."""
    truth: int = cut[_TRUTH]
    leaf = cut[_SIZE]
    while leaf < size and leaf:
        size -= 1
        if places >> size & 1:
            leaf -= 1
            shift = (1 << size) - (1 << leaf)
            moved = (truth >> shift ^ truth) & variables[leaf] & ~variables[size]
            truth ^= moved ^ moved << shift
    return truth


def _weigh(p: Pass, node: int, cut: Longs) -> None:
    """Find each polarity's best match. The cut costs what the better of the two does."""
    span = find_span(p.lookup, cut[_TRUTH])
    least = Cost(NO_MATCH, 0, NONE)
    for polarity in range(2):
        best = Cost(NO_MATCH, 0, NONE)
        if span >= 0:
            bounds = p.lookup.spans[span ^ 2 * polarity :]
            for match in range(bounds[0], bounds[1]):
                cost = _cost(p.goal, 2 * node + polarity, _signal(p, match, cut), match)
                if _cheaper(cost, best):
                    best = cost
        out = cut[_COSTS + 3 * polarity :]
        out[0], out[1], out[2] = best
        if _cheaper(best, least):
            least = best
    cut[_PRIMARY], cut[_SECONDARY] = least.primary, least.secondary


def _precedes(a: Longs, b: Longs) -> bool:
    if a[_PRIMARY] != b[_PRIMARY]:
        return bool(a[_PRIMARY] < b[_PRIMARY])
    return bool(a[_SIZE] < b[_SIZE] if a[_SIZE] != b[_SIZE] else a[_SECONDARY] < b[_SECONDARY])


def _enumerate(p: Pass, node: int, scratch: Longs, candidates: Longs, ranking: Longs) -> int:
    """List the survivors' offsets in ``ranking``, and return their number."""
    first, second = scratch, scratch[_OF_FANIN:]
    firsts = _load_cuts(p.cuts, p.fanins[2 * node], first)
    seconds = _load_cuts(p.cuts, p.fanins[2 * node + 1], second)
    count = 0
    for i in range(firsts):
        for j in range(seconds):
            a, b, cut = first[i * _CUT :], second[j * _CUT :], candidates[count * _CUT :]
            signature = a[_SIGNATURE] | b[_SIGNATURE]
            if _count_bits(signature) > p.max_leaves:
                continue
            cut[_SIGNATURE], places = signature, _unite(a, b, cut, p.max_leaves)
            if not places or not _is_new(candidates, count):
                continue
            cut[_TRUTH] = _stretch(a, places, cut[_SIZE], p.lookup.variables)
            cut[_TRUTH] &= _stretch(b, places >> 8, cut[_SIZE], p.lookup.variables)
            _weigh(p, node, cut)
            rank = min(count, p.cuts.max_cuts)
            while rank and _precedes(cut, candidates[ranking[rank - 1] :]):
                ranking[rank] = ranking[rank - 1]
                rank -= 1
            ranking[rank] = count * _CUT
            count += 1
    return min(count, p.cuts.max_cuts)


def _store_cuts(cuts: Cuts, node: int, candidates: Longs, ranking: Longs, kept: int) -> None:
    for rank in range(cuts.max_cuts):
        place = node * cuts.max_cuts + rank
        if rank >= kept and not cuts.sizes[place]:
            break
        cut = candidates[ranking[min(rank, kept - 1)] :]
        size, truth = (cut[_SIZE], cut[_TRUTH]) if rank < kept else (0, 0)
        cuts.sizes[place], cuts.truths[place] = size, truth
        for k in range(MAX_LEAVES):
            cuts.leaves[place * MAX_LEAVES + k] = cut[k] if k < size else 0


def _choose_match(p: Pass, literal: int, candidates: Longs, ranking: Longs, kept: int) -> Signal:
    """Store the literal's best match and its operands."""
    best, leaves = Cost(NO_MATCH, 0, NONE), candidates
    for rank in range(kept):
        cut = candidates[ranking[rank] :]
        found = cut[_COSTS + 3 * (literal & 1) :]
        cost = Cost(found[0], found[1], found[2])
        if _cheaper(cost, best) or (not _cheaper(best, cost) and cost.match < best.match):
            best, leaves = cost, cut
    operands, previous = p.literals.operands[literal * MAX_LEAVES :], p.literals.matches[literal]
    if p.goal.may_keep and best.primary > LATE and previous < INPUT:
        old = ranking[MAX_CUTS + 1 :]
        for k in range(MAX_LEAVES):
            old[k] = operands[k] >> 1
        cost = _cost(p.goal, literal, _signal(p, previous, old), previous)
        if cost.primary < best.primary:
            best, leaves = cost, old
    p.literals.matches[literal] = best.match
    shape = 0 if best.match == NONE else p.lookup.matches[best.match * MATCH_WORDS + SHAPE]
    for k in range(MAX_LEAVES):
        operands[k] = 2 * leaves[k] + (shape >> k & 1) if k < shape >> MAX_LEAVES else 0
    return Signal(NONE, 0) if best.match == NONE else _signal(p, best.match, leaves)


def _settle(p: Pass, node: int, plain: Signal, negated: Signal) -> None:
    """Let one polarity invert the other if that is cheaper, and store what each then costs."""
    inverting, inverted = -1, plain
    for polarity in range(2):
        own, other = (negated, plain) if polarity else (plain, negated)
        via = Signal(other.arrival + p.lookup.inverter_delay, other.flow + p.lookup.inverter_area)
        direct = _cost(p.goal, 2 * node + polarity, own, 0)
        # If both would gain, one of them is late, and that one goes first.
        allowed = inverting < 0 or direct.primary > LATE
        if allowed and _cheaper(_cost(p.goal, 2 * node + polarity, via, 0), direct):
            inverting, inverted = polarity, via
    for polarity in range(2):
        literal, signal = 2 * node + polarity, negated if polarity else plain
        if polarity == inverting:
            signal, p.literals.matches[literal] = inverted, INVERTED
            for k in range(MAX_LEAVES):
                p.literals.operands[literal * MAX_LEAVES + k] = 0 if k else literal ^ 1
        share = signal.flow * SIXTEENTHS // p.goal.references[literal]
        p.literals.arrivals[literal] = signal.arrival
        p.literals.flows[literal] = min(share, MAX_FLOW)


@HostKernel
def cut_pass(begin: int, end: int, thread: int, p: Pass, scratches: Longs) -> None:
    scratch = scratches[thread * SCRATCH :]
    candidates = scratch[2 * _OF_FANIN :]
    ranking = candidates[_CANDIDATES * _CUT :]
    for node in range(begin, end):
        plain, negated = Signal(0, 0), Signal(NONE, 0)
        if node < p.inputs:
            p.literals.matches[2 * node], p.literals.matches[2 * node + 1] = INPUT, NONE
        else:
            kept = _enumerate(p, node, scratch, candidates, ranking)
            _store_cuts(p.cuts, node, candidates, ranking, kept)
            for literal in range(2 * node, 2 * node + 2):
                plain, negated = negated, _choose_match(p, literal, candidates, ranking, kept)
        _settle(p, node, plain, negated)
