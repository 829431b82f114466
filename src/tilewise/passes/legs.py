"""Refuses a product of arrays with rules whose summed legs fit no rule."""

from typing import NamedTuple

from tilewise.errors import InvalidError, brief
from tilewise.ir.nodes import Input, Mask, Node, is_op, is_product, summed_at
from tilewise.ir.request import Request
from tilewise.structure.axis import Axis, charge_flips, moduli_of, same_charges
from tilewise.structure.charges import described

DROPPING_A_RULE = "to drop an array's rule on purpose, use tw.asarray(A, tiles=A.tiles)"


class _Leg(NamedTuple):
    slot: int
    sign: int
    axis: Axis


def check_legs(request: Request) -> None:
    if (message := mismatch(request, by_arrows=False)) is not None:
        raise InvalidError(f"{message}; {DROPPING_A_RULE}")


def mismatch(request: Request, by_arrows: bool) -> str | None:
    """``by_arrows``, the signs must fit whatever the charges of equal axes are."""
    if sum(spec.structure.rule is not None for spec in request.operands) < 2:
        return None
    check = _Check(request, by_arrows)
    check.legs_of(request.statement.value)
    return check.message


class _Check:
    """A whole rule may be negated, so each array is free to turn until a leg ties it to another."""

    def __init__(self, request: Request, by_arrows: bool) -> None:
        self.request, self.by_arrows = request, by_arrows
        self.message: str | None = None
        # For each array that is tied: the first of its kind, and whether it is turned against it.
        self.turns: dict[int, tuple[int, int]] = {}

    def legs_of(self, node: Node) -> dict[int, list[_Leg]]:
        if isinstance(node, Input):
            structure, legs = self.request.operands[node.slot].structure, dict[int, list[_Leg]]()
            signs = structure.rule.signs if structure.rule else ()
            for index, sign, axis in zip(node.labels, signs, structure.tiling, strict=False):
                if sign and index in node.free:
                    legs.setdefault(index, []).append(_Leg(node.slot, sign, axis))
            return legs
        parts = list(map(self.legs_of, node.args))
        if isinstance(node, Mask) or any(is_op(node, op) for op in ("cast", "conj", "neg")):
            return parts[0]
        if is_op(node, "add"):
            kinds = [{i: [leg[1:] for leg in own] for i, own in part.items()} for part in parts]
            return parts[0] if kinds.count(kinds[0]) == len(kinds) else {}
        legs = {}
        for part in parts if is_product(node) else ():
            for index, own in part.items():
                legs[index] = legs.get(index, []) + own
        for index in summed_at(node):
            if len(own := legs.pop(index, [])) == 2 and own[0].slot != own[1].slot:
                self._tie(self.request.statement.names[index], *own)
        return legs

    def _tie(self, name: str, one: _Leg, other: _Leg) -> None:
        where = f'index "{name}" of operands {one.slot + 1} and {other.slot + 1}'
        if self.by_arrows and same_charges(one.axis, other.axis):
            flips = {1, -1} if set(moduli_of(one.axis)) <= {1, 2} else {1}
        elif not (flips := charge_flips(one.axis, other.axis)):
            self.message = self.message or f"{where} {_difference(one.axis, other.axis)}"
        if len(flips) != 1:
            return
        (first, mine), (second, theirs) = (
            self.turns.get(x.slot, (x.slot, 1)) for x in (one, other)
        )
        turn = -flips.pop() * one.sign * other.sign * mine * theirs
        if first != second:
            self.turns.setdefault(second, (second, 1))
            self.turns |= {n: (first, turn * t) for n, (k, t) in self.turns.items() if k == second}
        elif turn < 0:
            reason = "the wrong arrow" if same_charges(one.axis, other.axis) else "opposite charges"
            self.message = self.message or (
                f"{where} has {reason}, beside the other summed legs, so the product obeys no rule"
            )


def _difference(one: Axis, other: Axis) -> str:
    if moduli_of(one) != moduli_of(other):
        return f"has charges of {described(moduli_of(one))} and of {described(moduli_of(other))}"
    return (
        f"has other sectors on each: sizes {brief(one.sizes)} with charges {brief(one.charges)}, "
        f"and sizes {brief(other.sizes)} with charges {brief(other.charges)}"
    )
