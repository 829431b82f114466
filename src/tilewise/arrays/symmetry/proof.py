"""Proves from a statement's form that its value is symmetric or antisymmetric in two indices.

The form is spelt in a way that ignores the order of factors and terms, the names of summed indices
and the order within operands' own groups. It has a symmetry if an exchange leaves that unchanged.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import factorial, prod

from tilewise.notation.scope import Term
from tilewise.structure.permutations import Groups, parity

# Namings of summed indices that are tried along one path from the root.
_NAMINGS = 720


@dataclass(frozen=True)
class Prover:
    term: Term
    free: tuple[int, ...]
    groups: Sequence[Groups]  # of each operand
    arrays: Sequence[int]  # for each operand, the first that is the same array
    scalars: Sequence[int]  # for each scalar, the first that equals it
    wraps: bool  # whether integers may wrap round, so that -x is not the negative of x

    def exchange_sign(self, one: int, other: int) -> int:
        """The sign that exchanging two axes of the result gives, or 0 if none is proved."""
        names = [f"f{n}" for n in range(len(self.free))]
        text, sign = self._spell(self.term, dict(zip(self.free, names, strict=True)), _NAMINGS)
        names[one], names[other] = names[other], names[one]
        after, new_sign = self._spell(self.term, dict(zip(self.free, names, strict=True)), _NAMINGS)
        return sign * new_sign if text == after else 0

    def _spell(self, term: Term, names: Mapping[int, str], budget: int) -> tuple[str, int]:
        fresh = [f"s{len(names) + n}" for n in range(len(term.summed))]
        count = factorial(len(fresh))
        namings = itertools.permutations(fresh) if count <= budget else [tuple(fresh)]
        budget = budget // count if count <= budget else budget
        return min(
            self._spell_named(term, {**names, **dict(zip(term.summed, n, strict=True))}, budget)
            for n in namings
        )

    def _spell_named(self, term: Term, names: Mapping[int, str], budget: int) -> tuple[str, int]:
        if term.kind == "operand":
            text, sign = self._operand(term, names)
            return (f"{text}{sign:+}", 1) if self.wraps else (text, sign)
        if term.kind == "scalar":
            return f"c{self.scalars[term.slot]}", 1
        parts = [self._spell(part, names, budget) for part in term.parts]
        texts, signs = [text for text, _ in parts], [sign for _, sign in parts]
        if term.kind in ("neg", "minus") and not self.wraps:
            return texts[0], -signs[0]
        # A sign does not pass through a division: 1/0 is +inf on both sides of the diagonal.
        if term.kind in ("product", "einsum", "total", "conj"):
            return f"{term.kind}{len(term.summed)}({' '.join(sorted(texts))})", prod(signs)
        if term.kind == "mask":
            return f"mask({' '.join(texts)})", signs[0]
        if term.kind == "sum":
            return min(
                (f"sum({' '.join(sorted(f'{text}{s * sign:+}' for text, s in parts))})", sign)
                for sign in (1, -1)
            )
        function = term._replace(parts=(), summed=())
        return f"{function}({' '.join(f'{text}{sign:+}' for text, sign in parts)})", 1

    def _operand(self, term: Term, names: Mapping[int, str]) -> tuple[str, int]:
        own, sign = [names.get(label, "1") for label in term.labels], 1
        for group in self.groups[term.slot]:
            members = [own[axis] for axis in group.axes]
            sign *= parity(members) if group.sign < 0 else 1
            for axis, name in zip(group.axes, sorted(members), strict=True):
                own[axis] = name
        return f"x{self.arrays[term.slot]}[{','.join(own)}]", sign
