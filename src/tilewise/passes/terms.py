"""One array or a product of two, whose recipe and rule follow from its index names with no graph.

Fermionic signs are coefficients of blocks. What is amiss is not reported here: it gives None, and
the statement then takes the route that names the cause.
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
from tilewise.structure.charges import Moduli
from tilewise.structure.rule import Rule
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


def term_rule(term: Term, rules: Sequence[Rule], moduli: Moduli) -> tuple[bool, Rule | None]:
    """Whether the arrows of each summed pair of legs are opposite; and if so, the result's rule."""
    arrows, total = [0] * len(term.names), [0] * len(moduli)
    for labels, conj, rule in zip(term.labels, term.conj, rules, strict=True):
        turn = -1 if conj else 1
        for index, sign in zip(labels, rule.signs, strict=True):
            arrows[index] += turn * sign
        for n, part in enumerate(rule.total if type(rule.total) is tuple else (rule.total,)):
            total[n] += turn * part
    if any(arrows[term.rank :]):
        return False, None
    reduced = [x % order if order else x for x, order in zip(total, moduli, strict=True)]
    whole = 0 if not any(reduced) else reduced[0] if len(reduced) == 1 else reduced
    return True, Rule(arrows[: term.rank], whole) if any(arrows) else None


def term_recipe(
    term: Term,
    dtype: DType,
    sparse: Sequence[bool],
    rules: Sequence[Rule] = (),
    with_target: bool = False,
) -> Recipe:
    """Given which factors are sparse, and their rules if they are fermionic."""
    labels, conj, names, rank, negated = term
    exchanges = _exchanges(term, rules) if rules else []
    free, is_complex, is_sparse = tuple(range(rank)), dtype.kind == "c", rank > 0 and any(sparse)
    leaves = [Leaf(slot, dtype, own, sparse[slot]) for slot, own in enumerate(labels)]
    leaves += [Leaf(-1, dtype, free, is_sparse)] * with_target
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
    last = _signs(negated, exchanges)
    likely = (1, 3) if last else (1,) if is_sparse else ()
    spanning = source if is_sparse else ()
    steps.append(Elementwise(dtype, source, free, formula, spanning, signs=last, likely=likely))
    return Recipe(tuple(leaves), tuple(steps), names, rank, is_sparse)


def _exchanges(term: Term, rules: Sequence[Rule]) -> list[int]:
    """Those that bring summed pairs to the front, each as a bra and then its ket."""
    count, rank, legs, written = len(term.names), term.rank, list[tuple[int, int, int, int]](), 0
    for labels, conj, rule in zip(term.labels, term.conj, rules, strict=True):
        own = list(zip(labels, rule.signs, strict=True))
        for index, sign in own[::-1] if conj else own:
            if sign:
                # A ket that is summed has a bit of its own, beyond those of the indices.
                is_ket = index >= rank and (sign > 0) != conj
                place, bit = index if index < rank else 2 * (index - count) + is_ket, 1 << index
                legs.append((place, index, bit := bit << count * is_ket, written))
                written |= bit
    rows, behind = [0] * count, 0
    for _, index, bit, before in sorted(legs, reverse=True):
        passed, behind = before & behind, behind | bit
        rows[index] ^= (passed ^ passed >> count) & (1 << count) - 1
    return rows


def _signs(negated: bool, rows: Sequence[int]) -> Signs | None:
    return Signs(negated, tuple(rows)) if negated or any(rows) else None


@cache
def _copy(dtype: DType, conj: bool, present: int) -> Formula | None:
    """The second bit of ``present`` is the sign."""
    program = [Instruction("input", dtype, (0,))]
    for op in ["conj"] * conj + ["neg"] * (present >> 1):
        program.append(Instruction(op, dtype, (len(program) - 1,)))
    return Formula(tuple(program), (0,), ()) if present & 1 else None
