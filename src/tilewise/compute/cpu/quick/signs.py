"""The fermionic sign of a cell, from the parities of its segments and a recipe's exchanges."""

from tilewise.compute.cpu.quick.cells import segment
from tilewise.compute.cpu.quick.words import CUTS, INDICES, PARITIES, Words, take


def read_parities(w: Words, flips: int) -> None:
    """Given a list for each index: the elements at which it turns odd or even again."""
    w[PARITIES] = take(w, w[INDICES])
    for index in range(w[INDICES]):
        cuts, passed = w[w[CUTS] + index], 0
        parities = take(w, w[cuts])
        w[w[PARITIES] + index] = parities
        for own in range(w[cuts]):
            while passed < w[flips] and w[flips + 1 + passed] <= w[cuts + 1 + own]:
                passed += 1
            w[parities + own] = passed & 1
        flips += 1 + w[flips]


def is_negated(w: Words, exchanges: int, key: int) -> int:
    """``exchanges`` leads to the fields of a ``tables.recipe.Signs``, or is 0."""
    if not exchanges:
        return 0
    odd, met = 0, 0
    for index in range(w[INDICES]):
        if w[w[w[PARITIES] + index] + segment(w, key, index)]:
            odd, met = odd | 1 << index, met ^ w[exchanges + 1 + index]
    met, count = met & odd, w[exchanges]
    while met:
        met, count = met & (met - 1), count + 1
    return int(count & 1)
