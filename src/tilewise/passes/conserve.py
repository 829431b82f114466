"""The conservation rule that a result inherits from its operands.

Each operand's rule is a linear equation in the charges of its indices. A product obeys any signed
sum of its factors' equations, and those in which the summed indices cancel hold for its result.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tilewise.ir.functions import FUNCTIONS
from tilewise.ir.nodes import Call, Input, Known, Mask, Node, is_op, is_product, summed_at
from tilewise.ir.request import Request
from tilewise.structure.axis import Axis, Tiling, charge_flips, charges_of, same_charges
from tilewise.structure.blocks import UNUSED
from tilewise.structure.charges import Moduli, reduced
from tilewise.structure.layout import Layout
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints
from tilewise.structure.rule import Rule, obeying, rule_moduli, total_of


class _Equation(NamedTuple):
    signs: dict[int, int]  # by index; none is 0
    total: Ints
    moduli: Moduli

    def plus(self, factor: int, other: "_Equation") -> "_Equation":
        signs = dict(self.signs)
        for index, sign in other.signs.items():
            signs[index] = signs.get(index, 0) + factor * sign
        # Where every charge is its own inverse, 2q = 0.
        binary = all(order in (1, 2) for order in self.moduli)
        signs = {i: sign for i, sign in signs.items() if (sign % 2 if binary else sign)}
        return _Equation(
            signs, reduced(self.total + factor * other.total, self.moduli), self.moduli
        )

    def implies(self, other: "_Equation") -> bool:
        differences = (self.plus(factor, other) for factor in (-1, 1))
        return self.moduli == other.moduli and any(
            not rest.signs and not rest.total.any() for rest in differences
        )


# A term that stores nothing obeys every rule; None means that no rule is known.
_Known: TypeAlias = _Equation | Literal["zero"] | None


def inferred_rule(request: Request, tiling: Tiling) -> Rule | None:
    if not any(spec.layout.rule for spec in request.operands):
        return None
    free = request.statement.free
    found = _Inference(request, dict(zip(free, tiling, strict=True))).visit(request.statement.value)
    if not isinstance(found, _Equation) or not found.signs:
        return None
    if not set(found.signs.values()) <= {-1, 1}:
        return None
    return Rule([found.signs.get(index, 0) for index in free], found.total.tolist())


def result_rule(target: Layout | None, inferred: Rule | None, pattern: Pattern) -> Rule | None:
    """A target keeps its own rule for as long as its values obey it."""
    if target is None or target.rule is None or target.rule == inferred:
        return inferred
    return target.rule if obeying(target.rule, target.tiling, pattern)[1].all() else inferred


@dataclass
class _Inference:
    request: Request
    axes: dict[int, Axis] = field(default_factory=dict)  # whose charges each index means

    def visit(self, node: Node) -> _Known:
        if isinstance(node, Input):
            return self._operand(node)
        if isinstance(node, Known) and node.value == 0:
            return "zero"
        parts = [self.visit(arg) for arg in node.args]
        if is_product(node) or isinstance(node, Mask):
            return _without(parts, summed_at(node), self.axes)
        keeps_zeros = isinstance(node, Call) and FUNCTIONS[node.name].zeros == ((0,),)
        if keeps_zeros or is_op(node, "neg") or is_op(node, "cast"):
            return parts[0]
        if is_op(node, "conj"):
            # The same equation, negated as physicists do; outer products then get their signs.
            known = parts[0]
            return known.plus(-1, known).plus(-1, known) if isinstance(known, _Equation) else known
        if not is_op(node, "add"):
            return None
        present = [part for part in parts if part != "zero"]
        if not present:
            return "zero"
        first, *others = present
        if isinstance(first, _Equation):
            agree = all(isinstance(other, _Equation) and other.implies(first) for other in others)
            return first if agree else None
        return first

    def _operand(self, leaf: Input) -> _Known:
        layout = self.request.operands[leaf.slot].layout
        if layout.rule is None:
            return "zero" if layout.sparse and not layout.elements else None
        moduli = rule_moduli(layout.rule, layout.tiling)
        total, signs = total_of(layout.rule, moduli), dict.fromkeys(leaf.labels, 0)
        for index, sign, axis in zip(leaf.labels, layout.rule.signs, layout.tiling, strict=True):
            if sign and index == UNUSED:
                total = total - sign * charges_of(axis)[np.argmax(axis.sizes)]
            elif sign and same_charges(self.axes.setdefault(index, axis), axis):
                signs[index] += sign
            elif sign and (flips := charge_flips(self.axes[index], axis)):
                signs[index] += sign * max(flips)
            elif sign:
                return None
        return _Equation({}, total, moduli).plus(1, _Equation(signs, 0 * total, moduli))


def _without(
    factors: Sequence[_Known], summed: Collection[int], axes: Mapping[int, Axis]
) -> _Known:
    """What holds for a product once ``summed`` are gone."""
    if any(factor == "zero" for factor in factors):
        return "zero"
    unused = [factor for factor in factors if isinstance(factor, _Equation)]
    result: _Equation | None = None
    summed = set(summed)
    while unused:
        part = _linked(unused.pop(0), unused, summed, axes)
        if part is None:
            continue
        if result is None:
            result = part
        elif part.moduli == result.moduli and not part.signs.keys() & result.signs.keys():
            result = result.plus(1, part)
    return result


def _linked(
    equation: _Equation, unused: list[_Equation], summed: Collection[int], axes: Mapping[int, Axis]
) -> _Equation | None:
    """Cancel each summed index of an equation against others, which are taken out of ``unused``."""
    while (index := next((i for i in equation.signs if i in summed), None)) is not None:
        position = next((n for n, other in enumerate(unused) if index in other.signs), None)
        if position is not None:
            other = unused.pop(position)
        elif (axis := axes[index]).extent == 1:  # whose one charge is an equation too
            other = _Equation({index: 1}, charges_of(axis)[np.argmax(axis.sizes)], equation.moduli)
        else:
            return None
        equation = equation.plus(-1 if equation.signs[index] * other.signs[index] > 0 else 1, other)
    return equation
