"""Proves from a statement's graph which symmetry its value has."""

import itertools
from collections.abc import Iterator, Sequence

from tilewise.ir.canonical import Naming, Speller, Spelling
from tilewise.ir.nodes import Input, Node, is_op, vanishes_with
from tilewise.ir.request import Request
from tilewise.structure.axis import Tiling, same_charges
from tilewise.structure.permutations import MAX_SIZE, Group, Order, exchange, moved_by

# Up to these ranks, all permutations are tried, and all pairs of exchanges.
_ALL_ORDERS, _ALL_PAIRS = 4, 8


class Prover:
    def __init__(self, request: Request, groups: Sequence[Group], scalars: Sequence[int]) -> None:
        """Given each operand's group, and for each scalar the first that equals it."""
        self._groups = groups
        self._arrays = first_equal([(x.memory, x.structure, x.dtype) for x in request.operands])
        self._speller = Speller(self._leaf, scalars)
        self._spellings: dict[tuple[Node, Order], Spelling] = {}

    def holds(self, node: Node, indices: Order, group: Group) -> bool:
        return all(self._sign(node, indices, order) == sign for order, sign in group.generators)

    def vanishes(self, node: Node, indices: Order, group: Group) -> bool:
        """Whether it is zero wherever all arrays with this symmetry are."""
        if self.holds(node, indices, group):
            return True
        parts = (self.vanishes(arg, indices, group) for arg in node.args)
        return all(parts) if is_op(node, "add") else vanishes_with(node) and any(parts)

    def provable(self, node: Node, indices: Order, axes: Tiling) -> Group:
        """Of the permutations of some free indices among equal axes."""
        group = Group(len(indices))
        for order in dict.fromkeys(self._candidates(node, indices)):
            alike = (
                axes[n].extent > 1 and same_charges(axes[n], axes[order[n]])
                for n in moved_by(order)
            )
            if (
                all(alike)
                and not group.sign_of(order)
                and (sign := self._sign(node, indices, order))
            ):
                larger = group.joined((order, sign))
                group = larger if larger and larger.size <= MAX_SIZE else group
        return group

    def _candidates(self, node: Node, indices: Order) -> Iterator[Order]:
        rank = len(indices)
        for leaf in node.inputs():
            labels, group = leaf.labels, self._groups[leaf.slot]
            own = [n for n, i in enumerate(labels) if i in indices and labels.count(i) == 1]
            if group and len(own) > 1:
                points = [indices.index(labels[n]) for n in own]
                yield from (order for order, _ in group.on(own).placed(points, rank))
        pairs = list(itertools.combinations(range(rank), 2))
        yield from (exchange([one], [other], rank) for one, other in pairs)
        for (a, b), (c, d) in itertools.combinations(pairs if rank <= _ALL_PAIRS else (), 2):
            if len({a, b, c, d}) == 4:
                yield exchange([a, c], [b, d], rank)
        yield from itertools.permutations(range(rank)) if rank <= _ALL_ORDERS else ()

    def _sign(self, node: Node, indices: Order, order: Order) -> int:
        """That which a permutation gives, or 0 if none is proved."""
        others = tuple(index for index in node.free if index not in indices)
        if (key := (node, indices)) not in self._spellings:
            self._spellings[key] = self._speller.spell(node, indices + others)
        before = self._spellings[key]
        after = self._speller.spell(node, tuple(indices[n] for n in order) + others)
        return before.sign * after.sign if before.text == after.text else 0

    def _leaf(self, leaf: Node, names: Naming) -> Spelling:
        assert isinstance(leaf, Input)
        own, sign = self._groups[leaf.slot].arranged([names.get(i, "1") for i in leaf.labels])
        return Spelling(f"x{self._arrays[leaf.slot]}[{','.join(own)}]", sign)


def first_equal(values: Sequence[object]) -> tuple[int, ...]:
    first: dict[object, int] = {}
    return tuple(first.setdefault(value, n) for n, value in enumerate(values))
