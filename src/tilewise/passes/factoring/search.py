"""Factors sums of products into sums and products of two, each of which is computed once.

In one sum, each term is either multiplied out alone, or gives its other factors to an inner sum
that one common factor then multiplies: A·X + B·X = (A + B)·X. Choosing the common factors is a
problem of facility location, which is solved greedily. The inner sums are factored in their turn.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple, TypeAlias

from tilewise.passes.factoring.operators import Listed, decomposed
from tilewise.passes.factoring.terms import (
    Core,
    Factor,
    Labels,
    Operator,
    Sum,
    Symbols,
    add_term,
    canonical,
    inverse,
    labels_of,
    listed,
    through,
    unlisted,
)

# Costs count flops. These are the flops that take as long as moving an element, and as a launch.
_ELEMENT, _LAUNCH = 48.0, 8000.0

# weight · symbols · the product of one or two factors, summed over the indices that are not free.
Term: TypeAlias = tuple[complex, Symbols, tuple[Factor, ...]]
# A rank and terms. Definitions are numbered on from the given tensors, and read only earlier ones.
Definition: TypeAlias = tuple[int, tuple[Term, ...]]


class Problem(NamedTuple):
    extents: Sequence[tuple[float, ...]]  # of each given tensor
    sums: Sequence[tuple[int, Sum]]  # each with its rank


def factored(problem: Problem) -> tuple[list[Definition], list[Term | None]]:
    """The definitions, and each sum as a multiple of one of them; None if it is zero."""
    search = _Search(problem)
    found = [search.value(total, rank) if total else None for rank, total in problem.sums]
    return search.definitions, found


class _Split(NamedTuple):
    cost: float  # of the last multiplication
    sides: tuple[tuple[Core, Labels], ...]  # with the whole's index on each of their free ones


class _Common(NamedTuple):
    """``operator(factor · inner sum)``."""

    factor: Factor
    inner: Labels  # the indices of the inner sum
    operator: Listed


class _Offer(NamedTuple):
    cost: float
    rest: tuple[Factor, ...]
    images: list[tuple[Labels, complex]]  # the rest's labels on the inner sum's axes, and a weight


class _Item(NamedTuple):
    term: Term
    operators: list[Listed]  # that are still to be applied to it


class _Search:
    def __init__(self, problem: Problem) -> None:
        self.definitions: list[Definition] = []
        self._extents = list(problem.extents)
        self._pairs: dict[int, tuple[Factor, ...]] = {}
        self._numbers: dict[Definition, int] = {}
        self._values: dict[object, Term] = {}
        self._splits: dict[Core, list[_Split]] = {}
        self._costs: dict[Core, float] = {}
        self._made: dict[Core, Term] = {}
        cores = (core for _, total in problem.sums for core, _ in total)
        self._uses = Counter(part for core in cores for part in {core, *self._parts(core)})

    def value(self, total: Sum, rank: int) -> Term:
        """Sums that differ by a multiple and by the order of their indices are computed once."""
        common = {symbols for _, symbols in total}
        symbols = common.pop() if len(common) == 1 else ()
        spellings, leading = [], total[min(total)]
        for first, weight in leading.items():
            back = inverse(first)
            terms = (
                (
                    core,
                    () if symbols else own,
                    listed({through(x, back): w for x, w in op.items()}, weight),
                )
                for (core, own), op in total.items()
            )
            spellings.append((tuple(sorted(terms)), first))
        key, first = min(spellings)
        if key not in self._values:
            self._values[key] = self._built({(c, s): unlisted(op) for c, s, op in key}, rank)
        return _scaled(self._values[key], leading[first], symbols, first)

    def _built(self, total: Sum, rank: int) -> Term:
        self._costs.clear()  # since more has been made
        found: list[tuple[Term, Operator]] = []
        for common, members in self._grouped(total).items():
            inner: Sum = {}
            for (core, symbols), offer in members:
                if common is None:
                    found.append((_scaled(self._product(core), 1, symbols), total[core, symbols]))
                for labels, weight in offer.images:
                    add_term(inner, weight, symbols, offer.rest, labels)
            if common is not None and inner:
                found.append((self._multiplied(common, inner, rank), unlisted(common.operator)))
        # Equal inner sums are common factors in their turn: A·(X + Y) + B·(X + Y).
        if 1 < len(found) < len(total):
            pairs = self._in_pairs(found)
            groups = self._grouped(pairs)
            if 0 < len(pairs) <= len(found) and any(x and len(groups[x]) > 1 for x in groups):
                return self._built(pairs, rank)
        return self._summed([_item(*x) for x in found], rank)

    def _in_pairs(self, terms: list[tuple[Term, Operator]]) -> Sum:
        total: Sum = {}
        for (weight, symbols, factors), operator in terms:
            ((tensor, labels),) = factors
            if tensor in self._pairs:
                factors = tuple((x, through(y, labels)) for x, y in self._pairs[tensor])
            for images, share in operator.items():
                add_term(total, weight * share, symbols, factors, inverse(images))
        return total

    def _multiplied(self, common: _Common, inner: Sum, rank: int) -> Term:
        weight, symbols, (rest,) = self.value(inner, len(common.inner))
        rest = (rest[0], through(rest[1], common.inner))
        return weight, symbols, (self._pair((common.factor, rest), rank),)

    def _summed(self, items: list[_Item], rank: int) -> Term:
        terms = []
        while counts := Counter(operator for item in items for operator in item.operators):
            operator = counts.most_common(1)[0][0]
            inside = [
                _Item(term, [x for x in own if x != operator])
                for term, own in items
                if operator in own
            ]
            items = [item for item in items if operator not in item.operators]
            inner = self._summed(inside, rank)
            terms += [_scaled(inner, w, (), images) for images, w in unlisted(operator).items()]
        terms += [item.term for item in items]
        if len(terms) == 1 and len(terms[0][2][0][1]) == rank:
            return terms[0]
        return 1, (), (self._defined(rank, tuple(terms)),)

    def _product(self, core: Core) -> Term:
        if len(core.factors) == 1:
            return 1, (), core.factors
        if core not in self._made:
            split = min(self._splits_of(core), key=self._cost_of_split)
            sides = []
            for side, labels in split.sides:
                ((tensor, own),) = self._summed([_Item(self._product(side), [])], side.rank)[2]
                sides.append((tensor, through(own, labels)))
            self._made[core] = 1, (), (self._pair(tuple(sides), core.rank),)
            self._costs.clear()
        return self._made[core]

    def _pair(self, factors: tuple[Factor, ...], rank: int) -> Factor:
        core, positions = canonical(factors, tuple(range(rank)))
        tensor, _ = self._defined(rank, ((1, (), core.factors),))
        self._pairs[tensor] = core.factors
        return tensor, positions

    def _defined(self, rank: int, terms: tuple[Term, ...]) -> Factor:
        if (definition := (rank, terms)) not in self._numbers:
            self._numbers[definition] = len(self._extents)
            extents = self._extents_of(terms[0][2]) if terms else {}
            self._extents.append(tuple(extents.get(label, 1) for label in range(rank)))
            self.definitions.append(definition)
        return self._numbers[definition], tuple(range(rank))

    def _grouped(
        self, total: Sum
    ) -> dict[_Common | None, list[tuple[tuple[Core, Symbols], _Offer]]]:
        """The terms under each common factor that is worth taking out; under None, the others."""
        offers: dict[_Common, dict[tuple[Core, Symbols], _Offer]] = defaultdict(dict)
        prices: dict[_Common, float] = {}
        alone = {}
        for key, operator in total.items():
            core, extents = key[0], self._extents_of(key[0].factors)
            size = prod(extents[label] for label in range(core.rank))
            alone[key] = self._cost(core) + _cost_of_operator(len(operator), size)
            for common, price, offer in self._offers(core, operator, extents):
                prices[common] = price + _cost_of_operator(len(common.operator), size)
                if key not in offers[common] or offer.cost < offers[common][key].cost:
                    offers[common][key] = offer
        costs = {x: {key: offer.cost for key, offer in own.items()} for x, own in offers.items()}
        groups: dict[_Common | None, list[tuple[tuple[Core, Symbols], _Offer]]] = defaultdict(list)
        for key, way in _assigned(alone, prices, costs).items():
            groups[way].append((key, offers[way][key] if way else _Offer(0, (), [])))
        return groups

    def _offers(
        self, core: Core, operator: Operator, extents: dict[int, float]
    ) -> Iterator[tuple[_Common, float, _Offer]]:
        """For each factor that can be taken out, if the operator splits into one on the inner sum
        and one on the product."""
        rank = core.rank
        for number, (tensor, labels) in enumerate(core.factors if len(core.factors) > 1 else ()):
            rest = core.factors[:number] + core.factors[number + 1 :]
            own, others = tuple(dict.fromkeys(labels)), labels_of(rest)
            leading, shared = [x for x in own if x < rank], [x for x in own if x in others]
            trailing = [x for x in others if x < rank and x not in own]
            inner: dict[Labels, Operator] = defaultdict(dict)
            for images, weight in operator.items():
                order = sorted(trailing, key=lambda x: (extents[x], images[x]))
                inner[through((*leading, *order), images)][(*shared, *order)] = weight
            first = inner[min(inner)]
            pivot = min(first)
            if any(
                x.keys() != first.keys() or listed(x, x[pivot]) != listed(first, first[pivot])
                for x in inner.values()
            ):
                continue
            new = {x: n for n, x in enumerate(leading)}
            new |= {x: n for n, x in enumerate((x for x in own if x >= rank), rank)}
            common = _Common(
                (tensor, tuple(new[x] for x in labels)),
                (*(new[x] for x in shared), *range(len(leading), rank)),
                listed({images: x[pivot] for images, x in inner.items()}, first[pivot]),
            )
            size = prod(extents[x] for x in pivot)
            cost = self._cost(canonical(rest, pivot)[0]) + _cost_of_operator(len(first), size)
            cost += _ELEMENT * size * (len(rest) == 1)
            price = _cost_of_pair(extents, own, pivot, rank)
            yield common, price, _Offer(cost, rest, list(first.items()))

    def _cost(self, core: Core) -> float:
        if core in self._made:
            return 0
        if len(core.factors) == 1:
            extents = self._extents_of(core.factors)
            return 0 if len(extents) == core.rank else _ELEMENT * prod(extents.values()) + _LAUNCH
        if core not in self._costs:
            cost = min(map(self._cost_of_split, self._splits_of(core)))
            # A part of several terms may be computed once for them all, but that is not certain.
            self._costs[core] = cost * (0.9 if self._uses[core] > 1 else 1)
        return self._costs[core]

    def _cost_of_split(self, split: _Split) -> float:
        return split.cost + sum(self._cost(side) for side, _ in split.sides)

    def _parts(self, core: Core) -> Iterator[Core]:
        return (side for split in self._splits_of(core) for side, _ in split.sides)

    def _splits_of(self, core: Core) -> list[_Split]:
        if core not in self._splits:
            factors, extents = core.factors, self._extents_of(core.factors)
            self._splits[core] = []
            for chosen in range(1, 1 << (len(factors) - 1)):
                halves = [
                    tuple(x for n, x in enumerate(factors) if chosen >> n & 1 == side)
                    for side in (0, 1)
                ]
                left, right = map(labels_of, halves)
                frees = [
                    tuple(x for x in own if x < core.rank or x in other)
                    for own, other in ((left, right), (right, left))
                ]
                sides = tuple(
                    (side, through(positions, free))
                    for (side, positions), free in zip(
                        map(canonical, halves, frees), frees, strict=True
                    )
                )
                cost = _cost_of_pair(extents, frees[0], frees[1], core.rank)
                self._splits[core].append(_Split(cost, sides))
        return self._splits[core]

    def _extents_of(self, factors: Sequence[Factor]) -> dict[int, float]:
        return {
            label: extent
            for tensor, labels in factors
            for label, extent in zip(labels, self._extents[tensor], strict=True)
        }


def _scaled(term: Term, weight: complex, symbols: Symbols, images: Labels = ()) -> Term:
    factors = tuple((tensor, through(labels, images)) for tensor, labels in term[2])
    return term[0] * weight, tuple(sorted(term[1] + symbols)), factors


def _item(term: Term, operator: Operator) -> _Item:
    weight, images, operators = decomposed(operator)
    return _Item(_scaled(term, weight, (), images), operators)


def _cost_of_pair(extents: dict[int, float], left: Labels, right: Labels, rank: int) -> float:
    sizes = [
        prod(extents[x] for x in own)
        for own in (dict.fromkeys(left + right), left, right, range(rank))
    ]
    return 2 * sizes[0] + _ELEMENT * sum(sizes[1:]) + _LAUNCH


def _cost_of_operator(images: int, size: float) -> float:
    return 0 if images == 1 else _ELEMENT * size * (images + 1) + _LAUNCH


_Key: TypeAlias = tuple[Core, Symbols]


def _assigned(
    alone: dict[_Key, float], prices: dict[_Common, float], costs: dict[_Common, dict[_Key, float]]
) -> dict[_Key, _Common | None]:
    """Takes the common factor that saves most until none does; drops those that others ousted."""
    best, commons = dict(alone), list(prices)
    ways: dict[_Key, dict[_Common | None, float]] = {key: {None: x} for key, x in alone.items()}

    def loss(common: _Common) -> float:
        return prices[common] - sum(max(best[key] - x, 0) for key, x in costs[common].items())

    # A saving only ever shrinks, so the first in the heap alone has to be brought up to date.
    heap, taken = sorted((loss(x), number) for number, x in enumerate(commons)), []
    while heap and heap[0][0] < 0:
        stale, number = heapq.heappop(heap)
        if (now := loss(common := commons[number])) > stale:
            heapq.heappush(heap, (now, number))
            continue
        taken.append(common)
        for key, cost in costs[common].items():
            best[key], ways[key][common] = min(best[key], cost), cost
    for common in taken:
        others = {
            key: min(x for way, x in ways[key].items() if way != common) for key in costs[common]
        }
        if sum(max(others[key] - x, 0) for key, x in costs[common].items()) < prices[common]:
            for key in costs[common]:
                del ways[key][common]
    return {key: min(own, key=own.__getitem__) for key, own in ways.items()}
