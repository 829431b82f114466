"""Lowers symmetrisers to passes that add straight into the packed values of their result.

The argument is computed once, with the symmetry that it has. Indices that it can already exchange
form one class, and classes are merged two at a time: P(abcd) of a plain tensor takes passes of 2,
3 and 4 terms, each over fewer elements than the last.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import factorial, prod
from typing import NamedTuple

import numpy as np

from tilewise.dtypes import DType, kind_of
from tilewise.ir.draft import Draft
from tilewise.ir.nodes import (
    Deal,
    Input,
    Node,
    Symmetrised,
    cast,
    combine,
    is_op,
    masked,
    signed_sum,
)
from tilewise.ir.program import Program
from tilewise.ir.request import Request, Structure
from tilewise.ir.statement import Statement
from tilewise.passes import symmetrisers
from tilewise.passes.symmetrisers import dealings, term_count, written_out
from tilewise.passes.tiling import tiling_from
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.tensor import Value, tensor_of
from tilewise.storage.symmetric.proof import Prover
from tilewise.storage.symmetric.rearrange import rearranged
from tilewise.storage.symmetric.slabs import LEAST_CUT_BYTES
from tilewise.storage.symmetric.storage import Symmetric, Unique, arranged, group_of
from tilewise.structure.axis import Tiling, cuts_of, same_charges
from tilewise.structure.blocks import UNUSED
from tilewise.structure.bundles import Arrangement
from tilewise.structure.layout import Layout, sparse_layout
from tilewise.structure.pattern import Pattern
from tilewise.structure.permutations import (
    Group,
    Signed,
    as_order,
    exchange,
    inverse,
    linked,
    moved_by,
    times,
)
from tilewise.tensors import convert

# Where no symmetry is stored anyway, so many terms are quicker as one fused pass.
_ONE_PASS = 16


def lower(request: Request) -> Program | None:
    """None if another kind of storage takes part."""
    structures = [x for x in (request.target, *(x.structure for x in request.operands)) if x]
    if not all(isinstance(x, Layout | Unique) for x in structures):
        return None
    draft, value = Draft(request, is_structural=True), request.statement.value
    is_plain = all(isinstance(x, Layout) for x in structures)
    is_plain &= request.target is not None or request.statement.reduces

    def visit(node: Node) -> Node:
        node = node.with_args(list(map(visit, node.args)))
        if not isinstance(node, Symmetrised):
            return node
        if is_plain and term_count(node.deals) <= _ONE_PASS:
            return written_out(node, draft)
        (inner,), free = node.args, node.free
        deals = node.renamed({index: n for n, index in enumerate(free)}).deals
        total: list[Node] = []
        for part in _parts(inner, draft):
            if isinstance(part, Input) and part.labels == free and UNUSED not in free:
                place = draft.places[part.slot]
            else:
                place = draft.update(part, free)
            place = draft.act("symmetrise", partial(_symmetrised, deals, node.sign), place)
            if total:
                place = draft.update(
                    combine("add", [*total, draft.read(place, node.dtype, free)]), free
                )
            total = [draft.read(place, node.dtype, free)]
        return total[0]

    core = value.args[0] if is_op(value, "cast") and is_op(value.args[0], "add") else value
    terms, total = list(core.args) if is_op(core, "add") else [core], list[Node]()
    # Each is added to a running sum before the next is computed.
    for term in [term for term in terms if Symmetrised in map(type, term.walk())][:-1]:
        terms.remove(term)
        so_far = combine("add", [*total, visit(term)])
        place = draft.update(so_far, so_far.free, gain=request.screened)
        total = [draft.read(place, so_far.dtype, so_far.free)]
    whole = cast(combine("add", [*map(visit, terms), *total]), value.dtype)
    if (
        request.target is None
        and isinstance(whole, Input)
        and whole.labels == request.statement.free
    ):
        return draft.program(draft.places[whole.slot])
    return draft.finish(whole)


symmetrisers.into_packed = lower


def _parts(node: Node, draft: Draft) -> list[Node]:
    """Their sum is the argument. It is cut between tiles if it would take half of the limit."""
    request, leaves, free = draft.request, list(node.inputs()), node.free
    if request.memory_limit is None or not node.args or not all(map(draft.structure, leaves)):
        return [node]
    groups = [group_of(spec.structure) for spec in request.operands]
    tiling = tiling_from(request._replace(statement=replace(request.statement, free=free)), leaves)
    group = Prover(request, groups, ()).provable(node, free, tiling)
    nbytes = node.dtype.itemsize * prod(axis.extent for axis in tiling) // group.size
    moving = {n for points, _ in group.factors for n in points}
    at = max(set(range(len(free))) - moving, key=lambda n: len(cuts_of(tiling[n])), default=None)
    if at is None or nbytes <= max(request.memory_limit // 2, LEAST_CUT_BYTES):
        return [node]
    cuts = cuts_of(tiling[at])
    count = min(len(cuts) - 1, -(-2 * nbytes // max(request.memory_limit, 1)))
    runs = np.array_split(np.arange(len(cuts) - 1)[:, None], count)
    guides = (sparse_layout((tiling[at],), Pattern((0,), (cuts,), run)) for run in runs)
    return [masked(node, draft.guide(guide, [free[at]])) for guide in guides]


class _Pass(NamedTuple):
    target: Arrangement
    terms: tuple[Signed, ...]
    scale: int


def _symmetrised(deals: Sequence[Deal], sign: int, value: Value) -> Value:
    for deal in deals:
        structure = value.structure
        if isinstance(plan := _plan(structure, value.dtype, deal, sign), Statement):
            value = evaluate(plan, (), [value])[0]
            continue
        values = arranged(value)
        for own in plan:
            values = rearranged(values, *own)
        rule = structure.rule if _same_axes(structure, values.arrangement.tiling) else None
        if values.tensor is tensor_of(value):
            values = values._replace(tensor=convert.converted(values.tensor))
        value = Symmetric.of(values, rule)
    return value


@lru_cache(maxsize=128)
def _plan(structure: Structure, dtype: DType, deal: Deal, sign: int) -> list[_Pass] | Statement:
    """The terms are written out if they make no symmetry that can be relied on."""
    group, rank, units = group_of(structure), len(structure.shape), sum(deal, ())
    pairs = itertools.combinations(range(len(units)), 2)
    known = [(m, n) for m, n in pairs if group.sign_of(exchange(units[m], units[n], rank)) == sign]
    numbers = linked([*known, *([n] for n in range(len(units)))])
    classes = [tuple(units[n] for n in own) for own in numbers]
    is_whole = all(any(set(hand) <= set(own) for own in classes) for hand in deal)
    if not is_whole or (kind_of(dtype) not in "fc" and dtype.name != "int64"):
        leaf = Input(dtype, (), 0, tuple(range(rank)))
        terms = ((own, leaf.renamed(to)) for own, to in dealings([deal], sign))
        return Statement(signed_sum(terms), leaf.labels, tuple(f"i{n}" for n in leaf.labels))
    scale = prod(map(factorial, map(len, classes))) // prod(map(factorial, map(len, deal)))
    tiling = _alike(structure.tiling, group, [*zip(*units, strict=True)])
    passes, merged = [], classes[0]
    for other in classes[1:]:
        orders = tuple((as_order(to, rank), own) for own, to in dealings([(merged, other)], sign))
        merged += other
        made = [(exchange(*pair, rank), sign) for pair in itertools.pairwise(merged)]
        group = _surviving(group, made)
        passes.append(_Pass(Arrangement.packing(tiling, group), orders, 1))
    last = passes.pop() if passes else _Pass(Arrangement.packing(tiling, group), (), 1)
    return [*passes, last._replace(scale=scale)]


def _surviving(group: Group, made: Sequence[Signed]) -> Group:
    """What a sum over the permutations that were made has: those, and all that commutes with it."""
    own = Group(group.degree).joined(*made)
    assert own is not None
    still = sorted(set(range(group.degree)).difference(*(moved_by(order) for order, _ in made)))
    apart = own.joined(*group.on(still).placed(still, group.degree))
    assert apart is not None
    normal = (
        x
        for x in group.generators
        if all(own.sign_of(times(times(x, y), inverse(x))[0]) == y[1] for y in made)
    )
    return apart.joined(*normal) or apart


def _alike(tiling: Tiling, group: Group, orbits: Sequence[Sequence[int]]) -> Tiling:
    """Axes that will be permuted into each other take the tiles of one, a packed one first."""
    moves = [(n, order[n]) for order, _ in group.generators for n in moved_by(order)]
    packed, axes = {n for n, _ in moves}, list(tiling)
    for orbit in linked([*moves, *orbits]):
        best = tiling[max(orbit, key=lambda n: (n in packed, len(tiling[n])))]
        for n in orbit:
            axes[n] = axes[n] if same_charges(axes[n], best) else best
    return tuple(axes)


def _same_axes(structure: Structure, tiling: Tiling) -> bool:
    signs = structure.rule.signs if structure.rule else ()
    return all(structure.tiling[n] == tiling[n] for n, sign in enumerate(signs) if sign)
