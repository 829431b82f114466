"""Groups of signed permutations of axes, held as stabiliser chains and never as lists.

An element ``(order, sign)`` says that ``A[x[order]] == sign * A[x]`` for every position ``x``.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import factorial, prod
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tilewise.structure.lazy import cached_property
from tilewise.structure.rows import Ints, check_boxes, distinct, row_keys

Order: TypeAlias = tuple[int, ...]
Signed: TypeAlias = tuple[Order, int]
# For each point, the elements that fix all earlier points, one for each place it can be sent to.
Chain: TypeAlias = list[dict[int, Signed]]

# Of a group, so that a float can count the images of an element.
MAX_SIZE = 2**53

_Item = TypeVar("_Item", int, str)


class Least(NamedTuple):
    """For each row, the element of a group that turns it into its least image."""

    orders: Ints
    signs: Ints
    fixing: Ints  # how many elements leave the row as it is
    cancels: Ints  # whether one of those has the sign −1


@dataclass(frozen=True)
class Group:
    """Made by ``generated``, which gives equal groups equal generators."""

    degree: int
    generators: tuple[Signed, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.generators)

    @cached_property
    def chain(self) -> Chain:
        chain = _chain(self.degree, self.generators)
        assert chain is not None
        return chain

    @cached_property
    def size(self) -> int:
        return prod(map(len, self.chain))

    @property
    def is_signed(self) -> bool:
        return any(sign < 0 for _, sign in self.generators)

    @cached_property
    def exchange_sign(self) -> int:
        """If the group has every permutation, the sign of an exchange; else 0."""
        return self.generators[0][1] if self and self.size == factorial(self.degree) else 0

    @cached_property
    def factors(self) -> tuple[tuple[Order, "Group"], ...]:
        """The smallest sets of points that move independently, and the group on each."""
        supports = linked(moved_by(order) for order, _ in self.generators)
        return tuple((points, self.on(points)) for points in supports)

    def sign_of(self, order: Order) -> int:
        """0 if the permutation is not in the group."""
        rest, sign = _sifted(self.chain, (order, 1))
        return 0 if moved_by(rest) else sign

    def exchanging(self, sign: int) -> tuple[Order, ...]:
        """The largest sets of points of which any two may be exchanged with this sign."""
        pairs = itertools.combinations(range(self.degree if self else 0), 2)
        own = ((m, n) for m, n in pairs if self.sign_of(exchange([m], [n], self.degree)) == sign)
        return tuple(linked(own))

    def joined(self, *more: Signed) -> "Group | None":
        return generated(self.degree, (*self.generators, *more))

    def unsigned(self) -> "Group":
        return _consistent(self.degree, [(order, 1) for order, _ in self.generators])

    def on(self, points: Sequence[int]) -> "Group":
        """The elements that move these points alone, which are numbered anew in this order."""
        group = self
        for point in set(range(self.degree)).difference(points):
            group = group.keeping(tuple(int(n == point) for n in range(self.degree)))
        own = [(tuple(points.index(p[n]) for n in points), sign) for p, sign in group.generators]
        return _consistent(len(points), own)

    def placed(self, points: Sequence[int], degree: int) -> tuple[Signed, ...]:
        """The generators, acting on these of more points."""
        moves = (({points[n]: points[to] for n, to in enumerate(p)}, s) for p, s in self.generators)
        return tuple((as_order(move, degree), sign) for move, sign in moves)

    def keeping(self, colours: Order) -> "Group":
        """The elements that send each point to one of its own colour."""
        return _stabiliser(self, colours)

    def least(self, rows: Ints) -> Least:
        """Rows hold numbers that are not negative, and compare from left to right."""
        return _sorted(rows, self.exchange_sign) if self.exchange_sign else _searched(self, rows)

    def arranged(self, items: Sequence[_Item]) -> tuple[tuple[_Item, ...], int]:
        """The least image of one row, and the sign of an element that gives it."""
        if not self:
            return tuple(items), 1
        order, sign = _least_of_one(self, tuple(map(sorted(items).index, items)))
        return tuple(items[n] for n in order), sign

    def images(self, rows: Ints) -> tuple[Ints, Ints]:
        """All distinct images of each row, and the row behind each."""
        source = np.arange(len(rows))
        for level in (level for level in self.chain if len(level) > 1):
            check_boxes(len(rows) * len(level))
            rows = rows[:, [order for order, _ in level.values()]].reshape(-1, self.degree)
            source = source.repeat(len(level))
            first = _distinct_rows(source, rows)[0]
            rows, source = rows[first], source[first]
        return rows, source


@lru_cache(maxsize=1024)
def generated(degree: int, generators: tuple[Signed, ...]) -> Group | None:
    """None if they give one permutation both signs, as only an array of zeros would allow."""
    if (chain := _chain(degree, generators)) is None:
        return None
    # Each is the least of its coset, so it moves the points of a single factor.
    chosen: list[Signed] = []
    for point in reversed(range(degree)):
        reached = {point}
        for to in sorted(chain[point]):
            if to in reached:
                continue
            element = chain[point][to]
            for level in chain[point + 1 :]:
                element = min(times(element, step) for step in level.values())
            chosen.append(element)
            while more := {order[n] for order, _ in chosen for n in reached} - reached:
                reached |= more
    return Group(degree, tuple(sorted(chosen, reverse=True)))


def product_of(degree: int, factors: Iterable[tuple[Sequence[int], Group]]) -> Group:
    """Of groups on sets of points that do not overlap."""
    return _consistent(degree, [x for points, own in factors for x in own.placed(points, degree)])


def exchange(one: Sequence[int], other: Sequence[int], degree: int) -> Order:
    """The permutation that exchanges two rows of points."""
    return as_order(dict(zip((*one, *other), (*other, *one), strict=True)), degree)


def as_order(moves: Mapping[int, int], degree: int) -> Order:
    return tuple(moves.get(point, point) for point in range(degree))


def moved_by(order: Order) -> Order:
    return tuple(point for point, to in enumerate(order) if to != point)


def times(first: Signed, then: Signed) -> Signed:
    return tuple(first[0][n] for n in then[0]), first[1] * then[1]


def inverse(element: Signed) -> Signed:
    order, sign = element
    return tuple(sorted(range(len(order)), key=order.__getitem__)), sign


def parity(order: Sequence[Any]) -> int:
    """+1 if an even number of exchanges sorts these, else −1."""
    return -1 if sum(a > b for a, b in itertools.combinations(order, 2)) % 2 else 1


def linked(sets: Iterable[Iterable[int]]) -> list[Order]:
    """The unions of the sets that overlap, sorted."""
    unions: list[set[int]] = []
    for new in map(set, sets):
        touched = [old for old in unions if old & new]
        unions = [old for old in unions if not old & new] + [new.union(*touched)]
    return sorted(tuple(sorted(union)) for union in unions if union)


def _consistent(degree: int, generators: Iterable[Signed]) -> Group:
    group = generated(degree, tuple(generators))
    assert group is not None
    return group


def _chain(degree: int, generators: Iterable[Signed]) -> Chain | None:
    """By Schreier and Sims. Each level keeps its own generators, and the first has them all."""
    unit = (tuple(range(degree)), 1)
    chain: Chain = [{point: unit} for point in range(degree)]
    strong: list[list[Signed]] = [[] for _ in range(degree)]

    def add(point: int, element: Signed) -> bool:
        rest, sign = _sifted(chain, element)
        if not moved_by(rest):
            return sign > 0
        level = chain[point]
        strong[point].append(element)
        waiting = [times(element, known) for known in level.values()]
        while waiting:
            found = waiting.pop()
            if (to := found[0][point]) not in level:
                level[to] = found
                waiting += (times(generator, found) for generator in strong[point])
            elif not add(point + 1, times(inverse(level[to]), found)):
                return False
        return True

    return chain if all(add(0, generator) for generator in generators) else None


def _sifted(chain: Chain, element: Signed) -> Signed:
    """What is left once the chain has undone all that it can."""
    for point, level in enumerate(chain):
        if (to := element[0][point]) not in level:
            break
        element = element if to == point else times(inverse(level[to]), element)
    return element


@lru_cache(maxsize=1024)
def _stabiliser(group: Group, colours: Order) -> Group:
    if group.exchange_sign:
        classes = ([n for n, c in enumerate(colours) if c == colour] for colour in set(colours))
        pairs = (pair for points in classes for pair in itertools.pairwise(points))
        own = [(exchange([a], [b], group.degree), group.exchange_sign) for a, b in pairs]
        return _consistent(group.degree, own)
    # Schreier's lemma: two ways to one arrangement of the colours differ by such an element.
    ways, found = {colours: (tuple(range(group.degree)), 1)}, dict[Signed, None]()
    for way in (waiting := list(ways.values())):
        for step in (times(way, generator) for generator in group.generators):
            known = ways.setdefault(tuple(colours[n] for n in step[0]), step)
            if known is step:
                waiting.append(step)
            else:
                found[times(step, inverse(known))] = None
    return _consistent(group.degree, found)


@lru_cache(maxsize=4096)
def _least_of_one(group: Group, row: Order) -> Signed:
    order, sign = list(range(group.degree)), 1
    for points, factor in group.factors:
        least = factor.least(np.array([[row[point] for point in points]]))
        sign *= int(least.signs[0])
        for point, to in zip(points, least.orders[0].tolist(), strict=True):
            order[point] = points[to]
    return tuple(order), sign


def _sorted(rows: Ints, exchange_sign: int) -> Least:
    columns, fixing, odd = rows.T, np.ones(len(rows), np.int64), np.zeros(len(rows), bool)
    for n, column in enumerate(columns):
        fixing *= (columns[: n + 1] == column).sum(axis=0)
        odd ^= np.logical_xor.reduce(columns[:n] > column, axis=0)
    signs, cancels = np.where(odd, exchange_sign, 1), (fixing > 1) & (exchange_sign < 0)
    return Least(rows.argsort(axis=1, kind="stable"), signs, fixing, cancels.astype(np.int64))


def _searched(group: Group, rows: Ints) -> Least:
    """Point by point, keep the cosets that put the least number there."""
    source, images = np.arange(len(rows)), rows
    orders = np.tile(np.arange(group.degree), (len(rows), 1))
    signs, counts, sums = (np.ones(len(rows), np.int64) for _ in range(3))
    for level in group.chain if len(rows) else ():
        values, starts = images[:, list(level)], np.flatnonzero(np.diff(source, prepend=-1))
        lowest = np.minimum.reduceat(values.min(axis=1), starts)
        kept, which = np.nonzero(values == lowest[source, None])
        steps, own = (np.array(column)[which] for column in zip(*level.values(), strict=True))
        orders, images = (x[kept[:, None], steps] for x in (orders, images))
        source, signs, counts = source[kept], signs[kept] * own, counts[kept]
        sums = sums[kept] * own
        if len(source) > len(rows):
            first, same = _distinct_rows(source, images)
            counts, sums = (np.bincount(same, x).astype(np.int64) for x in (counts, sums))
            source, signs, orders, images = (x[first] for x in (source, signs, orders, images))
    return Least(orders, signs, counts, (sums == 0).astype(np.int64))


def _distinct_rows(source: Ints, rows: Ints) -> tuple[Ints, Ints]:
    table = np.column_stack([source, rows])
    return distinct(row_keys(table, (table.max(axis=0, initial=0) + 1).tolist()))
