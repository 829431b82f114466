"""One fermionic array or a product of two, as a recipe in which signs are coefficients of blocks.

The recipe is written straight from the index names, with no graph in between. What is amiss is not
reported here: it gives None, and the statement then takes the route that names the cause.
"""

from collections.abc import Hashable, Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple

from tilewise.dtypes import DType
from tilewise.ir.nodes import Input, apply, contract, is_op, is_product
from tilewise.ir.statement import Statement
from tilewise.notation.form import BROADCAST, INNER, Form, Names
from tilewise.passes.grading.steps import flattened
from tilewise.structure.blocks import UNUSED
from tilewise.tables.program import Instruction
from tilewise.tables.recipe import MOST_INDICES, Elementwise, Formula, Leaf, Pair, Recipe, Signs


class Term(NamedTuple):
    """Indices count from 0, those of the result first. The others are in both factors."""

    labels: tuple[tuple[int, ...], ...]  # of each factor
    conj: tuple[bool, ...]
    names: Names
    rank: int
    negated: bool

    def statement(self, dtype: DType) -> Statement:
        """Without its signs, as an explanation shows it."""
        leaves = (Input(dtype, (), slot, labels) for slot, labels in enumerate(self.labels))
        factors = [apply("conj", x) if c else x for x, c in zip(leaves, self.conj, strict=True)]
        value = contract(factors, range(self.rank, len(self.names)))
        return Statement(value, tuple(range(self.rank)), self.names)


@lru_cache(maxsize=1024)
def term_of_form(form: Form, left: Names) -> Term | None:
    parts = form.parts if form.kind in ("product", "einsum") else (form,)
    conj = tuple([part.kind == "conj" for part in parts])
    leaves = [part.parts[0] if part.kind == "conj" else part for part in parts]
    for leaf in leaves:
        if leaf.kind != "operand" or BROADCAST in leaf.names or INNER in leaf.names:
            return None
    term = _term([leaf.names for leaf in leaves], conj, left, False)
    if term and form.kind == "einsum" and set(form.names) != set(term.names[term.rank :]):
        return None
    return term


@lru_cache(maxsize=1024)
def term_of_statement(statement: Statement) -> Term | None:
    value = statement.value
    value, negated = (value.args[0], True) if is_op(value, "neg") else (value, False)
    factors, summed, inner = flattened(value) if is_product(value) else ([value], [], False)
    conj, labels = tuple(is_op(factor, "conj") for factor in factors), []
    for slot, factor in enumerate(factors):
        leaf = factor.args[0] if conj[slot] else factor
        if not isinstance(leaf, Input) or leaf.slot != slot or UNUSED in leaf.labels:
            return None
        labels.append(leaf.labels)
    term = _term(labels, conj, statement.free, negated != inner)
    if term is None or statement.reduces or len(summed) != len(term.names) - term.rank:
        return None
    return term._replace(names=tuple(statement.names[int(n)] for n in term.names))


def _term(
    factors: Sequence[Sequence[Hashable]],
    conj: tuple[bool, ...],
    free: Sequence[Hashable],
    negated: bool,
) -> Term | None:
    if not 1 <= len(factors) <= 2:
        return None
    first, second = set(factors[0]), set(factors[1] if factors[1:] else ())
    if len(first) + len(second) != sum(map(len, factors)) or len(first | second) > MOST_INDICES:
        return None
    if len(free) != len(first ^ second) or set(free) != first ^ second:
        return None
    names = [*free, *[name for name in factors[0] if name in second]]
    labels = tuple([tuple(map(names.index, own)) for own in factors])
    return Term(labels, conj, tuple(map(str, names)), len(free), negated)


def signed_recipe(
    term: Term, arrows: Sequence[Sequence[int]], dtype: DType, with_target: bool
) -> Recipe | None:
    """Given each factor's rule, turned if it is conjugated. None if summed legs do not fit."""
    labels, conj, names, rank, negated = term
    if (exchanges := _exchanges(term, arrows)) is None:
        return None
    free, is_complex = tuple(range(rank)), dtype.kind == "c"
    leaves = [Leaf(slot, dtype, own, True) for slot, own in enumerate(labels)]
    leaves += [Leaf(-1, dtype, free, rank > 0)] * with_target
    steps: list[Elementwise | Pair] = []
    if len(labels) == 2:
        signs = []
        for own in labels:
            mask = sum([1 << index for index in own])
            share = [row & mask if mask >> n & 1 else 0 for n, row in enumerate(exchanges)]
            exchanges = [row ^ taken for row, taken in zip(exchanges, share, strict=True)]
            signs.append(_signs(negated, share))
            negated = False
        rows, columns = ([index for index in own if index < rank] for own in labels)
        groups = ((), tuple(rows), tuple(columns), tuple(range(rank, len(names))))
        turned = (conj[0] and is_complex, conj[1] and is_complex)
        shares = (signs[0], signs[1], _signs(False, exchanges))
        steps.append(Pair(dtype, (0, 1), groups, turned, True, shares))
    source = (len(leaves) if steps else 0,)
    formula = partial(_copy, dtype, not steps and conj[0] and is_complex)
    steps.append(
        Elementwise(dtype, source, free, formula, source, signs=_signs(negated, exchanges))
    )
    return Recipe(tuple(leaves), tuple(steps), names, rank, rank > 0)


def _exchanges(term: Term, arrows: Sequence[Sequence[int]]) -> list[int] | None:
    """Those that bring summed pairs to the front, each as a bra and then its ket."""
    count, rank = len(term.names), term.rank
    rows, balance, earlier = [0] * count, [0] * count, list[tuple[int, int]]()
    for labels, conj, own in zip(term.labels, term.conj, arrows, strict=True):
        legs = list(zip(labels, own, strict=True))
        for index, arrow in legs[::-1] if conj else legs:
            if arrow:
                place = index if index < rank else 2 * (index - count) + (arrow > 0)
                for other, bit in earlier:
                    if other > place:
                        rows[index] ^= bit
                earlier.append((place, 1 << index))
                balance[index] += arrow
    return None if any(balance[rank:]) else rows


def _signs(negated: bool, rows: Sequence[int]) -> Signs | None:
    return Signs(negated, tuple(rows)) if negated or any(rows) else None


@cache
def _copy(dtype: DType, conj: bool, present: int) -> Formula | None:
    """The second bit of ``present`` is the sign."""
    program = [Instruction("input", dtype, (0,))]
    for op in ["conj"] * conj + ["neg"] * (present >> 1):
        program.append(Instruction(op, dtype, (len(program) - 1,)))
    return Formula(tuple(program), (0,), ()) if present & 1 else None
