"""Proves from a statement's graph which symmetry its value has."""

import itertools
from collections.abc import Sequence

from tilewise.ir.canonical import Naming, Speller, Spelling
from tilewise.ir.nodes import Input, Node
from tilewise.ir.request import Request
from tilewise.structure.axis import Tiling, same_charges
from tilewise.structure.permutations import (
    MAX_PERMUTATIONS,
    Group,
    Groups,
    parity,
    permutation_count,
)


class Prover:
    def __init__(self, request: Request, groups: Sequence[Groups], scalars: Sequence[int]) -> None:
        """Given each operand's groups, and for each scalar the first that equals it."""
        self._statement, self._groups = request.statement, groups
        self._arrays = first_equal([(x.memory, x.structure, x.dtype) for x in request.operands])
        self._speller = Speller(self._leaf, scalars)

    def holds(self, groups: Groups) -> bool:
        pairs = ((pair, sign) for axes, sign in groups for pair in itertools.pairwise(axes))
        return all(self._exchange_sign(*pair) == sign for pair, sign in pairs)

    def provable(self, tiling: Tiling) -> Groups:
        groups: list[Group] = []
        remaining = [n for n, axis in enumerate(tiling) if len(axis) > 1]
        while remaining:
            first = remaining.pop(0)
            alike = [n for n in remaining if same_charges(tiling[first], tiling[n])]
            signs = {n: sign for n in alike if (sign := self._exchange_sign(first, n))}
            if not signs:
                continue
            # Exchanges with one axis generate all the others.
            sign = next(iter(signs.values()))
            group = Group((first, *(n for n in signs if signs[n] == sign)), sign)
            if permutation_count([g.axes for g in (*groups, group)]) <= MAX_PERMUTATIONS:
                groups.append(group)
                remaining = [n for n in remaining if n not in group.axes]
        return tuple(groups)

    def _exchange_sign(self, one: int, other: int) -> int:
        value, free = self._statement.value, self._statement.free
        return self._speller.exchange_sign(value, free, free[one], free[other])

    def _leaf(self, leaf: Node, names: Naming) -> Spelling:
        assert isinstance(leaf, Input)
        own, sign = [names.get(label, "1") for label in leaf.labels], 1
        for group in self._groups[leaf.slot]:
            members = [own[axis] for axis in group.axes]
            sign *= parity(members) if group.sign < 0 else 1
            for axis, name in zip(group.axes, sorted(members), strict=True):
                own[axis] = name
        return Spelling(f"x{self._arrays[leaf.slot]}[{','.join(own)}]", sign)


def first_equal(values: Sequence[object]) -> tuple[int, ...]:
    first: dict[object, int] = {}
    return tuple(first.setdefault(value, n) for n, value in enumerate(values))
