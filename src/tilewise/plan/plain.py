"""The commonest statements, whose plans follow from their layouts with no analysis."""

from math import prod

from tilewise.dtypes import TUNED
from tilewise.ir.coefficient import Coefficient
from tilewise.ir.nodes import Operand
from tilewise.ir.request import APART, Request
from tilewise.passes.terms import term_of_statement
from tilewise.passes.tiling import inherited_tiling
from tilewise.plan.flat import flat_plan
from tilewise.plan.steps import Plan, Step
from tilewise.structure.layout import dense_layout
from tilewise.tables import Dim
from tilewise.tables.build import make_contraction

_MOST_ELEMENTS = 1 << 28  # of a result; a larger one gets all the checks, and can afford them


def plain_plan(request: Request) -> Plan | None:
    return _product_plan(request) or flat_plan(request)


def _product_plan(request: Request) -> Plan | None:
    """One contraction of two dense arrays in one type, each of which lies in one piece."""
    specs, statement, target = request.operands, request.statement, request.target_layout
    if len(specs) != 2 or (dtype := statement.value.dtype) not in TUNED:
        return None
    if any(x.dtype != dtype or x.alias != APART or x.layout.strided is None for x in specs):
        return None
    term = term_of_statement(statement)
    if term is None or term.negated or len(term.labels) != 2 or not 0 < term.rank < len(term.names):
        return None
    extents, held = [0] * len(term.names), [x.layout for x in specs]
    for labels, layout in zip(term.labels, held, strict=True):
        for index, extent in zip(labels, layout.shape, strict=True):
            extents[index] = extent
    if min(extents) < 2 or prod(extents[: term.rank]) > _MOST_ELEMENTS:
        return None
    if target is None or not (request.target_exists or target.sparse):
        target = dense_layout(inherited_tiling(request, False) if target is None else target.tiling)
    if None in (places := [layout.strided for layout in (*held, target)]):
        return None
    starts, strides = zip(*filter(None, places), strict=True)
    a, b, c = (
        dict(zip(labels, own, strict=True))
        for labels, own in zip((*term.labels, range(term.rank)), strides, strict=True)
    )
    dims = {i: Dim(n, a.get(i, 0), b.get(i, 0), c.get(i, 0)) for i, n in enumerate(extents)}
    groups = [[dims[i] for i in x if i in y] for x, y in ((a, c), (b, c), (a, b))]
    conj_a, conj_b = term.conj
    table = make_contraction(dtype, [[], *groups], starts, conj_a=conj_a, conj_b=conj_b)
    out, *inputs = (Operand(dtype, (), slot, dense_layout(()).blocks) for slot in range(3))
    step = Step(table, out, tuple(inputs), (Coefficient(dtype),))
    return Plan((step,), target, dtype, request.target_exists, 3, (), statement.names)
