"""Terms as nested sums, as in Horner's rule: all that end with the same product share it.

An equation is symmetrised after its terms are added, so each term may name the free indices in any
order that the symmetriser undoes. That freedom is what makes most of the last products alike.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, reduce
from itertools import chain, combinations, permutations, product, starmap
from typing import NamedTuple, TypeAlias

import tilewise as tw
from tilewise.chem.wick.diagrams import Factor, Names, Term, exchangeable

# Typical numbers of orbitals, by which the orders of products are compared.
_EXTENTS = {"o": 10, "v": 50}

# A weight, and arrays with their indices.
Product: TypeAlias = tuple[float, list[tuple[tw.Array, Names]]]


class Sum(NamedTuple):
    indices: Names
    plain: list[Term]  # of one factor or none
    products: list[tuple["Sum", Factor]]

    def terms(self, arrays: Mapping[str, tw.Array]) -> list[Product]:
        """With the inner sums computed."""
        found = [
            (float(weight), [_read(x, arrays) for x in factors]) for weight, factors in self.plain
        ]
        for inner, last in self.products:
            parts = inner.terms(arrays)
            if len(parts) > 1 or len(parts[0][1]) > 1:
                parts = [(1.0, [(added(parts, inner.indices, {}), inner.indices)])]
            found.append((parts[0][0], [*parts[0][1], _read(last, arrays)]))
        return found


def added(terms: list[Product], indices: Names, ranges: Mapping[str, slice]) -> tw.Array:
    """The sum, in which some of the free indices keep to ranges."""

    def read(array: tw.Array, at: Names) -> tw.Expression:
        if not ranges.keys().isdisjoint(at):
            array = array[tuple(ranges.get(name, slice(None)) for name in at)]
        return array[",".join(at)]

    total = tw.Array()
    products = (math.prod(starmap(read, factors), start=weight) for weight, factors in terms)
    total[",".join(indices)] = reduce(operator.add, products)
    return total


def _read(factor: Factor, arrays: Mapping[str, tw.Array]) -> tuple[tw.Array, Names]:
    return arrays[factor.name], factor.indices


def factored(terms: Sequence[Term], free: Names, spin_free: bool, depth: int = 0) -> Sum:
    """At depth 0, equal to the terms' sum only once both are symmetrised."""
    groups = [] if depth else exchangeable(free, spin_free)
    shared: dict[Factor, list[Term]] = defaultdict(list)
    for weight, factors in terms:
        if len(factors) > 1:
            position = _cheapest(factors)[-1]
            last, renamed, sign = min(
                _standard(factors[position], free, groups, spin_free, depth), key=lambda x: x[0]
            )
            rest = tuple(
                x._replace(indices=tuple(renamed.get(name, name) for name in x.indices))
                for x in factors[:position] + factors[position + 1 :]
            )
            shared[last].append(Term(sign * weight, rest))
    products = []
    for last, rests in shared.items():
        inner = [x for x in free if x not in last.indices] + [
            x for x in last.indices if x not in free
        ]
        products.append((factored(rests, tuple(inner), spin_free, depth + 1), last))
    return Sum(free, [term for term in terms if len(term.factors) < 2], products)


@cache
def _cheapest(factors: tuple[Factor, ...]) -> tuple[int, int, int]:
    """The least cost of multiplying them one by one, a tie-break, and the last one's position."""
    if len(factors) == 1:
        return 0, 0, 0
    options = []
    for n, last in enumerate(factors):
        rest = factors[:n] + factors[n + 1 :]
        unsummed = reduce(operator.xor, (set(x.indices) for x in rest))
        cost = math.prod(_EXTENTS[name[0]] for name in unsummed | set(last.indices))
        # Amplitudes have few blocks, so more terms can end with the same one.
        options.append((_cheapest(rest)[0] + cost, -last.excites * len(last.indices), n))
    return min(options)


def _standard(
    factor: Factor, free: Names, groups: list[list[Names]], spin_free: bool, depth: int
) -> Iterator[tuple[Factor, dict[str, str], int]]:
    """Each form of a factor, with indices named in order of appearance; the renaming; a sign."""
    own = exchangeable(factor.indices, spin_free)
    for orders in product(*map(permutations, own)):
        moved = dict(zip(chain(*chain(*own)), chain(*chain(*orders)), strict=True))
        indices = [moved[name] for name in factor.indices]
        renamed = {x: f"{x[0]}x{depth}_{n}" for n, x in enumerate(indices) if x not in free}
        places = {name: n for n, name in enumerate(indices)}
        arrivals = [
            sorted(group, key=lambda member: min(places.get(x, len(places)) for x in member))
            for group in groups
        ]
        renamed.update(zip(chain(*chain(*arrivals)), chain(*chain(*groups)), strict=True))
        sign = math.prod(map(parity, [*own, *groups], [*orders, *arrivals]))
        standard = factor._replace(indices=tuple(renamed.get(x, x) for x in indices))
        yield standard, renamed, 1 if spin_free else sign


def parity(before: Sequence[object], after: Sequence[object]) -> int:
    inversions = sum(x > y for x, y in combinations(map(before.index, after), 2))
    return 1 - 2 * (inversions % 2)
