"""One spelling for equal values, which proves symmetries and finds repeated parts.

A spelling ignores the order of factors and terms, the numbers of summed indices, and the order of
the indices within an operand's own symmetric groups. Equal spellings mean equal values; the
converse can fail where there are too many ways to name the summed indices.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import factorial, prod
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewise.dtypes import kind_of
from tilewise.ir.nodes import (
    Apply,
    Call,
    Contract,
    Fold,
    Mask,
    Masked,
    Node,
    Product,
    Scalar,
    Total,
    is_op,
    summed_at,
)
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import digest_of

Naming: TypeAlias = Mapping[int, str]
# Namings of summed indices that are tried along one path from the root.
_NAMINGS = 720
_text = cache(str)  # NumPy spells a type anew each time, in Python


class Spelling(NamedTuple):
    """The value is ``sign`` times what ``text`` stands for."""

    text: str
    sign: int = 1

    @property
    def signed(self) -> str:
        return f"{self.text}{self.sign:+}"


@dataclass(frozen=True)
class Speller:
    leaf: Callable[[Node, Naming], Spelling]  # of an input or an operand
    scalars: Sequence[int] | None = None  # for each scalar, the first that equals it

    def spell(self, node: Node, free: Sequence[int]) -> Spelling:
        """With the free indices named by their places in ``free``."""
        return self._spell(node, {index: f"f{n}" for n, index in enumerate(free)}, _NAMINGS)

    def _spell(self, node: Node, names: Naming, budget: int) -> Spelling:
        summed = summed_at(node)
        fresh = [f"s{len(names) + n}" for n in range(len(summed))]
        count = factorial(len(fresh))
        namings = itertools.permutations(fresh) if count <= budget else [tuple(fresh)]
        budget = budget // count if count <= budget else budget
        spelling = min(
            self._named(node, {**names, **dict(zip(summed, own, strict=True))}, budget)
            for own in namings
        )
        return spelling if _has_negatives(node) else Spelling(spelling.signed)

    def _named(self, node: Node, names: Naming, budget: int) -> Spelling:
        if isinstance(node, Scalar):
            same = self.scalars
            factors = [(same[f.slot] if same else f.slot, *f[1:]) for f in node.coefficient.factors]
            return Spelling(
                f"{type(node).__name__}{factors}{node.coefficient.negative}{_text(node.dtype)}"
            )
        if not node.args:
            return self.leaf(node, names)
        parts = [self._spell(arg, names, budget) for arg in node.args]
        texts, signs = [part.text for part in parts], [part.sign for part in parts]
        if is_op(node, "neg"):
            return Spelling(texts[0], -signs[0])
        if is_op(node, "conj") and node.dtype.kind != "c":
            return parts[0]
        if is_op(node, "add"):
            return min(
                Spelling(f"add({' '.join(sorted(f'{t}{s * sign:+}' for t, s in parts))})", sign)
                for sign in (1, -1)
            )
        head = _head(node, names)
        if isinstance(node, Mask):
            return Spelling(f"{head}({' '.join(texts)})", signs[0])
        if is_op(node, "abs") or is_op(node, "abs2"):
            return Spelling(f"{head}({texts[0]})")
        if _is_odd(node):
            return Spelling(f"{head}({' '.join(sorted(texts))})", prod(signs))
        return Spelling(f"{head}({' '.join(part.signed for part in parts)})")


def pattern_spelling(pattern: Pattern, names: Naming) -> str:
    digest = digest_of([*pattern.cuts, pattern.coords]).hex()
    return f"{digest}[{','.join(names.get(index, '') for index in pattern.indices)}]"


def _head(node: Node, names: Naming) -> str:
    op = node.op if isinstance(node, Apply | Fold | Total) else type(node).__name__
    regions: Sequence[Pattern] = [node.region] if isinstance(node, Masked) else ()
    if isinstance(node, Product):
        regions = node.regions if node.pairs is None else (*node.regions, node.pairs)
    where = " ".join(pattern_spelling(region, names) for region in regions)
    name = f"{node.name}{node.zeros}" if isinstance(node, Call) else op
    return f"{name}{len(summed_at(node))}{_text(node.dtype)}{where}"


def _is_odd(node: Node) -> bool:
    """Whether negating any one argument negates it. A quotient is not: 1/0 is +inf for ±x = 0."""
    if isinstance(node, Total):
        return node.op == "sum"
    if is_op(node, "cast"):
        return kind_of(node.dtype) in "fc"
    return (
        isinstance(node, Contract | Product | Masked) or is_op(node, "mul") or is_op(node, "conj")
    )


def _has_negatives(node: Node) -> bool:
    """Ordinary values wrap round in integers narrower than int64, where −x may equal x."""
    return kind_of(node.dtype) in "fc" or node.dtype == np.int64
