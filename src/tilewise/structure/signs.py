"""The signs of fermionic tiles.

Each exchange of two odd legs gives −1, so a tile's sign is −1 to the power of a sum of products
``p[i]·p[j]`` of its legs' parities. Only the set of those pairs has to be worked out.
"""

from collections.abc import Hashable, Iterable, Sequence
from functools import cache, lru_cache
from itertools import combinations
from typing import TypeAlias

import numpy as np

from tilewise.structure.axis import (
    Axis,
    Tiling,
    cuts_of,
    held_charges,
    moduli_of,
)
from tilewise.structure.blocks import Blocks
from tilewise.structure.charges import parities
from tilewise.structure.layout import Layout, interned
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints
from tilewise.structure.rule import Rule, rule_moduli, total_of

# Sets of two legs, or of one for a leg's own parity. The empty set stands for a constant −1.
Exchanges: TypeAlias = frozenset[frozenset[int]]


def exchanges(legs: Sequence[int], places: Sequence[Hashable]) -> Exchanges:
    """Those that sort the legs by their places. A leg that is summed appears twice."""
    found: set[frozenset[int]] = set()
    for (one, first), (other, second) in combinations(zip(legs, places, strict=True), 2):
        if first > second:  # type: ignore[operator]
            found ^= {frozenset((one, other))}
    return frozenset(found)


def of_permutation(rule: Rule, order: Sequence[int]) -> Exchanges:
    legs = [axis for axis in order if rule.signs[axis]]
    return exchanges(legs, legs)


def of_reversal(rule: Rule, axes: Iterable[int]) -> Exchanges:
    return frozenset(map(frozenset, combinations([n for n in axes if rule.signs[n]], 2)))


def of_contraction(rule: Rule, axes: Sequence[int]) -> Exchanges:
    """Those of summing these axes, which come last, with the first of an array on the right."""
    return of_reversal(rule, axes) | {frozenset([n]) for n in axes if rule.signs[n] > 0}


def total_parity(rule: Rule, tiling: Tiling) -> int:
    moduli = rule_moduli(rule, tiling)
    return int(parities(total_of(rule, moduli), moduli))


def _held_parities(axis: Axis) -> Ints:
    """Of the tiles that hold elements."""
    return parities(held_charges(axis), moduli_of(axis))


@lru_cache(maxsize=1024)
def parity_changes(axis: Axis) -> bytes:
    """As 64-bit words: how many elements differ in parity from the one before, and those."""
    changes = cuts_of(axis)[np.flatnonzero(np.diff(_held_parities(axis), prepend=0))]
    return np.concatenate([[len(changes)], changes], dtype=np.int64).tobytes()


def sign_layout(tiling: Tiling, tiles: Pattern, pairs: Exchanges) -> Layout:
    """Each of the tiles is one element of the buffer ``[1, -1]``, repeated."""
    odd = {n: _held_parities(tiling[n])[tiles.coords[:, n]] for n in frozenset[int]().union(*pairs)}
    offsets = np.zeros(len(tiles), np.int64)
    for pair in pairs:
        offsets ^= odd[min(pair)] & odd[max(pair)] if pair else 1
    return interned(tiling, True, Blocks(tiles, offsets, np.zeros_like(tiles.coords)))


def within(
    pairs: Exchanges, totals: Sequence[tuple[Sequence[int], int]], hosts: Sequence[frozenset[int]]
) -> Exchanges | None:
    """Pairs that give the same signs and each lie within a host; None if there are none.

    ``totals`` lists sets of legs with the parity of their sum. Each such equation, times the parity
    of any leg, may be added for free; Gauss's elimination finds the ones that help.
    """

    @cache
    def is_outside(pair: frozenset[int]) -> bool:
        return not any(pair <= host for host in hosts) and bool(pair)

    basis: list[tuple[frozenset[int], Exchanges]] = []

    def reduced(row: Exchanges) -> Exchanges:
        for pivot, other in basis:
            row = row ^ other if pivot in row else row
        return row

    if not any(map(is_outside, pairs)):
        return pairs
    factors = [(), *{(leg,) for legs, _ in totals for leg in legs}]
    for legs, parity in totals:
        for factor in sorted(factors):
            row = frozenset([frozenset(factor)] * parity)
            for leg in legs:
                row ^= {frozenset((leg, *factor))}
            if pivots := list(filter(is_outside, row := reduced(row))):
                basis.append((min(pivots, key=sorted), row))
    return None if any(map(is_outside, pairs := reduced(pairs))) else pairs
