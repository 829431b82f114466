"""Settles once for each statement which symmetry its result has, and how to compute that."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tilewise.arrays.symmetry.proof import Prover
from tilewise.arrays.symmetry.rewrite import Given, Rewritten, is_worth_listing, rewritten
from tilewise.dtypes import BOOL
from tilewise.notation.form import Form, Names
from tilewise.notation.scope import Scoped, Term, resolve
from tilewise.plan.request import APART, Request
from tilewise.plan.statement import check_extents
from tilewise.runtime.cache import plans
from tilewise.structure.axis import Axis, Tiling, same_charges
from tilewise.structure.layout import Layout
from tilewise.structure.permutations import MAX_PERMUTATIONS, Group, Groups, permutation_count


class Case(NamedTuple):
    form: Form
    left: Names
    operands: tuple[Given, ...]
    arrays: tuple[int, ...]  # for each operand, the first that is the same array
    scalars: tuple[int, ...]  # for each scalar, the first that equals it
    wraps: bool  # whether it has unsigned or narrow integers
    wanted: Groups | None  # all of these or none; if None, whichever can be proved
    target: Layout | None
    updates: bool  # whether the first term is the target


class Recipe(NamedTuple):
    rewritten: Rewritten
    tiling: Tiling
    groups: Groups  # of the result
    is_masked: bool  # whether only its unique tiles are computed


def recipe_for(case: Case) -> Recipe:
    recipe: Recipe | None = plans.get(case)
    if recipe is None:
        recipe = _make(case)
        plans.put(case, recipe, sum(source.layout.nbytes for source in recipe.rewritten.sources))
    return recipe


def _make(case: Case) -> Recipe:
    scoped = _checked(case)
    groups = [operand.groups for operand in case.operands]
    prover = Prover(scoped.term, scoped.free, groups, case.arrays, case.scalars, case.wraps)
    tiling: Tiling = () if case.target is None else case.target.tiling
    if case.wanted is None:
        tiling = _inherited_tiling(case, scoped)
        proved = _provable(prover, tiling)
    else:
        holds = all(
            prover.exchange_sign(*pair) == sign
            for axes, sign in case.wanted
            for pair in itertools.pairwise(axes)
        )
        proved = case.wanted if holds else ()
    is_masked = is_worth_listing(
        [(tiling[axes[0]], len(axes)) for axes, _ in proved], case.operands
    )
    used = proved if is_masked else ()
    new = rewritten(case.form, case.left, case.operands, tiling, used, case.updates)
    return Recipe(new, tiling, proved, is_masked)


def _checked(case: Case) -> Scoped:
    """Find faults now, while the operands still have the numbers that the user gave them."""
    form = case.form
    if not case.left and case.wanted is not None:
        form = Form("reduce", (form,), ("dot" if form.kind == "dot" else "sum",))
    scoped = resolve(form, case.left)
    specs = tuple((operand.layout, BOOL, APART) for operand in case.operands)
    check_extents(Request(form, case.left, specs, (), case.target), scoped)
    return scoped


def _inherited_tiling(case: Case, scoped: Scoped) -> Tiling:
    """Empty if an index has no operand to take its tiles from."""
    axes: dict[int, Axis] = {}
    for leaf in sorted(_operands(scoped.term), key=lambda t: not case.operands[t.slot].groups):
        for index, axis in zip(leaf.labels, case.operands[leaf.slot].layout.tiling, strict=True):
            axes.setdefault(index, axis)
    return tuple(axes[i] for i in scoped.free) if axes.keys() >= set(scoped.free) else ()


def _operands(term: Term) -> Iterator[Term]:
    if term.kind == "operand":
        yield term
    for part in term.parts:
        yield from _operands(part)


def _provable(prover: Prover, tiling: Tiling) -> Groups:
    groups: list[Group] = []
    remaining = [n for n, axis in enumerate(tiling) if len(axis) > 1]
    while remaining:
        first = remaining.pop(0)
        alike = [n for n in remaining if same_charges(tiling[first], tiling[n])]
        signs = {n: sign for n in alike if (sign := prover.exchange_sign(first, n))}
        if not signs:
            continue
        # Exchanges with one axis generate all the others.
        sign = next(iter(signs.values()))
        group = Group((first, *(n for n in signs if signs[n] == sign)), sign)
        if permutation_count([g.axes for g in (*groups, group)]) <= MAX_PERMUTATIONS:
            groups.append(group)
            remaining = [n for n in remaining if n not in group.axes]
    return tuple(groups)
