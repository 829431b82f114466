"""Checks the legs of one fermionic step, and writes its signs as factors."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import combinations
from math import prod
from typing import NamedTuple, NoReturn

import numpy as np

from tilewise.dtypes import DType
from tilewise.errors import InvalidError
from tilewise.ir.nodes import (
    Call,
    Fold,
    Input,
    Mask,
    Node,
    Symmetrised,
    apply,
    combine,
    contract,
    is_op,
    is_product,
    is_zero,
)
from tilewise.ir.request import Structure, cover_of
from tilewise.ir.statement import Statement
from tilewise.passes.grading.steps import drops_signs, flattened, leaf_of, parity_of
from tilewise.passes.legs import DROPPING_A_RULE
from tilewise.structure.axis import Axis, moduli_of, same_charges
from tilewise.structure.blocks import UNUSED
from tilewise.structure.charges import reduced
from tilewise.structure.layout import Layout
from tilewise.structure.rows import Ints
from tilewise.structure.rule import Rule, allowed_pattern, rule_moduli, total_of
from tilewise.structure.signs import Exchanges, exchanges, sign_layout, total_parity, within

_BRA, _KET = -1, 1
_LINEAR = ("real", "imag")


class Signed(NamedTuple):
    """A plain statement, whose further operands are tables of signs."""

    statement: Statement
    signs: list[tuple[Layout, DType]]


class _Leg(NamedTuple):
    number: int  # of its index
    arrow: int
    axis: Axis


class _Graded(NamedTuple):
    legs: list[_Leg]
    total: Ints


def parities_of(operands: Sequence[Structure]) -> dict[int, int]:
    """Of the total charge of each fermionic operand."""
    return {
        n: total_parity(x.rule, x.tiling) for n, x in enumerate(operands) if x.rule and x.is_graded
    }


def signed(statement: Statement, operands: Sequence[Structure], target: Structure | None) -> Signed:
    signer = _Signer(statement.names, operands, parities_of(operands))
    value, found = signer.visit(statement.value, statement.free)
    if found and target is not None and target.rule and target.is_graded:
        own = dict(zip(statement.free, target.rule.signs, strict=True))
        for leg in found.legs:
            if own[leg.number] != leg.arrow:
                signer.refuse(
                    leg.number,
                    f"is a {_word(leg.arrow)}, but not in the target; assign to a new tw.Array()",
                )
    return Signed(replace(statement, value=value), signer.signs)


@dataclass
class _Signer:
    names: Sequence[str]
    operands: Sequence[Structure]
    parities: dict[int, int]
    signs: list[tuple[Layout, DType]] = field(default_factory=list)

    def visit(self, node: Node, order: Sequence[int]) -> tuple[Node, _Graded | None]:
        """A node for the elements that it has with its legs in this order."""
        if not any(leaf.slot in self.parities for leaf in node.inputs()):
            return node, None
        is_graded = parity_of(node, self.parities) is not None
        if is_graded and (is_product(node) or leaf_of(node)):
            return self._product(node, order)
        order = list(dict.fromkeys([*order, *node.carried]))
        if isinstance(node, Mask):
            value, found = self.visit(node.args[0], order)
            return node.with_args([value, node.guide]), found
        parts = [self.visit(arg, order) for arg in node.args]
        node, own = node.with_args([value for value, _ in parts]), [x for _, x in parts if x]
        if isinstance(node, Fold) and own:
            for leg in own[0].legs if node.free else ():
                if leg.number in node.summed:
                    self.refuse(leg.number, f"has no {node.op} of its own")
        if not own or drops_signs(node):
            return node, None
        if is_op(node, "add"):
            self._check_terms(node, [found for _, found in parts])
        elif is_op(node, "recip") or isinstance(node, Symmetrised | Call):
            what = "a divisor" if is_op(node, "recip") else "a symmetriser"
            if not isinstance(node, Call) or (what := node.name) not in _LINEAR:
                raise InvalidError(
                    f"{what} has no meaning for a fermionic array; {DROPPING_A_RULE}"
                )
        return node, own[0]

    def refuse(self, index: int, reason: str) -> NoReturn:
        name = "an axis of extent 1" if index == UNUSED else f'index "{self.names[index]}"'
        raise InvalidError(f"{name} is a fermionic leg, and {reason}")

    def _check_terms(self, node: Node, terms: Sequence[_Graded | None]) -> None:
        first = next(filter(None, terms))
        for arg, term in zip(node.args, terms, strict=True):
            if term is None and (is_zero(arg) or any(map(self._is_empty, arg.inputs()))):
                continue
            legs = {leg.number: leg for leg in term.legs} if term else {}
            for leg in first.legs:
                if (other := legs.pop(leg.number, None)) is None:
                    self.refuse(leg.number, "another term of the sum has no such leg or no rule")
                if other.arrow != leg.arrow:
                    self.refuse(leg.number, "is a bra in one term of the sum and a ket in another")
                self._check_axes(leg, other)
            for number in legs:
                self.refuse(number, "another term of the sum has no such leg or no rule")
            if term and (term.total != first.total).any():
                raise InvalidError(
                    f"fermionic arrays of total charges {first.total.tolist()} and "
                    f"{term.total.tolist()} have no sum"
                )

    def _is_empty(self, leaf: Input) -> bool:
        return not cover_of(self.operands[leaf.slot]).elements

    def _check_axes(self, one: _Leg, other: _Leg) -> None:
        if not same_charges(one.axis, other.axis):
            self.refuse(one.number, f"stands on unequal axes, {one.axis} and {other.axis}")

    def _product(self, node: Node, order: Sequence[int]) -> tuple[Node, _Graded | None]:
        factors, summed, negated = flattened(node) if is_product(node) else ([node], [], False)
        arrays: dict[int, _Graded] = {}
        for n, factor in enumerate(factors):
            found: _Graded | None
            if (leaf := leaf_of(factor)) and leaf[0].slot in self.parities:
                found = self._array(*leaf)
            else:
                factors[n], found = self.visit(factor, [i for i in order if i in factor.free])
                found = found and found._replace(legs=_ordered(found.legs, order))
            arrays |= {n: found} if found else {}
        legs = [leg for array in arrays.values() for leg in array.legs]
        self._check_legs(legs, summed, [x for n, x in enumerate(factors) if n not in arrays])
        if not legs:
            return _signed(contract(factors, summed), negated), None
        free = _ordered([leg for leg in legs if leg.number not in summed], order)
        total = reduced(np.add.reduce([x.total for x in arrays.values()]), moduli_of(legs[0].axis))
        result = _Graded(free, total)
        # Summed pairs go to the front, each as a bra and then its ket.
        places = {leg.number: (1, n) for n, leg in enumerate(free)}
        pairs = exchanges(
            [leg.number for leg in legs],
            [(*places.get(leg.number, (0, leg.number)), leg.arrow) for leg in legs],
        )
        hosts = [*arrays.values(), result]
        if any(self._is_empty(leaf[0]) for x in factors if (leaf := leaf_of(x))):
            pairs = frozenset()  # an empty table would hide the rule of the result
        constant, shares = self._shared_out(pairs, [factors[n] for n in arrays], hosts)
        for n, share in zip(arrays, shares, strict=False):
            if share:
                factors[n] = combine("mul", [factors[n], self._on_array(factors[n], share)])
        value = contract(factors, summed)
        if shares[-1]:
            value = self._on_result(value, result, shares[-1])
        return _signed(value, negated != constant), result if free else None

    def _array(self, leaf: Input, conj: bool) -> _Graded:
        """The conjugate has the legs in reverse order, with their arrows turned."""
        structure, turn = self.operands[leaf.slot], -1 if conj else 1
        rule, tiling = structure.rule, structure.tiling
        assert rule is not None
        own = zip(leaf.labels, rule.signs, tiling, strict=True)
        legs = [_Leg(index, turn * sign, axis) for index, sign, axis in own if sign]
        moduli = rule_moduli(rule, tiling)
        return _Graded(legs[::turn], reduced(turn * total_of(rule, moduli), moduli))

    def _check_legs(self, legs: list[_Leg], summed: list[int], plain: list[Node]) -> None:
        met: dict[int, list[_Leg]] = {}
        for leg in legs:
            met.setdefault(leg.number, []).append(leg)
            if moduli_of(leg.axis) != moduli_of(legs[0].axis):
                self.refuse(leg.number, "its group is not that of the product's other legs")
        for index, own in met.items():
            if index == UNUSED:
                self.refuse(index, "cannot be broadcast")
            if any(index in factor.free and len(factor.free) > 1 for factor in plain):
                self.refuse(index, "meets a factor with no rule, which only a vector may be")
            if index not in summed:
                if len(own) > 1:
                    self.refuse(index, f"is repeated without a sum; {DROPPING_A_RULE}")
            elif sorted(leg.arrow for leg in own) != [_BRA, _KET]:
                found = " and ".join(f"a {_word(leg.arrow)}" for leg in own)
                self.refuse(index, f"is summed only between one bra and one ket, but is {found}")
            else:
                self._check_axes(*own)

    def _shared_out(
        self, pairs: Exchanges, factors: list[Node], hosts: list[_Graded]
    ) -> tuple[bool, list[Exchanges]]:
        """The hosts are the factors and then the result, which costs a pass of its own."""
        if not pairs:
            return False, [pairs] * len(hosts)
        legs = tuple(tuple(leg.number for leg in host.legs) for host in hosts)
        odd = [parity_of(factor, self.parities) or 0 for factor in factors]
        costs = [prod(leg.axis.extent for leg in host.legs) for host in hosts]
        costs[-1] *= 2
        choices = [own for n in range(len(hosts) + 1) for own in combinations(range(len(hosts)), n)]
        choices.sort(key=lambda own: sum(costs[n] for n in own))
        return _shares(pairs, legs, tuple(odd), tuple(choices))

    def _on_array(self, factor: Node, pairs: Exchanges) -> Node:
        leaf = next(factor.inputs())
        layout = cover_of(self.operands[leaf.slot])
        own = _on_axes(pairs, leaf.labels)
        return self._table(
            sign_layout(layout.tiling, layout.tiles(), own), leaf.labels, factor.dtype
        )

    def _on_result(self, value: Node, result: _Graded, pairs: Exchanges) -> Node:
        labels, arrows, tiling = zip(*result.legs, strict=True)
        tiles = allowed_pattern(Rule(arrows, result.total.tolist()), tiling)
        layout = sign_layout(tiling, tiles, _on_axes(pairs, labels))
        return (
            combine("mul", [value, self._table(layout, labels, value.dtype)])
            if len(tiles)
            else value
        )

    def _table(self, layout: Layout, labels: tuple[int, ...], dtype: DType) -> Node:
        self.signs.append((layout, dtype))
        return Input(dtype, (), len(self.operands) + len(self.signs) - 1, labels)


@lru_cache(maxsize=4096)
def _shares(
    pairs: Exchanges,
    legs: tuple[tuple[int, ...], ...],
    odd: tuple[int, ...],
    choices: tuple[tuple[int, ...], ...],
) -> tuple[bool, list[Exchanges]]:
    """The constant sign and each host's pairs, for the first choice of hosts that can bear all."""
    totals, hosts = list(zip(legs, odd, strict=False)), list(map(frozenset, legs))
    for chosen in choices:
        if (rest := within(pairs, totals, [hosts[n] for n in chosen])) is not None:
            shares = [frozenset[frozenset[int]]()] * len(hosts)
            for n in chosen:
                shares[n] = frozenset(pair for pair in rest if pair and pair <= hosts[n])
                rest -= shares[n]
            return bool(rest), shares
    raise AssertionError("any two legs of a pair of arrays meet in one of them or in the result")


def _on_axes(pairs: Exchanges, labels: Sequence[int]) -> Exchanges:
    return frozenset(frozenset(map(labels.index, pair)) for pair in pairs)


def _ordered(legs: Sequence[_Leg], order: Sequence[int]) -> list[_Leg]:
    places = {index: n for n, index in enumerate(order)}
    return sorted(legs, key=lambda leg: places.get(leg.number, -1))


def _signed(node: Node, negated: bool) -> Node:
    return apply("neg", node) if negated else node


def _word(arrow: int) -> str:
    return "ket" if arrow == _KET else "bra"
